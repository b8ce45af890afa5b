"""Removes the shared environments that no copy of Trickletune needs any more, since each takes gigabytes.

Beside each environment lies a list of the checkouts that have used it, which is rewritten at every start. Only a folder
that has such a list is ever removed. It holds nothing of the user's, and starting an old copy would make it again.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from .console import say
from .environment import Environment, is_running, shared_environment_name

_IDLE_LIMIT_S = 30 * 24 * 3600  # most people never delete the old version's folder after an update


def note_use(environment: Environment) -> None:
    """Record that this checkout has used its environment today."""
    record = environment.folder.with_suffix(".copies")
    checkouts = dict.fromkeys([*_checkouts(record), environment.checkout])
    with suppress(OSError):  # a full disk must not stop the app, where the user can free some of it
        record.write_text("".join(f"{checkout}\n" for checkout in checkouts), encoding="utf-8", errors="replace")


def remove_unused(environment: Environment) -> None:
    """Remove each other environment that is not running, and whose copies are gone, updated or long unused."""
    for record in environment.setup_folder.glob("env-*.copies"):
        folder = record.with_suffix("")
        if folder == environment.folder or _is_wanted(record) or is_running(folder):
            continue
        say("Removing the libraries of a version of Trickletune that is no longer used.")
        with suppress(OSError):  # the record stays, so the next start tries again
            if folder.exists():
                (folder / "pyvenv.cfg").unlink(missing_ok=True)  # first, so that a half-removed one is never ready
                shutil.rmtree(folder)
            record.unlink()


def _is_wanted(record: Path) -> bool:
    if time.time() - record.stat().st_mtime > _IDLE_LIMIT_S:
        return False
    for checkout in _checkouts(record):
        with suppress(OSError, UnicodeError):
            if shared_environment_name(checkout) == record.stem:
                return True
    return False


def _checkouts(record: Path) -> list[Path]:
    return list(map(Path, record.read_text("utf-8", errors="replace").splitlines())) if record.exists() else []
