"""Builds the inputs that add data: files, a folder, pasted text, a typed table, or a Hugging Face data set."""

import csv
import hashlib
import io
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.engine.data.formats.opening import KINDS, SUFFIXES
from trickletune.engine.data.hub_data import SUGGESTIONS, list_parts, search_datasets
from trickletune.engine.errors import UserError
from trickletune.engine.files import file_digest
from trickletune.engine.places import added_folder
from trickletune.engine.settings import HUB_ROWS, Source
from trickletune.ui import markup
from trickletune.ui.transfers import discard_uploads

_SUGGESTED = [(f"{item.about} ({item.licence})", item.id) for item in SUGGESTIONS]
_CELL_SEPARATOR = "\t"


@dataclass(frozen=True)
class DataInput:
    """One way to add data. When `trigger` fires, `make` turns the values of `inputs` into sources."""

    trigger: Any
    inputs: list[Any]
    make: Callable[..., list[Source]]
    clears: Any = None
    """The widget to empty afterwards, if any."""


def build_data_inputs() -> list[DataInput]:
    """Create a small tab for each way to add data."""
    with gr.Tabs():
        with gr.Tab("Files"):
            files = gr.File(file_count="multiple", show_label=False, height=130, elem_id="upload")
            gr.HTML(markup.hint(f"{KINDS}."))
        with gr.Tab("Folder"):
            folder = gr.File(file_count="directory", show_label=False, height=130, elem_id="upload-folder")
            gr.HTML(markup.hint("Click, and choose a folder. Every file of a kind that can be read is used."))
        with gr.Tab("Paste"):
            pasted = gr.Textbox(
                "", label="Text to learn", lines=5, max_lines=8, info="Prose, or cells copied from a spreadsheet."
            )
            add_text = gr.Button("Add this text")
        with gr.Tab("Type"):
            table = gr.Dataframe(
                [["", ""] for _ in range(3)],
                headers=["Question", "Answer"],
                datatype="str",
                type="array",
                column_widths=["50%", "50%"],
                interactive=True,
                wrap=True,
                max_height=240,
                elem_id="typed",
            )
            with gr.Row():
                more_rows = gr.Button("More rows")
                add_table = gr.Button("Use this table")
            more_rows.click(lambda rows: [*rows, *[["", ""]] * 3], table, table, show_progress="hidden")
        with gr.Tab("Hugging Face"):
            from_hub = _build_hub_input()
    return [
        DataInput(files.upload, [files], partial(_from_uploads, _file_sources), clears=files),
        DataInput(folder.upload, [folder], partial(_from_uploads, _folder_source), clears=folder),
        DataInput(add_text.click, [pasted], _pasted_source, clears=pasted),
        DataInput(add_table.click, [table], _typed_source),
        from_hub,
    ]


def _path_to_keep(digest: str, name: str) -> Path:
    """Return the path at which to keep added data: in the app's folder, so that it outlives Gradio's own copy."""
    path = added_folder() / digest[:20] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _text_source(name: str, text: str) -> Source:
    """Keep text as a file, and return it as a source."""
    content = text.encode(errors="replace")
    path = _path_to_keep(hashlib.sha256(content).hexdigest(), name)
    path.write_bytes(content)
    return Source(path=str(path))


def _from_uploads(keep: Callable[[list[Path]], list[Source]], paths: list[str] | None) -> list[Source]:
    """Keep uploaded files as sources, and leave no other copy of them."""
    try:
        return keep(list(map(Path, paths or [])))
    finally:
        discard_uploads(paths or [])


def _file_sources(uploads: list[Path]) -> list[Source]:
    """Keep a copy of each uploaded file as a source of its own."""
    return [Source(path=str(shutil.copyfile(path, _path_to_keep(file_digest(path), path.name)))) for path in uploads]


def _folder_source(uploads: list[Path]) -> list[Source]:
    """Keep an uploaded folder's files together as one source.

    A browser sends neither the folder's name nor its subfolders' names, so the source is named after its first file,
    and files of the same name are numbered.
    """
    files = sorted((path.name, file_digest(path), path) for path in uploads if path.suffix.lower() in SUFFIXES)
    if not files:
        raise UserError(f"That folder has no file that can be read. These can: {KINDS}.")
    digest = hashlib.sha256(repr([file[:2] for file in files]).encode()).hexdigest()
    label = files[0][0][:40] + (f" and {len(files) - 1} more" if len(files) > 1 else " alone")
    (folder := _path_to_keep(digest, label)).mkdir(exist_ok=True)
    seen: Counter[str] = Counter()
    for name, _, path in files:
        seen[name.lower()] += 1
        number = seen[name.lower()]
        shutil.copyfile(path, folder / (f"{path.stem} ({number}){path.suffix}" if number > 1 else name))
    for path in uploads:
        (folder / path.name).touch()  # an unsupported file is kept empty, so that the report names it as skipped
    return [Source(path=str(folder))]


