"""Reduces a run's chat format to the fixed text between a conversation's turns, by rendering trial conversations.

Ollama cannot run a model's Jinja template, and that template knows nothing of the run's system prompt. From these few
strings, `templates.py` writes a template in either language.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trickletune.engine.data.examples import Message
from trickletune.engine.export.request import CannotWrite
from trickletune.engine.inference.prompts import Prompter

SYSTEM, TOOLS, CALL_ID = "Sx0x", "Tx0x", "Ix0x"
"""Within a separator, these stand for the system prompt, the list of tools, and the id of the call just written."""
_TURNS = ("Ux1x", "Ax2x", "Ux3x", "Ax4x", "Ux5x")
_TRIAL = ("Hello there.", "Ahoy, 2 you!", "And\nthen?", "Nothing.", "Sure?", "Yes", "Goodbye \u00e9")


class Separators(NamedTuple):
    """The text before each kind of turn. Some formats put the system prompt in the first question, some in the last."""

    only: str
    """Comes before a question that is both the first and the last."""
    first: str
    reply: str
    middle: str
    last: str
    end: str
    """Comes after the last question, and invites the reply."""


class JsonStyle(NamedTuple):
    """How a chat format spaces its JSON."""

    comma: str
    colon: str
    indent: int | None = None

    def dumps(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(self.comma, self.colon), indent=self.indent)


@dataclass(frozen=True)
class ToolTemplate:
    """How a chat format writes tools, calls and results. `tool_template.py` finds it."""

    style: JsonStyle
    lists_whole_tools: bool
    """False if only each tool's `function` is listed."""
    between_tools: str
    questions: dict[tuple[bool, bool, str], str]
    """The text before a question in a chat with tools, by whether the chat has a system prompt of its own, whether the
    question is the first, and its place: `earlier`, `latest` if only calls and results follow it, or `last`."""
    steps: dict[tuple[str, str], str]
    """The text between two of these: a question, a reply, a call, a result, and the end of the prompt."""
    after_name: str
    """Comes between a call's name and its arguments."""
    call_style: JsonStyle
    quotes_results: bool
    tag: str
    """What the model writes to open a call, if anything comes before the JSON."""

    def respelled(self, spelled: Callable[[str, bool], str]) -> "ToolTemplate":
        """Pass each separator through a function, which is also told whether it starts the prompt."""
        questions = {key: spelled(text, key[1]) for key, text in self.questions.items()}
        return replace(self, questions=questions, steps={key: spelled(text, False) for key, text in self.steps.items()})


@dataclass(frozen=True)
class PromptTemplate:
    """A chat format that only puts fixed text between the turns."""

    start: str
    """The BOS token, if programs add it by themselves."""
    system: str
    """The system prompt to use when a chat gives none."""
    with_system: Separators
    bare: Separators
    """The separators for when there is no system prompt at all."""
    continues: bool = False
    """True if the model has seen no conversations. It then gets the last message as a text to go on with."""
    tools: ToolTemplate | None = None
    """None if a caller cannot pass tools of its own."""
    last_question_only: bool = False
    """True if the turns before the last question are left out."""

    def render(self, turns: list[str], system: str = "") -> str:
        """Return the prompt for these turns, which alternate from a question to a question."""
        system = system or self.system
        separators = Separators(
            *(separator.replace(SYSTEM, system) for separator in (self.with_system if system else self.bare))
        )
        if self.continues or self.last_question_only or len(turns) == 1:
            return self.start + separators.only + turns[-1] + separators.end
        before = [
            separators.first,
            *([separators.reply, separators.middle] * len(turns))[: len(turns) - 2],
            separators.last,
        ]
        return (
            self.start
            + "".join(separator + turn for separator, turn in zip(before, turns, strict=True))
            + separators.end
        )


def conversation(turns: list[str]) -> list[Message]:
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def trials() -> list[tuple[list[str], str]]:
    """Return conversations, each with a system prompt, on which to check a template."""
    return [(list(_TRIAL[:count]), system) for count in (1, 3, 7) for system in ("", "Be brief.")]


def prompt_text(prompter: Prompter, turns: list[str], system: str | None) -> str:
    return decoded_prompt(prompter, prompter.ids(conversation(turns), system))


def decoded_prompt(prompter: Prompter, ids: list[int]) -> str:
    """Return training's prompt decoded from its tokens, so that it has exactly the spaces that the tokenizer leaves."""
    encoder, anchor = prompter.format.encoder, [prompter.format.stop_id]
    return encoder.decode(anchor + ids).removeprefix(encoder.decode(anchor))


def infer_template(prompter: Prompter) -> PromptTemplate:
    """Find the separators around placeholder turns, and refuse a format that they do not reproduce."""
    encoder, question = prompter.format.encoder, [_TURNS[0]]
    ids = prompter.ids(conversation(question))
    start = encoder.decode(encoder.start_ids) if ids[: len(encoder.start_ids)] == encoder.start_ids else ""

    def separators(system: str) -> Separators:
        only, _, end = prompt_text(prompter, question, system).removeprefix(start).rpartition(_TURNS[0])
        rest, found = prompt_text(prompter, list(_TURNS), system).removeprefix(start), []
        for turn in _TURNS:
            separator, _, rest = rest.partition(turn)
            found.append(separator)
        first, reply, middle, _, last = found
        return (
            Separators(only, only, "", "", "", end)
            if prompter.continues
            else Separators(only, first, reply, middle, last, end)
        )

    # The run's own system prompt as the template trims it, or else the one that the template makes up.
    before, _, after = prompt_text(prompter, question, SYSTEM).partition(SYSTEM)
    usual = prompt_text(prompter, question, None)
    fits = after and usual.startswith(before) and usual.endswith(after)
    prompt = PromptTemplate(
        start, usual[len(before) : -len(after)] if fits else "", separators(SYSTEM), separators(""), prompter.continues
    )
    if any(prompt.render(turns, system) != prompt_text(prompter, turns, system or None) for turns, system in trials()):
        raise CannotWrite("its chat template does more than put fixed text between the turns, and Ollama cannot")
    return prompt
