"""Works out how Ollama must prompt an export, and writes its Modelfile."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trickletune.engine.export.gguf.architecture import Architecture
from trickletune.engine.export.gguf.prompt_template import (
    PromptTemplate,
    Separators,
    conversation,
    infer_template,
    prompt_text,
)
from trickletune.engine.export.gguf.templates import modelfile, ollama_model, parameter_lines
from trickletune.engine.export.gguf.tool_template import with_tools
from trickletune.engine.export.modelfile import MODELFILE, UNKNOWN_BASE, OllamaRecipe
from trickletune.engine.export.needs import Needs
from trickletune.engine.export.request import CannotWrite
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.weights.gguf.ollama_template import template_obstacle
from trickletune.engine.weights.gguf.source import GgufSource
from trickletune.engine.weights.gguf.tokenizer import adds_space

_TRIALS = (["Hello there."], ["Hello.", "Ahoy, 2 you!", "And then?"])
_GEMMA4_PARSERS = {True: "gemma4", False: "gemma4-no-thinking"}
"""By whether the model is to think. Ollama ignores a Gemma 4's template, and asks it to think if its parser can."""


class Prompts:
    """A run's prompts as they must be spelled for llama.cpp and Ollama to tokenise them as training did."""

    def __init__(self, prompter: Prompter, base: GgufSource | None, needs: Needs) -> None:
        """`base` is the model that was trained on if that is a GGUF, whose tokenizer the export then keeps."""
        self._prompter, self._base, encoder = prompter, base, prompter.format.encoder
        self._needs = needs
        self._added_space = None
        """Finds the spaces that the file's tokenizer adds by itself, after its special tokens."""
        if base and adds_space(base.header()):
            self._added_space = re.compile(f"({'|'.join(map(re.escape, encoder.added))}) ")
        self.template: PromptTemplate | None = None
        self.problem: CannotWrite | None = None
        """Why no template can be written for the run, if none can."""
        try:
            template = self._respelled(with_tools(infer_template(prompter), prompter))
            self.template = replace(template, last_question_only=needs.last_question_only)
        except CannotWrite as problem:
            self.problem = problem
        follows_ollama = bool(base and base.ollama and template_obstacle(base.ollama) is None)
        self.keeps_own = follows_ollama and prompter.format.name == "template" and not prompter.tools
        """True if the model's own template in Ollama is the one that training followed, and suits the task."""
        if self.template and needs.last_question_only:
            self.keeps_own = False
        if self.keeps_own and self.template:  # Ollama turns thinking on by default, and a Modelfile cannot turn it off
            question, prompt_ids = conversation(_TRIALS[0]), prompter.format.prompt_ids
            self.keeps_own = prompt_ids(question, thinking=prompter.thinking) == prompt_ids(question, thinking=True)

    def _spelled(self, text: str, starts_prompt: bool) -> str:
        if not self._added_space:
            return text
        return self._added_space.sub(r"\1", text.removeprefix(" ") if starts_prompt else text)

    def _respelled(self, template: PromptTemplate) -> PromptTemplate:
        def respelled(separators: Separators) -> Separators:
            texts = separators._asdict().items()
            return Separators(*(self._spelled(text, place in ("only", "first")) for place, text in texts))

        tools = template.tools and template.tools.respelled(self._spelled)
        return replace(
            template, with_system=respelled(template.with_system), bare=respelled(template.bare), tools=tools
        )

    def _as_ollama_renders(self, turns: list[str]) -> str:
        encoder = self._prompter.format.encoder
        text = prompt_text(self._prompter, turns, None).removeprefix(encoder.decode(encoder.start_ids))
        return self._spelled(text, starts_prompt=True)

    def write_modelfile(self, path: Path, is_adapter: bool, architecture: Architecture) -> OllamaRecipe:
        """Write the Modelfile beside the GGUF at `path`, and return the same for Ollama's API."""
        chat_format, template = self._prompter.format, self.template
        stops = [chat_format.encoder.decode([stop]) for stop in sorted(chat_format.stop_ids)]
        recipe = OllamaRecipe(
            file=path.name,
            is_adapter=is_adapter,
            base=self._base,
            system=self._prompter.system or "",
            written=ollama_model(template, path.name, stops, architecture.short_context) if template else None,
            parser=_GEMMA4_PARSERS[self._prompter.thinking] if architecture.name == "gemma4" else None,
            keeps_template=self.keeps_own,
            start=chat_format.encoder.decode(chat_format.encoder.start_ids),
            trials=[(conversation(turns), self._as_ollama_renders(turns)) for turns in _TRIALS],
            prompts_of_last_questions=[
                self._as_ollama_renders(turns[-1:]) for turns in _TRIALS if self._needs.last_question_only
            ],
            is_greedy=self._needs.is_greedy,
        )
        text = "\n".join(_adapter_lines(recipe) if is_adapter else _model_lines(recipe))
        path.with_name(MODELFILE).write_text(f"{text}\n", encoding="utf-8", newline="\n")
        return recipe


def _settings_lines(settings: dict[str, Any]) -> list[str]:
    """Return all of a Modelfile but its first line."""
    lines = modelfile(settings | {"file": ""}).removesuffix("\n").split("\n")[1:]
    return lines + [f"{key.upper()} {settings[key]}" for key in ("renderer", "parser") if settings.get(key)]


def _model_lines(recipe: OllamaRecipe, start: str | None = None) -> list[str]:
    """Return a Modelfile that inherits nothing. Unless `start` says otherwise, it is built from the export's file."""
    lines = [start or f"FROM ./{recipe.file}"]
    if recipe.written:
        return lines + _settings_lines(recipe.written_settings())
    if recipe.keeps_template:
        return lines + _settings_lines(recipe.own_settings())
    return lines + parameter_lines(recipe.task_parameters)


def _adapter_lines(recipe: OllamaRecipe) -> list[str]:
    """Return a Modelfile that is built from the user's model in Ollama, if that can prompt as training did."""
    adapter, own, system = f"ADAPTER ./{recipe.file}", recipe.own, recipe.system
    parameters = parameter_lines(recipe.task_parameters)
    if own and recipe.keeps_template and system in ("", own.text("system")):
        return [f"FROM {own.name}", adapter, *parameters]
    system_lines = [line for line in _model_lines(recipe) if line == f'SYSTEM """{system}"""']
    if own and recipe.keeps_template and system_lines:
        return [f"FROM {own.name}", adapter, *system_lines, *parameters]
    if own and recipe.can_override(system if system_lines else ""):
        start = f"FROM {own.name}"
    elif recipe.base:
        start = f'FROM "{recipe.base.files[0]}"'
    else:
        start = f"# After FROM, give a GGUF of the base model, or its name in Ollama.\nFROM {UNKNOWN_BASE}"
    return _model_lines(recipe, f"{start}\n{adapter}")
