"""Folders and values in the app's home that are made once from their inputs, and found again by a hash of those."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from trickletune.engine.errors import UserError
from trickletune.engine.files import atomic_folder, write_atomically
from trickletune.engine.places import home

_VALUE_FILE = "value.txt"  # a checksum on the first line, and JSON on the second


def cache_folder(kind: str, inputs: object) -> Path:
    """Return where the result of these inputs, which must be JSON, is cached. The folder may not exist yet."""
    return home() / kind / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]


def cache_lock(folder: Path) -> FileLock:
    """Return the lock that a process holds while it builds or deletes a cached folder."""
    return FileLock(folder.with_suffix(".lock"))


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return the folder, first having `build` fill a temporary one if it does not exist.

    A second process that wants the same folder waits for the first, and never sees it half built.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with cache_lock(folder):
        if not folder.exists():
            with atomic_folder(folder) as temporary:
                build(temporary)
    return folder


def remember(kind: str, inputs: object, value: object) -> None:
    """Cache a value, which must be JSON, under its inputs. This only saves time later, so it may fail in silence."""
    with suppress(OSError, UserError):
        folder, text = cache_folder(kind, inputs), json.dumps(value)
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / _VALUE_FILE, f"{_checksum(folder, text)}\n{text}")


def recall(kind: str, inputs: object) -> Any:
    """Return the value that was remembered for these inputs, as JSON reads it, or None if it is missing or damaged."""
    with suppress(OSError, UserError, ValueError):
        folder = cache_folder(kind, inputs)
        checksum, _, text = (folder / _VALUE_FILE).read_text(encoding="utf-8").partition("\n")
        if checksum == _checksum(folder, text):
            return json.loads(text)
    return None


def _checksum(folder: Path, text: str) -> str:
    return hashlib.sha256(f"{folder.name}{text}".encode()).hexdigest()
