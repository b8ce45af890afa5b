"""Writes a shortcut with our icon: a `.lnk` on Windows, an `.app` on macOS and a `.desktop` file on Linux.

Each opens the start script in a terminal window, where a later set-up can show its progress or a failure its cause.
"""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import windows_shell

_DESCRIPTION = "Fine-tune a language model on this computer"
_ICONS = Path("scripts", "installing")  # assets/icon.png in the formats of Windows and macOS


def has_desktop() -> bool:
    if sys.platform == "linux":
        return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    return "SSH_CONNECTION" not in os.environ


def xdg_data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")


def usual_places() -> list[Path]:
    """Return where the shortcut goes. On Linux that includes the applications menu, since GNOME shows no desktop."""
    if sys.platform == "win32":
        return [windows_shell.desktop_folder() / "Trickletune.lnk"]
    if sys.platform == "darwin":
        return [Path.home() / "Desktop" / "Trickletune.app"]
    desktop, menu = _linux_desktop(), xdg_data_folder() / "applications"
    has_folder = desktop.is_dir() and desktop != Path.home()
    return [folder / "trickletune.desktop" for folder in ([desktop, menu] if has_folder else [menu])]


def _linux_desktop() -> Path:
    """Return the desktop's folder, whose name depends on the user's language."""
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(["xdg-user-dir", "DESKTOP"], capture_output=True, check=True, timeout=10).stdout
        return Path(os.fsdecode(answer).removesuffix("\n"))
    return Path.home() / "Desktop"


def write(shortcut: Path, checkout: Path) -> None:
    """Write or rewrite a shortcut to a checkout, of the kind that its suffix names."""
    if shortcut.suffix == ".lnk":
        windows_shell.write_link(shortcut, checkout / "start.bat", checkout / _ICONS / "icon.ico", _DESCRIPTION)
    elif shortcut.suffix == ".app":
        _write_app_bundle(shortcut, checkout)
    elif shortcut.suffix == ".desktop":
        _write_desktop_entry(shortcut, checkout)


def _write_app_bundle(bundle: Path, checkout: Path) -> None:
    contents = bundle / "Contents"
    for folder in ("MacOS", "Resources"):
        (contents / folder).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(checkout / _ICONS / "icon.icns", contents / "Resources" / "icon.icns")
    program = contents / "MacOS" / "Trickletune"
    script = f"#!/bin/sh\nexec open -a Terminal {shlex.quote(str(checkout / 'start.command'))}\n"
    program.write_bytes(os.fsencode(script))
    program.chmod(0o755)
    properties = {
        "CFBundleName": "Trickletune",
        "CFBundleIdentifier": "local.trickletune.shortcut",
        "CFBundlePackageType": "APPL",
        "CFBundleExecutable": program.name,
        "CFBundleIconFile": "icon.icns",
        "LSArchitecturePriority": ["arm64"],  # a script has no architecture, and macOS would ask for Rosetta
    }
    (contents / "Info.plist").write_bytes(plistlib.dumps(properties))


def _write_desktop_entry(file: Path, checkout: Path) -> None:
    """Write a file of the Desktop Entry Specification, in which an argument of `Exec` is escaped twice."""
    argument = re.sub(r'["`$\\]', r"\\\g<0>", str(checkout / "start.sh")).replace("%", "%%")
    fields = {
        "Type": "Application",
        "Name": "Trickletune",
        "Comment": _DESCRIPTION,
        "Exec": f'/bin/sh "{argument}"',
        "Icon": str(checkout / "assets" / "icon.png"),
        "Terminal": "true",
        "Categories": "Science;",
    }
    escapes = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
    lines = ["[Desktop Entry]", *(f"{key}={value.translate(escapes)}" for key, value in fields.items()), ""]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes("\n".join(lines).encode())
    file.chmod(0o755)
    with suppress(OSError, subprocess.SubprocessError):  # Ubuntu's desktop opens only a file that has this mark
        subprocess.run(["gio", "set", file, "metadata::trusted", "true"], capture_output=True, check=False, timeout=10)
