"""Writes a table again with new last columns, as CSV, TSV, XLSX or JSON Lines. No cell ever becomes a formula."""

import csv
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trickletune.engine.data.formats.packages import as_transitional
from trickletune.engine.data.formats.records import Record, reading_as
from trickletune.engine.errors import UserError
from trickletune.engine.files import rename, sync
from trickletune.engine.inference.applying.table import Table

Added = dict[str, str | float | None]
"""A row's new cells, by their columns' names."""
_Rows = Iterable[tuple[Record, Added]]

_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@]")
_PLAIN_NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d(e[+-]?\d+)?\s*%?", re.IGNORECASE)
_LONGEST_EXCEL_CELL = 32_767
_EXACT_IN_EXCEL = 10**15  # it rounds a longer number, such as an id


def require_writable(out: Path) -> None:
    """Refuse an output that cannot be written, before any row is answered."""
    if out.suffix.lower() not in _WRITERS:
        raise UserError(f"{out.name} is not a kind of file that can be written. End its name in {', '.join(_WRITERS)}.")
    if out.exists():
        raise UserError(f"{out} already exists, and nothing is ever overwritten. Choose a new name.")
    if not out.parent.is_dir():
        raise UserError(f"There is no folder {out.parent}. Make it, or choose another place.")


def suffix_for(data: Path) -> str:
    """Return the kind of output that is most like the input."""
    suffix = data.suffix.lower()
    alike = {".xls": ".xlsx", ".xlsm": ".xlsx", ".ods": ".xlsx"}
    return suffix if suffix in _WRITERS else alike.get(suffix, ".jsonl")


def write_table(table: Table, added: list[Added], out: Path) -> list[str]:
    """Write the table with each row's new cells, whole or not at all, and return notes on what had to be changed."""
    temporary = out.with_name(f".{uuid.uuid4().hex[:8]}{out.suffix}")
    try:
        notes = _WRITERS[out.suffix.lower()](table, list(added[0]), zip(table.records(), added, strict=True), temporary)
        sync(temporary)
        require_writable(out)
        rename(temporary, out)
    finally:
        temporary.unlink(missing_ok=True)
    return notes


def _write_json_lines(table: Table, names: list[str], rows: _Rows, path: Path) -> list[str]:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(json.dumps(row.fields | new, ensure_ascii=False, default=str) + "\n" for row, new in rows)
    return _losses(table)


def _write_delimited(table: Table, names: list[str], rows: _Rows, path: Path) -> list[str]:
    """Write with the input's own separator, and with the byte order mark that Excel needs for anything beyond ASCII."""
    own = table.ledger.separator if table.path.suffix.lower() == ".csv" else ""
    separator = "\t" if path.suffix.lower() == ".tsv" else own or ","
    lines = [list(map(_as_text, cells)) for cells in _grid(table, names, rows)]
    guarded = 0
    is_ascii = all(cell.isascii() for cells in lines for cell in cells)
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for cells in lines:
            safe = [f"'{cell}" if _could_be_a_formula(cell) else cell for cell in cells]
            guarded += sum(map(str.__ne__, cells, safe))
            writer.writerow(safe)
    note = f"Cells that got an apostrophe in front, so that a spreadsheet does not run them as formulas: {guarded:,}."
    return _losses(table) + [f"{note} XLSX and JSON Lines need none."] * bool(guarded)


def _write_workbook(table: Table, names: list[str], rows: _Rows, path: Path) -> list[str]:
    """Add the columns to a copy of the input's own workbook, which keeps its types and looks, or else make one."""
    import openpyxl

    numbered: Iterable[tuple[int, list[Any]]]
    if book := _copy_of_workbook(table):
        sheet, new_rows = book[table.sheet], {row.number: list(new.values()) for row, new in rows}
        filled = [cell for row in sheet.iter_rows() for cell in row if cell.value is not None]
        first_column = max([cell.column for cell in filled] + [each.max_col for each in sheet.merged_cells.ranges]) + 1
        header_row = max((cell.row for cell in filled if cell.row < min(new_rows)), default=None)
        numbered = (new_rows | ({header_row: list(names)} if header_row else {})).items()
        notes = ["In the copy, formulas have become their values, and any charts and pictures are gone."]
    else:
        book, notes = openpyxl.Workbook(), _losses(table)
        sheet, first_column, numbered = book.active, 1, enumerate(_grid(table, names, rows), 1)
    cut = 0
    for number, values in numbered:
        for column, value in enumerate(values, first_column):
            cut += _set_cell(sheet.cell(number, column), value)
    book.save(path)
    return notes + [f"Cells that were cut at Excel's limit of {_LONGEST_EXCEL_CELL:,} characters: {cut:,}."] * bool(cut)


def _copy_of_workbook(table: Table) -> Any:
    """Return the input as openpyxl's workbook, or None if it is none, or has styles that openpyxl refuses."""
    import openpyxl

    if table.path.suffix.lower() in (".xlsx", ".xlsm") and table.sheet:
        with suppress(UserError), reading_as(table.path, "a workbook"):
            return openpyxl.load_workbook(as_transitional(table.path), data_only=True, keep_links=False)
    return None


def _losses(table: Table) -> list[str]:
    """Name what a file that is made anew from the table's rows does not have."""
    notes = [f"Not copied: {unused}." for unused in table.ledger.unused.values()]
    shown = f"Only the sheet {table.sheet!r} is copied, with each cell as the text that it shows."
    return [shown, *notes] if table.sheet else notes


def _set_cell(cell: Any, value: Any) -> bool:
    """Store a number as a number and all else as text. Return whether it was too long."""
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_IN_EXCEL):
        cell.value = value
        return False
    text = ILLEGAL_CHARACTERS_RE.sub("\ufffd", _as_text(value)).encode(errors="backslashreplace").decode()
    cell.value = text
    cell.data_type, cell.quotePrefix = "s", _could_be_a_formula(text)  # openpyxl takes a leading = for a formula
    return len(text) > _LONGEST_EXCEL_CELL


def _grid(table: Table, names: list[str], rows: _Rows) -> Iterator[list[Any]]:
    yield [*(table.ledger.titles.get(name, name) for name in table.columns), *names]
    for row, new in rows:
        yield [*map(row.fields.get, table.columns), *new.values()]


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _could_be_a_formula(text: str) -> bool:
    return bool(_STARTS_A_FORMULA.match(text)) and not _PLAIN_NUMBER.fullmatch(text)


_WRITERS: dict[str, Callable[[Table, list[str], _Rows, Path], list[str]]] = {
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".xlsx": _write_workbook,
    ".jsonl": _write_json_lines,
}
