"""Shows a folder in the system's file manager."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from trickletune.ui import markup

_LAUNCH_S = 2


def open_folder(path: Path) -> str:
    """Show a folder in the file manager, and return HTML that says where it is.

    The path must come from the server's own state. Only a folder is opened, since opening a file could run it.
    """
    folder = path.absolute()
    if not folder.is_dir():
        return markup.verdict("bad", "That folder is no longer there. It was moved or deleted, or its drive is gone.")
    with suppress(OSError):
        if _launch(folder):
            return markup.hint(f"Opened {folder}. Its window may be behind this one.")
    return markup.verdict(
        "info", "No file manager could be opened where Trickletune runs. The folder is:", [str(folder)]
    )


def _launch(folder: Path) -> bool:
    """Ask the desktop to open a folder, and return whether it did."""
    if sys.platform == "win32":
        os.startfile(folder, "explore")
        return True
    if sys.platform != "darwin" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return False
    command, silent = ["open" if sys.platform == "darwin" else "xdg-open", str(folder)], subprocess.DEVNULL
    # In a session of its own, the window outlives a Ctrl-C in the app's terminal.
    opener = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent, start_new_session=True)
    try:
        return opener.wait(_LAUNCH_S) == 0
    except subprocess.TimeoutExpired:  # on some desktops, xdg-open lasts as long as the window
        return True
