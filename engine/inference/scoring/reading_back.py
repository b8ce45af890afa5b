"""Reads a prompt's tokens back as messages, since a run stores only the tokens.

Probe conversations show what the chat format writes between turns. A reading counts only if writing it out again gives
the very same tokens, so a correction or a question to another program never gets a wrong history.
"""

import re
from contextlib import suppress

from trickletune.engine.data.examples import Message
from trickletune.engine.errors import UserError
from trickletune.engine.inference.prompts import Prompter

_SYSTEM, _FIRST, _REPLY, _LAST = "Ss1", "Qq2", "Aa3", "Qq4"


class PromptReader:
    """Undoes what a `Prompter` does."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._separators = self._between(_FIRST, _REPLY, _LAST)
        self._separators_with_system = self._between(_FIRST, _REPLY, _LAST, system=_SYSTEM)

    def read(self, ids: list[int]) -> tuple[str, list[Message] | None]:
        """Return the last question as a person reads it, and the whole conversation if it can be read exactly."""
        text = self._prompter.format.encoder.decode(ids)
        for messages in filter(None, (self._plain(text), self._with_system(text))):
            with suppress(UserError):
                if self._prompter.ids(messages) == ids:
                    return messages[-1]["content"], messages
        if self._separators:
            *_, before_question, ending = self._separators
            opening = before_question.rstrip().rpartition("\n")[2] or before_question
            text = text.removesuffix(ending).rpartition(opening)[2]
        return text.strip(), None

    def _between(self, *texts: str, system: str | None = None) -> list[str]:
        """Return what the format writes before, between and after the turns of a probe, or nothing if it refuses."""
        try:
            written = self._prompter.format.encoder.decode(self._prompter.ids(_alternating(list(texts)), system))
        except UserError:
            return []
        marks = [system, *texts] if system else list(texts)
        found = re.fullmatch("(.*?)".join(["", *marks, ""]), written, re.DOTALL)
        return list(found.groups()) if found else []

    def _plain(self, text: str) -> list[Message] | None:
        """Read a prompt that has the run's own system prompt, or none."""
        if not (self._separators and text.startswith(self._separators[0])):
            return None
        return _turns(text.removeprefix(self._separators[0]), *self._separators[1:])

    def _with_system(self, text: str) -> list[Message] | None:
        if not self._separators_with_system:
            return None
        opening, after_system, *others = self._separators_with_system
        system, _, rest = text.removeprefix(opening).partition(after_system)
        turns = _turns(rest, *others)
        return turns and [{"role": "system", "content": system}, *turns]


def _turns(text: str, before_reply: str, before_question: str, ending: str) -> list[Message] | None:
    if not (before_reply and before_question):
        return None
    texts = re.split(f"{re.escape(before_reply)}|{re.escape(before_question)}", text.removesuffix(ending))
    return _alternating(texts) if len(texts) % 2 else None


def _alternating(texts: list[str]) -> list[Message]:
    return [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]
