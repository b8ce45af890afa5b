"""Offers a desktop shortcut once, and points it at the copy of Trickletune that was started last.

The answer is kept in the app's folder, so that it outlasts an update in a new folder.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import shortcuts
from .console import ask, can_ask, say

ANSWER_WAIT_S = 20


def offer_shortcut(checkout: Path) -> None:
    """Ask, or refresh the shortcut that was made before. Nothing here ever stops the app from opening."""
    record = _read_record()
    try:
        if record.get("answer") == "yes":
            _refresh(record, checkout)
        elif record.get("answer") != "no" and can_ask() and shortcuts.has_desktop():
            _ask(record, checkout)
    except (OSError, UnicodeError) as error:
        say(f"The desktop shortcut could not be made ({error}). Start Trickletune from its folder.")


def _ask(record: dict[str, Any], checkout: Path) -> None:
    question = (
        f"Trickletune opens in {ANSWER_WAIT_S} seconds, or when you answer.\nPut a shortcut to it on your desktop?"
    )
    wanted = ask(question, ANSWER_WAIT_S)
    if wanted is None and not record:  # many people walk away from the first set-up, and never see the question
        _write_record({"answer": "none yet"})
        return
    _write_record({"answer": "no"})  # until it has been made, so that a failure is not repeated at every start
    if wanted:
        files = shortcuts.usual_places()
        for file in files:
            shortcuts.write(file, checkout)
        _write_record({"answer": "yes", "checkout": str(checkout), "files": list(map(str, files))})
        say(f"The shortcut is {files[0]}")


def _refresh(record: dict[str, Any], checkout: Path) -> None:
    if record.get("checkout") != str(checkout):
        for file in record.get("files", []):
            if Path(file).exists():  # one that the user deleted stays deleted
                shortcuts.write(Path(file), checkout)
        _write_record(record | {"checkout": str(checkout)})


def record_file() -> Path:
    """Return the record's path. This repeats `places.own_folder`, which needs libraries that set-up does not have."""
    if moved := os.environ.get("TRICKLETUNE_HOME"):
        return Path(moved).expanduser() / "shortcut.json"
    if sys.platform == "win32":
        data = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    elif sys.platform == "darwin":
        data = Path.home() / "Library" / "Application Support"
    else:
        data = shortcuts.xdg_data_folder()
    return data / "trickletune" / "shortcut.json"


def _read_record() -> dict[str, Any]:
    with suppress(OSError, ValueError):
        record = json.loads(record_file().read_text(encoding="utf-8"))
        files = record.get("files", []) if isinstance(record, dict) else None
        if isinstance(files, list) and all(isinstance(file, str) for file in files):
            return dict(record)
    return {}


def _write_record(record: dict[str, Any]) -> None:
    record_file().parent.mkdir(parents=True, exist_ok=True)
    record_file().write_text(json.dumps(record), encoding="utf-8")
