"""Keeps the replies that the user has corrected or preferred, as a source of the project's data.

They are the lines of one JSON Lines file. An example is a conversation under `messages`, and a preference has TRL's
`prompt`, `chosen` and `rejected`. Each change writes a new version of the file, and none is ever changed. So a past run
and a copy of the project keep the version that they had.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trickletune.engine.data.adapting import Tools
from trickletune.engine.data.corrections import prompt_of
from trickletune.engine.data.examples import Message
from trickletune.engine.data.sources import DataFile, NoRowUsable
from trickletune.engine.errors import UserError
from trickletune.engine.files import write_atomically
from trickletune.engine.projects.added_data import delete_unless_used, new_entry
from trickletune.engine.projects.project import Project, projects_locked
from trickletune.engine.projects.registry import all_projects
from trickletune.engine.settings import Source

_FILE_NAME = "corrections.jsonl"
_MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")

Reply = str | Mapping[str, Any]
"""A reply's text, or a whole assistant message, which may have `tool_calls`."""


@dataclass(frozen=True)
class Correction:
    """A conversation, and the reply that the user wants it to get."""

    messages: list[Message]
    """The conversation before the reply."""
    reply: Message
    rejected: Message | None = None
    """For a preference, the reply that the user liked less."""
    tools: Tools | None = None

    def to_json(self) -> dict[str, Any]:
        """Return its line of the file. The earlier replies are the model's own, so their weight is 0."""
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in self.messages]
        tools = {"tools": self.tools} if self.tools else {}
        if self.rejected is None:
            return {"messages": [*prompt, self.reply]} | tools
        return {"prompt": prompt, "chosen": [self.reply], "rejected": [self.rejected]} | tools

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> "Correction":
        turns = line["messages"] if "messages" in line else [*line["prompt"], *line["chosen"]]
        *messages, reply = map(_message, turns)
        _require_a_question(messages)
        return cls(messages, reply, _message(line["rejected"][0]) if "rejected" in line else None, line.get("tools"))


def keep_example(project: Project, messages: Sequence[Message], reply: Reply, tools: Tools | None = None) -> int:
    """Have the project's next runs learn this reply to a conversation, and return how many corrections it has.

    `messages` ends with the user's message or a tool's result. An earlier correction of the same prompt is replaced.
    """
    return _keep(project, Correction(list(map(_message, messages)), _reply(reply), None, tools))


def keep_preference(
    project: Project, messages: Sequence[Message], chosen: Reply, rejected: Reply, tools: Tools | None = None
) -> int:
    """Do as `keep_example` does with `chosen`, and store beside it the reply that the user liked less."""
    if _reply(chosen) == _reply(rejected):
        raise UserError("The two replies are the same, so neither is better. Edit one, or keep it as an example.")
    return _keep(project, Correction(list(map(_message, messages)), _reply(chosen), _reply(rejected), tools))


def corrections_of(project: Project) -> list[Correction]:
    """Return a project's corrections, starting with the oldest."""
    return read_corrections(corrections_source(project.settings.sources))


def remove_correction(project: Project, number: int) -> None:
    """Remove the correction that has this place in `corrections_of`, counted from 1."""

    def without_it(corrections: list[Correction]) -> list[Correction]:
        if number not in range(1, len(corrections) + 1):
            raise UserError(f"There is no correction {number}. {project.name} has {len(corrections)}, counted from 1.")
        return corrections[: number - 1] + corrections[number:]

    _change(project, without_it)


def corrections_source(sources: Sequence[Source]) -> Source | None:
    return next((source for source in sources if source.corrections), None)


def read_corrections(source: Source | None) -> list[Correction]:
    """Return the corrections in a source's file. One that has been deleted, as Storage allows, has none."""
    if source is None or not (path := Path(source.path or "")).is_file():
        return []
    try:
        return [Correction.from_json(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    except (ValueError, LookupError, TypeError, UserError) as error:
        raise UserError(
            f"The corrections in {path} are damaged. Mend that file, or remove it on the Data tab to begin anew."
        ) from error


def with_corrections(sources: Sequence[Source], corrections: Sequence[Correction]) -> list[Source]:
    """Write a new version of the file, and return the sources with that in place of the old one."""
    if not corrections:
        return with_corrections_source(sources, None)
    (entry := new_entry()).mkdir(parents=True)
    text = "".join(json.dumps(each.to_json(), ensure_ascii=False) + "\n" for each in corrections)
    write_atomically(entry / _FILE_NAME, text.encode(errors="replace").decode())  # half an emoji becomes a ?
    old = corrections_source(sources) or Source(path=_FILE_NAME, corrections=True)
    return with_corrections_source(sources, replace(old, path=str(entry / _FILE_NAME)))


def with_corrections_source(sources: Sequence[Source], new: Source | None) -> list[Source]:
    """Return the sources with `new`, or nothing, in the place of their corrections, or else after them all."""
    place = next((index for index, source in enumerate(sources) if source.corrections), len(sources))
    return [*sources[:place], *filter(None, [new]), *sources[place + 1 :]]


def _keep(project: Project, correction: Correction) -> int:
    all_projects()  # which makes the first project, if a command's run belongs to it and it has no file yet
    _require_a_question(correction.messages)
    if correction.messages[0] == {"role": "system", "content": project.settings.system_prompt}:
        correction = replace(correction, messages=correction.messages[1:])  # so it follows a change of that setting
    _require_learnable(correction)
    prompt = prompt_of(correction.messages)
    return _change(project, lambda old: [*(each for each in old if prompt_of(each.messages) != prompt), correction])


def _change(project: Project, change: Callable[[list[Correction]], list[Correction]]) -> int:
    """Replace the project's corrections, and return their number. The old version goes unless something uses it."""
    with projects_locked():
        project.require_intact()
        settings = project.settings
        old = corrections_source(settings.sources)
        corrections = change(read_corrections(old))
        project.choose(replace(settings, sources=with_corrections(settings.sources, corrections)))
        with suppress(UserError, OSError):  # Storage then lists it as data that no project uses
            delete_unless_used([Path(old.path).parent] if old and old.path else [])
    return len(corrections)


def _require_a_question(messages: list[Message]) -> None:
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise UserError("A correction needs a conversation that ends with the message to reply to. Add that message.")


def _require_learnable(correction: Correction) -> None:
    """Refuse a correction that training would skip, such as an empty reply, by reading it as training does."""
    with TemporaryDirectory() as folder:
        path = Path(folder) / _FILE_NAME
        path.write_text(json.dumps(correction.to_json()), encoding="utf-8")
        with suppress(NoRowUsable):  # the row itself says why
            for row in DataFile(path, _FILE_NAME, Source(path=str(path), corrections=True)).rows():
                if row.outcome != "learned":
                    raise UserError(f"This correction cannot be learned: {row.problem}. Change it, and keep it again.")


def _reply(reply: Reply) -> Message:
    return _message(
        {"content": reply, "role": "assistant"} if isinstance(reply, str) else {**reply, "role": "assistant"}
    )


def _message(turn: Mapping[str, Any]) -> Message:
    """Return what is stored of a message. Whatever else a chat keeps with it is left out."""
    if not isinstance(turn, Mapping) or "role" not in turn or not isinstance(turn.get("content") or "", str):
        raise UserError('Each message needs a role and its text, as in {"role": "user", "content": "Hello"}.')
    return {"role": turn["role"], "content": ""} | {key: turn[key] for key in _MESSAGE_KEYS if turn.get(key)}
