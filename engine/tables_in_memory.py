"""Writes a data set, a DataFrame or a list of rows to a file, so that it is read as any other data is.

A run's settings must still name its data after the Python program has ended. The file is named by its content, so
running a notebook's cell again adds no second copy.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trickletune.engine.errors import UserError
from trickletune.engine.files import atomic_folder, file_digest
from trickletune.engine.places import added_folder

_FILE_NAME = re.compile(r"[^\n]*\.(csv|tsv|jsonl?|xlsx?|parquet|txt|md|docx|pdf|zip|gz)", re.IGNORECASE)


def is_table(value: object) -> bool:
    """Return whether a value holds rows itself, and is not the name of a file. No library is imported to tell."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return isinstance(value, list | tuple) or bool(libraries & {"datasets", "pandas", "polars"})


def stored_table(table: Any) -> str:
    """Write the rows into the app's folder of added data, and return the file's path."""
    added_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", ".", added_folder()) as scratch:
        file = _write(table, Path(scratch))
        entry = added_folder() / file_digest(file)[:20]
        if not (entry / file.name).is_file():
            with atomic_folder(entry) as temporary:
                shutil.move(file, temporary / file.name)
    return str(entry / file.name)


def _write(table: Any, folder: Path) -> Path:
    kind = type(table).__name__
    if isinstance(table, Mapping):
        raise UserError(f"The data is a {kind} of {', '.join(table)}. Give one of those, as in data['train'].")
    if isinstance(table, list | tuple):
        if table and all(map(_is_a_file_name, table)):
            raise UserError(
                "The data looks like a list of file names. Give several files as sources=[{'path': ...}, ...], or "
                "texts as [{'text': ...}, ...]."
            )
        lines = (json.dumps(_as_row(row), default=_as_json) + "\n" for row in table)
        with (folder / "rows.jsonl").open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(lines)
        return folder / "rows.jsonl"
    if hasattr(table, "features") and hasattr(table, "__len__"):  # Parquet keeps the names of a ClassLabel's classes
        table.with_format(None).to_parquet(folder / "dataset.parquet")
        return folder / "dataset.parquet"
    if hasattr(table, "to_dicts"):
        return _write(table.to_dicts(), folder)
    if hasattr(table, "columns") and hasattr(table, "notna"):  # its columns may mix types, which Parquet refuses
        cells = table.convert_dtypes().astype(object)
        return _write(cells.where(cells.notna(), None).rename(columns=str).to_dict("records"), folder)
    raise UserError(f"The data is a {kind}, which has no end or no columns. Give a list of its rows instead.")


def _is_a_file_name(row: object) -> bool:
    """Return whether a row names a file: one that is there, or one of the commonest kinds."""
    is_named = isinstance(row, str) and (_FILE_NAME.fullmatch(row) or os.path.isfile(row))  # noqa: PTH113 (any text)
    return isinstance(row, os.PathLike) or bool(is_named)


def _as_row(row: Any) -> Any:
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list | tuple) and all(isinstance(turn, Mapping) for turn in row):
        return {"messages": row}
    if not isinstance(row, Mapping):
        raise UserError(
            f"A row of the data is {row!r:.60}. Give dictionaries, such as {{'prompt': ..., 'completion': ...}}."
        )
    return {str(name): value for name, value in row.items()}


def _as_json(value: Any) -> Any:
    """Convert numpy's arrays and numbers. Anything else, such as a date, becomes text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
