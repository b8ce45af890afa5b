"""Decides where the app keeps its files: in its own folder, or in one that the user chose on another drive.

The Microsoft Store's Python needs care. Windows redirects what it writes under `%LOCALAPPDATA%` into its own package,
where no other program looks, and which is deleted when that Python is uninstalled. So under it the app's folder is in
the user's profile instead. Every Python also lists the folders that the others have used, so that no run goes missing.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator
from trickletune.engine.app_files import DamagedFile, read_app_file
from trickletune.engine.errors import UserError, explain_os_error, os_reason
from trickletune.engine.files import write_json

PLACES_VERSION = 1
_PLACES_FILE = "places.json"
_BACKUP_FILE = "places.backup.json"
_SUBFOLDER = "Trickletune"
_STORE_PACKAGE = "PythonSoftwareFoundation.Python."


def _require_absolute(folder: Path) -> Path:
    if not folder.is_absolute():
        raise ValueError("it is not a full path")
    return folder


def _as_list(folders: object) -> object:
    """Take one folder that was written without brackets as a list of that folder."""
    return [folders] if isinstance(folders, str) else folders


@dataclass(frozen=True)
class _Places:
    """The content of places.json."""

    folders: Annotated[list[Annotated[Path, AfterValidator(_require_absolute)]], BeforeValidator(_as_list)]
    format_version: Literal[1] = 1


def own_folder() -> Path:
    """Return the app's own folder. It always holds the small things: the chosen folders, locks and measurements."""
    moved = os.environ.get("TRICKLETUNE_HOME")
    if moved:
        return Path(moved).expanduser().resolve()
    return _profile_folder() if _is_store_python() else _standard_folder()


def _is_store_python() -> bool:
    return _STORE_PACKAGE in sys.base_prefix


def _standard_folder() -> Path:
    return platformdirs.user_data_path("trickletune", False)


def _profile_folder() -> Path:
    return Path.home() / "trickletune-files"


def _redirected_folders(version: str = "*") -> list[Path]:
    """Return the app folders that Windows has redirected into the packages of the Store's Pythons."""
    return sorted(_standard_folder().parent.glob(f"Packages/{_STORE_PACKAGE}{version}_*/LocalCache/Local/trickletune"))


def homes() -> list[Path]:
    """Return every folder that has been in use, the present one first. Nothing is moved, so each may hold runs."""
    chosen = _chosen_folders()[0]
    if os.environ.get("TRICKLETUNE_HOME"):
        return list(dict.fromkeys([*chosen, own_folder()]))
    app_folders = [*_redirected_folders(), _standard_folder(), _profile_folder()]
    others = [folder for folder in app_folders if folder != own_folder() and folder.is_dir()]
    chosen_in_others = [folder for other in others for folder in _chosen_in(other)]
    if not chosen and chosen_in_others and chosen_in_others[0] not in app_folders:
        chosen = chosen_in_others[:1]  # a drive that was chosen under another Python stays the present one
    # A Store Python sees its own package's files in the standard folder, and would list them twice.
    aliases = _redirected_folders("{}.{}".format(*sys.version_info)) if _is_store_python() else []
    folders = dict.fromkeys([*chosen, own_folder(), *chosen_in_others, *others])
    return [folder for folder in folders if folder not in aliases]


def missing_homes() -> list[Path]:
    """Return the folders that have been in use and are not there now, as when their drive is unplugged."""
    return [folder for folder in homes() if folder != own_folder() and not folder.is_dir()]


def _chosen_in(app_folder: Path) -> list[Path]:
    """Return the folders that were chosen in another Python's app folder, as far as its record can be read."""
    for name in (_PLACES_FILE, _BACKUP_FILE):
        with suppress(DamagedFile, UserError, OSError):
            if places := read_app_file(app_folder / name, _Places, PLACES_VERSION):
                return places.folders
    return []


def runs_inside_store_python() -> list[Path]:
    """Return the folders of runs that Windows would delete along with the Microsoft Store's Python."""
    return [folder / "runs" for folder in _redirected_folders() if any(folder.glob("runs/*"))]


def damaged_places_warning() -> str | None:
    """Return a sentence for the user if the record of their chosen folders is damaged and has no backup."""
    return _chosen_folders()[1]


def _chosen_folders() -> tuple[list[Path], str | None]:
    """Return the folders in places.json or, if that is damaged, in its backup; and a complaint if neither serves.

    A damaged file is only read past. It stays as it is until the user chooses a folder again.
    """
    try:
        places = _read_places(_PLACES_FILE)
        return (places.folders if places else []), None
    except DamagedFile as damage:
        with suppress(DamagedFile):
            if backup := _read_places(_BACKUP_FILE):
                return backup.folders, None
        path = own_folder() / _PLACES_FILE
        return [], f"{path} is damaged ({damage.problem}), so Trickletune is using its own folder. Nothing was deleted."


def _read_places(name: str) -> _Places | None:
    try:
        return read_app_file(own_folder() / name, _Places, PLACES_VERSION)
    except OSError as error:  # the file may be whole, so no other folder is used in its place
        raise UserError(explain_os_error(error)) from error


def home() -> Path:
    """Return the folder that new runs, models and caches go into."""
    folder = homes()[0]
    if folder != own_folder() and not folder.is_dir():  # writing there would fill the system's drive instead
        raise UserError(
            f"{folder}, where Trickletune keeps its files, is not there. Connect its drive, or choose another "
            "folder on the Hardware tab."
        )
    return folder


def exports_folder(within: Path | None = None) -> Path:
    """Return the folder for exports, in the present home or in the given one."""
    return (within or home()) / "exports"


def added_folder(within: Path | None = None) -> Path:
    """Return the folder for data that is dropped on the page, pasted or typed, in the present home or the given one."""
    return (within or home()) / "added"


def choose_home(text: str) -> Path:
    """Use a subfolder of the given folder from now on or, if the text is empty, the app's own folder again."""
    folder = own_folder()
    if text.strip():
        parent = Path(os.path.expanduser(text.strip()))  # noqa: PTH111 (pathlib raises for an unknown ~user)
        if not parent.is_absolute() or not parent.is_dir():
            raise UserError(f"There is no folder {text.strip()}. Give the full path of a drive, or of a folder on it.")
        folder = parent if parent in homes() or parent.name == _SUBFOLDER else parent / _SUBFOLDER
        try:
            folder.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(f"Trickletune cannot write in {parent} ({os_reason(error)}). Choose another.") from error
    folders = list(map(str, dict.fromkeys([folder, *homes()])))
    own_folder().mkdir(parents=True, exist_ok=True)
    try:
        _read_places(_PLACES_FILE)
    except DamagedFile:  # a person may still be able to read the folders' names in it
        shutil.copy(own_folder() / _PLACES_FILE, own_folder() / f"places.damaged-{time.time_ns()}.json")
    for name in (_PLACES_FILE, _BACKUP_FILE):
        write_json(own_folder() / name, {"format_version": PLACES_VERSION, "folders": folders})
    return folder
