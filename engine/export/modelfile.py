"""Describes a GGUF export as a model for Ollama: in a Modelfile, and in the terms of its API. This needs no torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from trickletune.engine.data.examples import Message
from trickletune.engine.paths import stored_path
from trickletune.engine.weights.gguf.source import GgufSource
from trickletune.engine.weights.ollama_store import OllamaModel

MODELFILE = "Modelfile"
UNKNOWN_BASE = "./base.gguf"
"""Stands for the base model's file in an adapter's Modelfile, when the run was trained on a folder."""
_FIRST_LINE = re.compile(r'FROM "(.*)"')
_PENALTIES = {"presence_penalty", "frequency_penalty"}


@dataclass(frozen=True, kw_only=True)
class OllamaRecipe:
    """What Ollama needs to run an export with the prompts that it was trained on."""

    file: str
    """The name of the export's GGUF file."""
    is_adapter: bool
    base: GgufSource | None
    """The model that was trained on, if that is a GGUF."""
    system: str
    """The system prompt that training used, whether the run's own or the base model's."""
    written: dict[str, Any] | None
    """The `template`, `system` and `parameters` that are written for the run, if its format can be written in Go."""
    parser: str | None
    """The built-in parser to name beside that template, for a family that Ollama always prompts by its own renderer."""
    keeps_template: bool
    """True if the base is in Ollama, and training followed its own template."""
    start: str
    """The BOS token. Ollama adds it after a template, but its built-in renderer for Gemma 4 writes it."""
    trials: list[tuple[list[Message], str]]
    """Some conversations, each with the prompt that Ollama must render for it."""
    prompts_of_last_questions: list[str]
    """If a chat's earlier messages are to be left out, the prompt that each trial should get instead."""
    is_greedy: bool

    @property
    def own(self) -> OllamaModel | None:
        """The user's model in Ollama that the run was trained on."""
        return self.base.ollama if self.base else None

    @property
    def task_parameters(self) -> dict[str, Any]:
        """The parameters that the task needs, whatever the user's model has. A penalty would change a greedy reply."""
        if not self.is_greedy:
            return {}
        penalties = _PENALTIES & (self.own.parameters.keys() if self.own else set())
        return {"temperature": 0, "repeat_penalty": 1} | dict.fromkeys(sorted(penalties), 0)

    def own_settings(self) -> dict[str, Any]:
        """Return how the user's model prompts, with training's system prompt, for a model that cannot inherit that."""
        assert self.own
        settings = {
            "template": self.own.text("template"),
            "system": self.system or self.own.text("system"),
            "parameters": self.own.parameters | self.task_parameters,
            "messages": json.loads(self.own.text("messages") or "[]"),
        }
        return settings | {key: self.own.description.get(key) for key in ("renderer", "parser")}

    def written_settings(self) -> dict[str, Any]:
        """Return the template that is written for the run, with any parameters that the user's model has."""
        assert self.written
        ours, theirs = self.written["parameters"], self.own.parameters if self.own else {}
        stops = list(dict.fromkeys([*ours.get("stop", []), *theirs.get("stop", [])]))
        parameters = ours | theirs | self.task_parameters | {"stop": stops}
        settings = {"template": self.written["template"], "system": self.written["system"], "parameters": parameters}
        if not self.parser:
            return settings
        return settings | {"renderer": self.own and self.own.description.get("renderer"), "parser": self.parser}

    def can_override(self, system: str) -> bool:
        """Return whether a model that is built `FROM` the user's would obey another template and this system prompt.

        A Modelfile can replace what it inherits, but cannot remove it. And a built-in renderer beats any template.
        """
        if not (own := self.own):
            return False
        return not (own.description.get("renderer") or own.layers("messages") or (own.text("system") and not system))


def without_private_paths(text: str) -> str:
    """Return a Modelfile that names its base model's file by the last part of the path, so that it can be published."""
    found = _FIRST_LINE.match(text)
    path: PurePath = stored_path(found[1]) if found else Path()
    return f"FROM ./{path.name}{text[found.end() :]}" if found and path.is_absolute() else text
