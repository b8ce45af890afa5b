"""Read a file into examples: `{"messages": [...]}` or `{"text": ...}`."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from engine.errors import UserError

Example = dict[str, Any]
SUFFIXES = (".jsonl", ".json", ".csv", ".txt", ".md")

_PAIRS = (("instruction", "output"), ("question", "answer"), ("prompt", "completion"), ("prompt", "response"))


@dataclass(frozen=True)
class Row:
    """One record of the file: an example, or the reason why it is not one."""

    number: int
    example: Example | None
    problem: str = ""


def read_rows(path: Path, prompt_column: str | None = None, response_column: str | None = None) -> Iterator[Row]:
    if bool(prompt_column) != bool(response_column):
        raise UserError("Name both the prompt column and the response column, or neither.")
    pairs = ((prompt_column, response_column),) if prompt_column and response_column else _PAIRS
    found = False
    for number, record in enumerate(_records(path), 1):
        example = _example(record, pairs) if isinstance(record, dict) else None
        found = found or example is not None
        yield Row(number, example, "" if example else "no question and answer, conversation or text")
    if not found:
        raise UserError(
            f"{path.name} holds no examples. Each row needs 'messages', 'instruction' and 'output', "
            "'question' and 'answer', or 'text'."
        )


def _records(path: Path) -> list[Any]:
    if not path.is_file():
        raise UserError(f"There is no file at {path}. Check the path.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path.name} is not a kind of file that can be read. Save it as {', '.join(SUFFIXES)}.")
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = str(from_bytes(raw).best() or "")
    try:
        match path.suffix.lower():
            case ".csv":
                return list(csv.DictReader(io.StringIO(text, newline="")))
            case ".json" if text.lstrip().startswith("["):
                return list(json.loads(text))
            case ".json" | ".jsonl":
                return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, csv.Error, RecursionError) as error:
        raise UserError(f"{path.name} is not valid {path.suffix[1:].upper()} ({error}). Save it again.") from error
    return [{"text": text}]


def _example(record: dict[str, Any], pairs: tuple[tuple[str, str], ...]) -> Example | None:
    for prompt, response in pairs:
        if record.get(prompt) not in (None, "") and record.get(response) not in (None, ""):
            extra = f"\n\n{record['input']}" if prompt == "instruction" and record.get("input") else ""
            turns = (("user", f"{record[prompt]}{extra}"), ("assistant", str(record[response])))
            return {"messages": [{"role": role, "content": content} for role, content in turns]}
    messages = record.get("messages")
    if isinstance(messages, list) and all(isinstance(m, dict) and isinstance(m.get("content"), str) for m in messages):
        turns_by_role = [{"role": message.get("role"), "content": message["content"]} for message in messages]
        return {"messages": turns_by_role} if any(turn["role"] == "assistant" for turn in turns_by_role) else None
    return {"text": record["text"]} if isinstance(record.get("text"), str) and record["text"].strip() else None
