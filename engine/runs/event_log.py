"""Reads and writes a run's `events.jsonl`, which the worker appends to and any process may follow.

Each line is one JSON object, called a record here: an event's `kind` and its fields. A reader skips what it cannot use,
such as half a line that a crash left or a kind that a later version added.
"""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from trickletune.engine.events import STORED_KINDS, Ending, Evaluated, Event, Saving
from trickletune.engine.files import sync, write_atomically

Record = dict[str, Any]
_Kind = TypeVar("_Kind", bound=Event)


class EventLog:
    """Reads and writes the events of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, event: Event) -> None:
        """Add an event, on a line of its own even if a full disk cut the last line short."""
        line = json.dumps(to_record(event)).encode() + b"\n"
        with self.path.open("a+b") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    line = b"\n" + line
            file.write(line)
        # After a power cut, the log must hold every event that a checkpoint includes.
        if isinstance(event, Saving | Evaluated | Ending):
            sync(self.path)

    def read(self) -> list[Event]:
        """Return every event so far."""
        return EventReader(self.path).read()

    def of(self, kind: type[_Kind]) -> list[_Kind]:
        """Return the events of one class, or of its subclasses.

        Nearly all of a long log is updates, so only the lines that hold one of the kinds' names are parsed.
        """
        names = [re.escape(json.dumps(name)) for name, stored in STORED_KINDS.items() if issubclass(stored, kind)]
        lines = filter(re.compile("|".join(names).encode()).search, EventReader(self.path).read_lines())
        events = (_to_event(record) for line in lines if (record := _parse_line(line)))
        return [event for event in events if isinstance(event, kind)]

    def mentions(self, kind: type[Event]) -> bool:
        """Return whether any record is of that kind, even one whose fields cannot be interpreted."""
        return any(record["kind"] == kind.kind for record in self.records())

    def records(self) -> list[Record]:
        """Return every line as the dictionary that is stored, whatever its kind."""
        return EventReader(self.path).read_records()

    def remove(self, unwanted: Callable[[Event], bool]) -> None:
        """Rewrite the log without some events. Every other record stays whole, even one that we cannot interpret."""
        lines = []
        for record in self.records():
            event = _to_event(record)
            if event is None or not unwanted(event):
                lines.append(json.dumps(record) + "\n")
        write_atomically(self.path, "".join(lines))


class EventReader:
    """Follows a growing log. Each call returns what has been appended since the call before."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._last_line = b""

    def was_rewritten(self) -> bool:
        """Return whether the last line that was read is no longer in its place, as after a resume."""
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            return file.read(len(self._last_line)) != self._last_line

    def read(self) -> list[Event]:
        """Return the new events."""
        return [event for record in self.read_records() if (event := _to_event(record))]

    def read_records(self) -> list[Record]:
        """Return the new records."""
        return [record for line in self.read_lines() if (record := _parse_line(line))]

    def read_lines(self) -> list[bytes]:
        """Return the new lines. One that is still being written waits for the next call."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return []
        self._offset += len(whole_lines) + len(newline)
        self._last_line = whole_lines.rpartition(b"\n")[2] + newline or self._last_line
        return whole_lines.splitlines()


def _parse_line(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("kind"), str) else None


def to_record(event: Event) -> Record:
    """Return what is stored of an event. A number that is not finite becomes null, since JSON cannot spell it."""
    record: Record = {"kind": event.kind}
    optional = {item.name for item in fields(event) if item.metadata.get("optional")}
    for name, value in asdict(event).items():
        if value is not None or name not in optional:
            record[name] = None if isinstance(value, float) and not math.isfinite(value) else value
    return record


def _to_event(record: Record) -> Event | None:
    """Return the record as an event, or None if its kind is unknown or its fields do not fit that kind."""
    if record["kind"] not in STORED_KINDS:
        return None
    try:
        return _validator(record["kind"]).validate_python(record)
    except ValidationError:
        return None


@cache
def _validator(kind: str) -> TypeAdapter[Event]:
    return TypeAdapter(STORED_KINDS[kind])
