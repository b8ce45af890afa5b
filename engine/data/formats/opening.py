"""Picks the reader for a file, and applies the limits that hold for every format."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from trickletune.engine.data.formats.delimited import read_delimited
from trickletune.engine.data.formats.documents import read_text
from trickletune.engine.data.formats.encodings import WEB_SUFFIXES, open_text
from trickletune.engine.data.formats.json_files import json_splits, read_json
from trickletune.engine.data.formats.opendocument import read_odt
from trickletune.engine.data.formats.parquet import read_arrow, read_parquet
from trickletune.engine.data.formats.pdf import read_pdf
from trickletune.engine.data.formats.records import (
    MAX_FILE_BYTES,
    MAX_ROW_CHARACTERS,
    Record,
    characters_in,
    row_too_long,
    starts_like_json,
)
from trickletune.engine.data.formats.signatures import check_contents
from trickletune.engine.data.formats.web_pages import read_epub, read_web_page
from trickletune.engine.data.formats.word import read_word
from trickletune.engine.data.formats.workbooks import WORKBOOK_SUFFIXES, choose_sheets, read_workbook
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.names import kinds_of_columns
from trickletune.engine.errors import UserError, original_name
from trickletune.engine.settings import Source
from trickletune.engine.units import size_text

Reader = Callable[[Path, Source, Ledger], Iterator[Record]]
"""A function that yields a file's records, and enters in the ledger what it guessed and what it left unused."""

_DOCUMENT_READERS: dict[str, Reader] = {
    **dict.fromkeys((".txt", ".md", ".markdown"), read_text),
    ".docx": read_word,
    ".odt": read_odt,
    ".pdf": read_pdf,
    ".epub": read_epub,
    **dict.fromkeys(WEB_SUFFIXES, read_web_page),
}
_READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys(WORKBOOK_SUFFIXES, read_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    **_DOCUMENT_READERS,
}
_NUMBERED_COLUMN = re.compile(r"column[ _]?\d+", re.IGNORECASE)
SUFFIXES = tuple(_READERS)
DOCUMENT_SUFFIXES = tuple(_DOCUMENT_READERS)
"""The kinds of file that hold prose, and not rows."""
KINDS = "CSV, TSV, Excel, ODS, JSON, JSON Lines, Parquet, Arrow, text, Markdown, Word (.docx), ODT, PDF, EPUB or HTML"


def sheets_to_read(path: Path, source: Source, ledger: Ledger) -> list[str]:
    """Return the sheets of a workbook that are to be read, or the splits of a JSON file. Any other file has none."""
    suffix = path.suffix.lower()
    if suffix not in (*WORKBOOK_SUFFIXES, ".json"):
        return []
    _check_file(path, source)
    return json_splits(path, source) if suffix == ".json" else choose_sheets(path, source, ledger)


def read_records(path: Path, source: Source, ledger: Ledger) -> Iterator[Record]:
    """Yield a file's records. `source.sheet` names the one sheet or split to read, if it has such."""
    _check_file(path, source)
    if source.header is None and any(not _NUMBERED_COLUMN.fullmatch(name) for name in source.columns):
        source = replace(source, header=True)  # only a header can give a column the name that the user chose
    suffix = path.suffix.lower()
    if suffix == ".txt":  # Excel saves tab-separated tables as .txt, and people do the same with JSON Lines
        with open_text(path, source.encoding, Ledger()) as file:
            first = file.readline(4096)
        suffix = ".tsv" if kinds_of_columns(first.split("\t")) > 1 else ".json" if starts_like_json(first) else suffix
    for record in _READERS[suffix](path, source, ledger):
        if characters_in(record.fields) > MAX_ROW_CHARACTERS:
            raise row_too_long(path, record.number)
        yield record


def _check_file(path: Path, source: Source) -> None:
    """Refuse a file that is missing, empty, too large, mislabelled or of no readable kind."""
    if not path.is_file():
        if name := original_name(path):  # the app chose that path, so it would tell the user nothing
            raise UserError(f"{name} has been deleted, or its drive is not connected. Remove it and add it again.")
        raise UserError(f"There is no file at {path}. Check the path, or add the file again.")
    size = path.stat().st_size
    if not size:
        raise UserError(f"{source.hub or path.name} is empty. Choose a file with examples in it.")
    if size > MAX_FILE_BYTES:
        raise UserError(f"{path.name} is {size_text(size)}, past the limit of {size_text(MAX_FILE_BYTES)}. Split it.")
    check_contents(path)
    if path.suffix.lower() not in _READERS:
        raise UserError(f"{path.name} is not a kind of file that can be read. Save it as {KINDS}.")
