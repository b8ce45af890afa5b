"""Builds the inputs that add data: files, a folder, pasted text, a typed table, or a Hugging Face data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.assets import ASSETS
from trickletune.engine.data.archives import READABLE_SUFFIXES
from trickletune.engine.data.formats.opening import KINDS
from trickletune.engine.projects.pack_format import portable_name
from trickletune.engine.settings import Source
from trickletune.ui import markup
from trickletune.ui.data.editing import EditState, SourceList
from trickletune.ui.data.edits import Edited
from trickletune.ui.data.hub_input import HubInput
from trickletune.ui.data.keeping import holds_pasted, keep_files, keep_folder, keep_pasted
from trickletune.ui.data.replacing import added, identity
from trickletune.ui.data.typed import TypedTable
from trickletune.ui.transfers import discard_uploads, uploaded_file
from trickletune.ui.visit import Visit

_FILES_HELP = (
    f"{KINDS}. Also a chat exported from WhatsApp, Telegram, Discord, ChatGPT, Claude or SillyTavern. "
    "Any of them may be in a .zip or a .gz."
)
_FOLDER_HELP = (
    "Its subfolders are read too, and so are chat exports and .zip or .gz files in it. "
    "What is in a test or validation subfolder is only tested on."
)
_FOLDER_PICKER = (
    '<button type="button" class="folder-zone">Drop a folder here, or click to choose one</button>'
    '<input type="file" webkitdirectory hidden><p class="hint" role="status"></p>'
)


class DataInputs:
    """A small tab for each way to add data."""

    def __init__(self, sources: SourceList) -> None:
        self._sources = sources
        with gr.Tabs():
            with gr.Tab("Files"):
                self._files = gr.File(file_count="multiple", show_label=False, height=130, elem_id="upload")
                gr.HTML(markup.hint(_FILES_HELP))
            with gr.Tab("Folder"):
                script = (ASSETS / "folder_picker.js").read_text(encoding="utf-8")
                self._folder = gr.HTML(
                    list(READABLE_SUFFIXES), html_template=_FOLDER_PICKER, js_on_load=script, elem_id="upload-folder"
                )
                gr.HTML(markup.hint(_FOLDER_HELP))
            with gr.Tab("Paste"):
                self._pasted = gr.Textbox(
                    "", label="Text to learn", lines=5, max_lines=8, info="Prose, or cells copied from a spreadsheet."
                )
                self._add_text = gr.Button("Add this text")
            with gr.Tab("Type"):
                self.typed = TypedTable(sources)
            with gr.Tab("Hugging Face"):
                self._hub = HubInput(sources)

    def connect(self) -> None:
        edit_on = self._sources.edit_on
        dropped = edit_on(self._files.upload, with_files, [self._files])
        dropped.then(lambda: None, outputs=self._files, show_progress="hidden")
        pasted = edit_on(self._add_text.click, with_pasted_text, [self._pasted], trigger_mode="once")
        pasted.then(emptied_if_added, [*self._sources.inputs, self._pasted], self._pasted, show_progress="hidden")
        edit_on(self._folder.upload, with_folder, sent=["name", "files"])
        self.typed.connect()
        self._hub.connect()


def with_files(sources: list[Source], index: int, uploads: list[str] | None) -> Edited:
    """Add each uploaded file as a source, and leave no other copy of it."""
    try:
        return added(sources, index, keep_files(map(Path, uploads or [])))
    finally:
        discard_uploads(uploads or [])


def with_folder(sources: list[Source], index: int, name: str, files: Sequence[tuple[str, str | None]]) -> Edited:
    """Add an uploaded folder as one source. Each file is its path inside the folder, and its upload if it has one."""
    uploads = [(path, uploaded_file(upload) if upload else None) for path, upload in files]
    try:
        folder = keep_folder(name, uploads, sources)
    finally:
        discard_uploads(str(upload) for _, upload in uploads if upload)
    edited = added(sources, index, [folder])
    if folder.name == portable_name(name) or identity(folder) in map(identity, sources):
        return edited
    remark = (
        f"Other data is already called {name}, so this folder is {folder.name}. If it is a newer version, remove that."
    )
    return replace(edited, remark=remark)


def with_pasted_text(sources: list[Source], index: int, text: str) -> Edited:
    return added(sources, index, [keep_pasted(text)])


def emptied_if_added(state: EditState, visit: Visit, held: str, revision: int, text: str) -> Any:
    """Empty the box for pasting, unless adding its text has failed or the user has typed on since."""
    return "" if holds_pasted(state.newest(visit, held, revision), text) else gr.skip()
