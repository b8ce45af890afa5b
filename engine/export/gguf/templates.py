"""Writes a `PromptTemplate` in Go's language for Ollama, and in Jinja for llama.cpp and LM Studio.

All text goes in as escaped string literals, so that none of it can be taken for the template's code, or end the
Modelfile's quotation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from trickletune.engine.export.gguf.go_tools import go_literal, tools_opening, turn_with_tools
from trickletune.engine.export.gguf.prompt_template import SYSTEM, PromptTemplate
from trickletune.engine.weights.gguf.go_to_jinja import jinja_literal

_OUTPUT = "{{- %s }}"  # in both languages
_GO_FIND_LAST_QUESTION = (
    '{{- $asked := 0 }}{{- range $place, $_ := .Messages }}{{- if eq .Role "user" }}{{- $asked = $place }}'
    "{{- end }}{{- end }}"
)
_JINJA_FROM_LAST_QUESTION = (
    '{%- set ns.asked = 0 %}{%- for message in messages %}{%- if message.role == "user" %}'
    "{%- set ns.asked = loop.index0 %}{%- endif %}{%- endfor %}{%- for message in messages[ns.asked:] %}"
)


class _Language(NamedTuple):
    """How a template language spells a string, a condition, and the variables that the separators depend on."""

    literal: Callable[[str], str]
    when: str
    """A format string for if-else, which takes the condition and the two branches."""
    system: str
    first: str
    last: str


_GO = _Language(go_literal, "{{- if %s }}%s{{- else }}%s{{- end }}", "$system", "$first", "$last")
_JINJA = _Language(jinja_literal, "{%%- if %s %%}%s{%%- else %%}%s{%%- endif %%}", "ns.system", "ns.first", "loop.last")


def _parts(prompt: PromptTemplate, language: _Language) -> tuple[str, str, str]:
    """Return the code that goes before a reply, before a question, and after the last question."""

    def either(condition: str, this: str, that: str) -> str:
        return this if this == that else language.when % (condition, this, that)

    def as_code(separator: str) -> str:
        pieces = (_OUTPUT % language.literal(piece) if piece else "" for piece in separator.split(SYSTEM))
        return (_OUTPUT % language.system).join(pieces)

    only, first, reply, middle, last, end = (
        as_code(separator) if prompt.system else either(language.system, as_code(separator), as_code(bare))
        for separator, bare in zip(prompt.with_system, prompt.bare, strict=True)
    )
    if prompt.continues:
        return "", only, end
    return reply, either(language.first, either(language.last, only, first), either(language.last, last, middle)), end


def go_template(prompt: PromptTemplate) -> str:
    """Return Ollama's template. It leaves out a reply that comes first, as when a long chat has lost its start."""
    reply, question, end = _parts(prompt, _GO)
    opening = ["{{- $system := or .System " + go_literal(prompt.system) + " }}{{- $first := true }}"]
    asking = question + "{{- .Content }}{{- $first = false }}{{- if $last }}" + end + "{{- end }}"
    if prompt.continues:
        turn = ["{{- if $last }}" + question + "{{- .Content }}{{- end }}"]
    elif prompt.tools:
        opening += tools_opening(prompt.tools)
        turn = turn_with_tools(prompt.tools, prompt.system, question, end)
    else:
        turn = [
            '{{- if eq .Role "assistant" }}{{- if not $first }}' + reply + "{{- .Content }}{{- end }}",
            '{{- else if ne .Role "system" }}' + asking + "{{- end }}",
        ]
    if prompt.last_question_only:
        opening.append(_GO_FIND_LAST_QUESTION)
        turn = ["{{- if ge $index $asked }}", *turn, "{{- end }}"]
    loop = "{{- range $index, $_ := .Messages }}{{- $last := eq (len (slice $.Messages $index)) 1 }}"
    return "\n".join([*opening, loop, *turn, "{{- end }}"])


def jinja_template(prompt: PromptTemplate) -> str:
    reply, question, end = _parts(prompt, _JINJA)
    turn = [
        '{%- if message.role == "assistant" %}{%- if not ns.first %}',
        reply + "{{- message.content }}{%- endif %}",
        '{%- elif message.role != "system" %}' + question + "{{- message.content }}{%- set ns.first = false %}",
        "{%- if loop.last %}" + end + "{%- endif %}",
        "{%- endif %}",
    ]
    lines = [
        "{%- set ns = namespace(first=true, system=" + jinja_literal(prompt.system) + ") %}",
        '{%- for message in messages %}{%- if message.role == "system" and message.content %}',
        "{%- set ns.system = message.content %}{%- endif %}{%- endfor %}",
        "{{- " + jinja_literal(prompt.start) + " }}",
        _JINJA_FROM_LAST_QUESTION if prompt.last_question_only else "{%- for message in messages %}",
        *(["{%- if loop.last %}" + question + "{{- message.content }}{%- endif %}"] if prompt.continues else turn),
        "{%- endfor %}",
    ]
    return "\n".join(lines)


def ollama_model(prompt: PromptTemplate, file: str, stops: list[str], context: int | None) -> dict[str, Any]:
    """Return the model as Ollama's API describes one."""
    # Ollama's own penalty on repeats would punish the very phrases that the model was taught.
    parameters = {"stop": list(filter(_is_quotable, stops)), "repeat_penalty": 1}
    if context:
        parameters["num_ctx"] = context
    system = prompt.system if _is_quotable(prompt.system) else ""  # the template holds it in any case
    return {"file": file, "template": go_template(prompt), "system": system, "parameters": parameters}


def _is_quotable(text: str) -> bool:
    """Return whether a Modelfile can hold the text. It has no escapes, and its reader drops what it cannot print."""
    return '"' not in text and text == text.strip() and text.replace("\n", "").isprintable()


def modelfile(model: dict[str, Any]) -> str:
    lines = [f"FROM ./{model['file']}", f'TEMPLATE """{model["template"]}"""']
    # A line of the prompt that begins with a command would look like one, to a reader if not to Ollama.
    if model["system"] and "\n" not in model["system"]:
        lines.append(f'SYSTEM """{model["system"]}"""')
    return "\n".join([*lines, *parameter_lines(model["parameters"])]) + "\n"


def parameter_lines(parameters: dict[str, Any]) -> list[str]:
    lines = []
    for name, value in parameters.items():
        lines += [f'PARAMETER stop "{stop}"' for stop in value] if name == "stop" else [f"PARAMETER {name} {value}"]
    return lines
