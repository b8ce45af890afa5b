"""Keeps the files that pass between the browser and the app in the user's own storage, and only for as long as needed.

Left to itself, Gradio puts them in the system's temporary folder, where others can read them and nothing removes them.
"""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.paths import room_below
from trickletune.engine.places import home, homes, own_folder
from trickletune.engine.projects.project import Project

_FOLDER_NAME = "in-transit"
_VARIABLE = "GRADIO_TEMP_DIR"
_ROOM_FOR_AN_UPLOAD = 66 + 120  # Gradio adds a folder that is named by a SHA-256, and then the file's own name
START_DOWNLOAD_JS = """(address) => {
  if (address) Object.assign(document.createElement("a"), { href: address, download: "" }).click();
}"""


def open_transfers() -> None:
    """Make an empty folder that only this user can open, and have Gradio use it. Call this before building the page."""
    close_transfers()  # an app whose terminal was closed had no time to
    try:
        folder = home() / _FOLDER_NAME
    except UserError:  # its drive is gone, which the page will explain
        folder = own_folder() / _FOLDER_NAME
    if room_below(folder) < _ROOM_FOR_AN_UPLOAD:  # a deep folder on Windows
        folder = max(folder, own_folder() / _FOLDER_NAME, key=room_below)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ[_VARIABLE] = str(folder)


def close_transfers() -> None:
    for folder in homes():
        shutil.rmtree(folder / _FOLDER_NAME, ignore_errors=True)


def transfer_folder() -> Path:
    """Return the folder from which Gradio will serve a file to the browser."""
    return Path(os.environ[_VARIABLE])


def uploaded_file(path: str) -> Path:
    """Return the upload at a path that the page has sent back. Any other file on this computer is refused."""
    upload = Path(path).resolve()
    if not upload.is_relative_to(transfer_folder().resolve()) or not upload.is_file():
        raise UserError("A file did not arrive, so nothing was added. Add it again.")
    return upload


def discard_uploads(paths: Iterable[str]) -> None:
    """Delete Gradio's copies of dropped files, once they have been kept or refused."""
    for path in map(Path, paths):
        if _FOLDER_NAME in path.parts:
            path.unlink(missing_ok=True)


def new_zip_path(name: str, project: Project) -> Path:
    """Return where to write a zip for the browser, having deleted that project's earlier one.

    Another project's stays, since another page may be writing or fetching it.
    """
    zips = transfer_folder() / "zips" / project.id
    shutil.rmtree(zips, ignore_errors=True)
    (folder := zips / uuid.uuid4().hex[:16]).mkdir(parents=True)
    return folder / f"{name}.zip"


class OnDemandDownload:
    """A button whose file is made when it is clicked. Gradio's own download button needs its file beforehand."""

    def __init__(self, label: str, **options: Any) -> None:
        self.button = gr.Button(label, visible=False, **options)
        self.address = gr.Textbox(visible=False)
        """The handler's output: `address_of` the file, or nothing if none was made."""

    @staticmethod
    def address_of(path: Path) -> str:
        """Return the file's address relative to the page, since a notebook's proxy may add a path in front."""
        return f"./gradio_api/file={quote(path.as_posix())}"

    def connect(self, handler: Any, status: gr.HTML, inputs: Any = None) -> None:
        """Call `handler` at a click. It yields pairs of a status and an address, and the last address is downloaded."""
        made = self.button.click(
            handler, inputs, [status, self.address], show_progress="hidden", concurrency_limit=None
        )
        made.then(None, self.address, js=START_DOWNLOAD_JS)
