"""Gives a run its name and its project, in a small file in the run's own folder.

The label travels and is deleted with the run, so no list of runs can fall out of step with the folders. A run without
one, as from version 0.1.0 or from a command without `--project`, belongs to the first project.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime

from trickletune.engine.app_files import read_cache_file
from trickletune.engine.errors import UserError
from trickletune.engine.files import write_json
from trickletune.engine.runs.folder import Run

LABEL_FILE = "label.json"
FIRST_PROJECT = "first"
"""The id of the project that holds every run which no other project claims."""
LONGEST_NAME = 80
_NAMES_LISTED = 6


@dataclass(frozen=True)
class Label:
    """The content of `label.json`."""

    project: str
    """The project's id."""
    name: str


def label_of(run: Run) -> Label:
    """Return a run's label. One that is missing or damaged costs the run its name and project, but never hides it."""
    return read_cache_file(run.folder / LABEL_FILE, Label) or Label(FIRST_PROJECT, _name_from_folder(run))


def write_label(run: Run, label: Label) -> None:
    write_json(run.folder / LABEL_FILE, asdict(label))


def _name_from_folder(run: Run) -> str:
    """Name a run after the time in its folder's name or, if the user named the folder, after that."""
    with suppress(ValueError):
        began = datetime.strptime(run.folder.name[:17], "%Y-%m-%d-%H%M%S")
        return f"Run of {began.day} {began:%b, %H:%M:%S}"
    return run.folder.name


def clean_name(text: str) -> str:
    """Return a project's or a run's name on one line, or refuse it. A name is never part of a path."""
    visible = "".join(" " if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in text)
    name = re.sub(r"\s+", " ", unicodedata.normalize("NFC", visible)).strip()
    if not name:
        raise UserError("The name is empty. Type a few words that you will know it by.")
    if len(name) > LONGEST_NAME:
        raise UserError(f"That name has {len(name):,} characters. Shorten it to {LONGEST_NAME} or fewer.")
    return name


def listed(names: list[str]) -> str:
    """Join names for a sentence. Of a long list, only the first few are given."""
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(names[:_NAMES_LISTED]) + more


def unused_name(name: str, taken: list[str]) -> str:
    """Return the name, with a number after it if it is taken. Case does not tell two names apart."""
    folded, candidate, number = {other.casefold() for other in taken}, name, 1
    while candidate.casefold() in folded:
        number += 1
        candidate = f"{name[: LONGEST_NAME - len(f' {number}')]} {number}"
    return candidate
