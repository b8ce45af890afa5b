"""Handles what differs between systems in a path: its spelling, and how long it may be.

The set-up script imports this, so it uses only the standard library.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from trickletune.engine.errors import UserError

LONGEST_WINDOWS_PATH = 259
_LONGEST_EXTENDED_WINDOWS_PATH = 32_000


def stored_path(text: str) -> PurePath:
    """Parse a path as the system that wrote it would. A run that began on Windows may go on under Linux, or back.

    To either system, the other's full path looks like a relative one, and so like a model's id on the Hub.
    """
    spellings = (Path(text), PureWindowsPath(text), PurePosixPath(text))
    return next((path for path in spellings if path.is_absolute()), spellings[0])


def paths_are_limited() -> bool:
    """Return whether this is Windows without its LongPathsEnabled setting, which is off unless someone turned it on."""
    if sys.platform == "win32":
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0] != 1)
    return sys.platform == "win32"


def longest_path() -> int:
    """Return the most characters that a path may have here."""
    if sys.platform == "win32":
        return LONGEST_WINDOWS_PATH if paths_are_limited() else _LONGEST_EXTENDED_WINDOWS_PATH
    return os.pathconf("/", "PC_PATH_MAX") - 1  # without the null at its end


def path_length(path: PurePath) -> int:
    """Count a path's characters as Windows does, for which an emoji is two."""
    return len(str(path).encode("utf-16-le", "surrogatepass")) // 2


def room_below(folder: Path) -> int:
    """Return how many more characters a path that begins with this folder may have."""
    return longest_path() - path_length(folder.absolute())


def require_room_below(folder: Path, characters: int, remedy: str) -> None:
    """Refuse a folder in which a path of so many more characters would be too long.

    Windows would report that as a file that is not found, perhaps only after hours of work.
    """
    if (excess := characters - room_below(folder)) > 0:
        raise UserError(
            f"The path {folder} is too long, by {excess}: this system allows {longest_path()} characters, and that "
            f"must include the files inside it. {remedy}"
        )
