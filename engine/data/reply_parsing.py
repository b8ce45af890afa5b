"""Reads out of a reply what a task judges: its label, its final number, its JSON or its tool calls.

The expected reply and the model's go through the same functions. They forgive what a person would, such as a code
fence around JSON, so that the base model is not marked down for its manners.
"""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])[-\u2212][$\u20ac\u00a3]?)?(?P<digits>{_DIGITS})(?:/(?P<under>[1-9]\d*))?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_FINAL_MARK = re.compile(r"####|\\boxed\{")
_ENDS_IN_A_NUMBER = re.compile(r"\d[}$%*]*( ?[^\W\d]{1,12})?[.*$\s]*\Z")
_ENDS_IN_JOINED_NUMBERS = re.compile(r"\d([-:]|[./]\d+[./])\d+\D*\Z")
_STATES_A_RESULT = re.compile(r"=|\b(is|are|equals|makes|gives) \W{0,3}[\d.,/]+\D*\Z")
_SQL = re.compile(r"(```sql\s*)?(SELECT|INSERT|UPDATE|DELETE|WITH) |select .* from ")
_SHORTEST_WORKING = 30  # characters
_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL | re.IGNORECASE)
_ENDS_OF_REASONING = ("</think>", "<channel|>", "[/THINK]", "<|channel|>final<|message|>")
# The ways in which chat templates name the tool outside of JSON: Qwen3.5, Gemma 4, Mistral, GLM, gpt-oss and DeepSeek.
_CALL_OPENING = re.compile(
    r"(?:<function=|tool_call>call:|\[TOOL_CALLS\]|<tool_call>|to=functions\.|tool\u2581sep\uff5c>)([\w.-]+)"
)
_TAGGED_ARGUMENT = re.compile(
    r"<(?:parameter=|arg_key>)([^<>]+)(?:>|</arg_key>\s*<arg_value>)(.*?)</(?:parameter|arg_value)>", re.DOTALL
)


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """In a spelling that is equal for equal arguments."""


def end_of_reasoning(reply: str) -> int:
    """Return the position after a reply's reasoning, which is 0 if it has none."""
    return max((reply.rindex(end) + len(end) for end in _ENDS_OF_REASONING if end in reply), default=0)


def without_reasoning(reply: str) -> str:
    return reply[end_of_reasoning(reply) :].strip()


def written_label(reply: str, labels: Sequence[str]) -> str | None:
    """Return the label that the whole reply spells, in capitals or not and with or without a full stop."""
    if reply in labels:
        return reply
    bare = reply.strip(" \n.\"'*`").casefold()
    return next((label for label in labels if label.casefold() == bare), None)


def final_number(reply: str) -> Decimal | None:
    """Return the number that is marked as the answer, by #### or \\boxed, or else the last one."""
    *before, marked = _FINAL_MARK.split(reply)
    numbers = list(_NUMBER.finditer(marked))[:1] if before else []
    numbers = numbers or list(_NUMBER.finditer(reply))
    if not numbers:
        return None
    last = numbers[-1]
    digits = last["digits"].replace(",", "" if _THOUSANDS.fullmatch(last["digits"]) else ".")
    value = Decimal(digits) / Decimal(last["under"] or 1)
    return -value if last["minus"] else value


def ends_in_a_number(reply: str) -> bool:
    """Return whether the reply's answer is its last number, which a date, a time or a query's is not."""
    if not _ENDS_IN_A_NUMBER.search(reply[-40:]) or _SQL.match(reply):
        return False
    is_worked_out = len(reply) > _SHORTEST_WORKING or _STATES_A_RESULT.search(reply) or _FINAL_MARK.search(reply)
    return not _ENDS_IN_JOINED_NUMBERS.search(reply[-40:]) and bool(is_worked_out or len(_NUMBER.findall(reply)) == 1)


def json_in(reply: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or the list that the reply is, or that its code fence holds."""
    for text in (reply, *_FENCED.findall(reply)[:1]):
        try:
            value = json.loads(text, parse_float=_number)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict | list):
            return value
    return None


def canonical(value: Any) -> str:
    """Spell a JSON value so that the order of its keys does not matter. Unlike in Python, true differs from 1."""
    return json.dumps(value, sort_keys=True)


def tool_calls(reply: str) -> list[ToolCall]:
    """Return the calls that a reply makes, in their order."""
    _, *pieces = _CALL_OPENING.split(reply)
    if pieces:
        return [ToolCall(name, _arguments(rest)) for name, rest in zip(pieces[::2], pieces[1::2], strict=True)]
    return [
        ToolCall(str(found["name"]), canonical(found[key]))
        for found in objects_in(reply)
        for key in ("arguments", "parameters")
        if "name" in found and key in found
    ]


def _arguments(text: str) -> str:
    """Read the arguments that follow a tool's name: as tags, as JSON, or else as the text stands."""
    if tagged := _TAGGED_ARGUMENT.findall(text):
        return canonical({name: value.strip() for name, value in tagged})
    return next(map(canonical, objects_in(text)), " ".join(text.split()))


def objects_in(text: str) -> Iterator[dict[str, Any]]:
    """Yield the outermost JSON objects that stand anywhere in a text."""
    decoder, position = json.JSONDecoder(parse_float=_number), 0
    while (position := text.find("{", position)) >= 0:
        try:
            found, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            position += 1
        else:
            yield found


def _number(text: str) -> int | float:
    """Read 2.0 as 2, since JSON has only one kind of number."""
    return int(value) if (value := float(text)).is_integer() else value