def _pasted_source(text: str) -> list[Source]:
    """Keep pasted text as a source. Cells copied from a spreadsheet have tabs between them, and become a table."""
    if not text.strip():
        raise UserError("Nothing was pasted. Put some text in the box first.")
    first = [line for line in text.split("\n", 3)[:3] if line.strip()]
    is_table = len(first) > 1 and all(_CELL_SEPARATOR in line.strip() for line in first[:2])
    number = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:4]
    return [_text_source(f"pasted-{number}.{'tsv' if is_table else 'txt'}", text)]


def _typed_source(rows: list[list[Any]]) -> list[Source]:
    """Keep the typed table as a CSV file."""
    if not any(str(cell or "").strip() for row in rows for cell in row):
        raise UserError("The table is empty. Click a cell, and type a question and its answer.")
    written = io.StringIO()
    csv.writer(written, quoting=csv.QUOTE_ALL).writerows([["Question", "Answer"], *rows])
    return [_text_source("typed.csv", written.getvalue())]


def _build_hub_input() -> DataInput:
    """Create the widgets that search for a Hugging Face data set and choose its config and split."""
    query = gr.Textbox("", label="Search", placeholder="Type a few words and press Enter", max_lines=1, container=False)
    dataset = gr.Dropdown(
        _SUGGESTED,
        value=None,
        label="Data set",
        info="Pick one, or type any id and press Enter.",
        allow_custom_value=True,
        elem_classes="typed-id",
    )
    status = gr.HTML(elem_id="hub-status")
    with gr.Row():
        config = gr.Dropdown([], label="Config", min_width=100, filterable=False, interactive=True)
        split = gr.Dropdown([], label="Split", min_width=80, filterable=False, interactive=True)
        rows = gr.Number(HUB_ROWS, label="Rows", min_width=80)
    add = gr.Button("Add this data set")

    def search(text: str) -> tuple[Any, str]:
        if not text.strip():
            return gr.Dropdown(choices=_SUGGESTED), ""
        try:
            found = search_datasets(text)
        except UserError as error:
            return gr.skip(), markup.failure(error)
        outcome = f"{len(found)} found; they are in the list above." if found else "Nothing found. Try other words."
        return gr.Dropdown(choices=found or _SUGGESTED), markup.hint(outcome)

    def look_up(name: str | None, chosen: str | None = None) -> Iterator[tuple[Any, Any, str]]:
        """Fill the lists of configs and splits. `chosen` is the config, if the user has picked one."""
        none = gr.Dropdown(choices=[], value=None)
        yield gr.skip() if chosen else none, none, markup.hint("Looking it up..." if name else "")
        if not name:
            return
        chosen = chosen or next((item.config for item in SUGGESTIONS if item.id == name), None)
        try:
            configs, splits = list_parts(name.strip(), chosen)
        except UserError as error:
            yield none, none, markup.failure(error)
            return
        yield (
            gr.Dropdown(choices=configs, value=chosen if chosen in configs else configs[0]),
            gr.Dropdown(choices=splits, value="train" if "train" in splits else splits[0]),
            "",
        )

    def make(name: str | None, config_name: str | None, split_name: str | None, max_rows: Any) -> list[Source]:
        if not name:
            raise UserError("No data set is chosen. Pick one from the list first.")
        config_name = config_name or next((item.config for item in SUGGESTIONS if item.id == name), None)
        return [Source(hub=name.strip(), config=config_name, split=split_name, max_rows=max_rows)]

    query.submit(search, query, [dataset, status], show_progress="minimal")
    dataset.change(look_up, dataset, [config, split, status], show_progress="hidden", trigger_mode="always_last")
    config.select(look_up, [dataset, config], [config, split, status], show_progress="hidden")
    return DataInput(add.click, [dataset, config, split, rows], make)
