"""Checks that PyTorch will fit in a folder before it is downloaded: the length of the path, and the free disk.

The set-up script imports this, so it uses only the standard library.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path, PurePath

from trickletune.engine.errors import UserError
from trickletune.engine.paths import LONGEST_WINDOWS_PATH, path_length, paths_are_limited
from trickletune.engine.units import size_text

DEEPEST_INSTALLED_PATH = 174
"""The most characters that a pinned package needs below `site-packages`.

That is for a folder of licences in torch's metadata, whose name a CUDA build lengthens by `+cu130`. Windows wants
12 characters to spare in a folder's path, and they are included.
"""
LONGEST_ENVIRONMENT_PATH = LONGEST_WINDOWS_PATH - len("\\Lib\\site-packages\\") - DEEPEST_INSTALLED_PATH


def require_short_path(folder: PurePath, longest: int, remedy: str) -> None:
    """Refuse a folder whose path is too long for the files that go inside it."""
    length = path_length(folder)
    if length > longest and paths_are_limited():
        raise UserError(
            f"The path of {folder} has {length} characters. Windows limits the length of a path, and the files "
            f"inside leave room for only {longest}. {remedy}"
        )


def disk_shortage(needs: Iterable[tuple[Path, float]]) -> str | None:
    """Return a sentence about a drive that lacks room, if any. Each need is a folder and the bytes that it will take.

    Folders on one drive add up. They do not have to exist yet.
    """
    drives: dict[int, tuple[Path, float]] = {}
    for folder, size in needs:
        existing = next((each for each in (folder, *folder.parents) if each.exists()), folder)
        drive = existing.stat().st_dev
        first_folder, total = drives.get(drive, (existing, 0.0))
        drives[drive] = first_folder, total + size
    for folder, total in drives.values():
        free = shutil.disk_usage(folder).free
        if free < total:
            return (
                f"Installing needs about {size_text(total)} on the drive that holds {folder}, and only "
                f"{size_text(free)} is free. Free another {size_text(total - free)} there, and try again."
            )
    return None
