"""Reads CSV and TSV, with any common separator. Cells are never converted, so `007` and `NA` stay text."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import TextIO

from trickletune.engine.data.formats.encodings import open_text
from trickletune.engine.data.formats.records import MAX_ROW_CHARACTERS, Record, row_too_long, starts_like_json
from trickletune.engine.data.formats.tables import Cells, table_records
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.names import KNOWN_NAMES, kinds_of_columns, normalised_name
from trickletune.engine.errors import UserError
from trickletune.engine.settings import Source

_SEPARATORS = "\t;,|"
_MAX_LINES_SKIPPED = 50
_NO_SEPARATOR = "\x1f"
_SAMPLE_CHARACTERS = 16 * 1024
_MAX_HEADER_LINE = 20
_FENCE = "```"
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))


def read_delimited(path: Path, source: Source, ledger: Ledger) -> Iterator[Record]:
    """Yield the records of a table, whose separator is declared in Excel's `sep=` line or else guessed."""
    with open_text(path, source.encoding, ledger) as file:
        start = file.tell()
        head = file.read(256 * 1024)
        if starts_like_json(head):
            raise UserError(f"{path.name} holds JSON, not a table. Rename it to end in .json.")
        file.seek(start)
        if declared := re.match(r'"?sep=(.)"?\1*\n', head, re.IGNORECASE):  # Excel's own hint
            file.readline()
        separator = declared[1] if declared else _separator(head)
        ledger.separator = "" if separator == _NO_SEPARATOR else separator
        # Where every separator is followed by a space, the space belongs to the layout and not to the cell.
        first = next((line for line in head.split("\n")[1 if declared else 0 :] if separator in line), "")
        padded = first.count(separator) == first.count(f"{separator} ") > 0
        rows = _rows(file, path, separator, padded, ledger)
        if head.lstrip().startswith(_FENCE):  # pasted from a chat; in one column, the closing fence would be a cell
            rows = (row for row in rows if row.filled != [_FENCE])
        yield from table_records(rows, source.header, ledger)


def _separator(head: str) -> str:
    """Return the separator that a header of known column names shows, or else the one that CleverCSV detects.

    CleverCSV goes by how evenly the rows split, so it cannot tell one column of sentences from a table with commas.
    For a single column, the result is a character that text does not hold.
    """
    from clevercsv import Detector

    head = _SPECIAL_TOKEN.sub("", head)  # whose bars are as regular as any separator
    lines = head.split("\n", 200)[:200]
    for mark in _SEPARATORS:
        names = [name.strip('"') for name in lines[0].split(mark)]
        if names[1:] and kinds_of_columns(names) and all(name.isidentifier() or not name for name in names):
            return mark
    for line in lines[:_MAX_HEADER_LINE]:
        kinds = {mark: kinds_of_columns(name.strip('" ') for name in line.split(mark)) for mark in _SEPARATORS}
        if max(kinds.values()) > 1:
            return max(kinds, key=kinds.__getitem__)
    sample = head[: head.find("\n", _SAMPLE_CHARACTERS) + 1 or None]
    sample = sample.replace("\0", "")  # which CleverCSV refuses
    dialect = Detector().detect(sample, delimiters=_candidates(lines), method="consistency")
    if not dialect or not dialect.delimiter or _heads_one_column(lines, dialect.delimiter):
        return _NO_SEPARATOR
    return dialect.delimiter


def _candidates(lines: list[str]) -> list[str]:
    """Return the marks for CleverCSV to choose from. It would take the commas in sentences for separators.

    Punctuation has a space after it, so if most lines have some marks with no space after them, only those are offered.
    """
    filled = [line.replace(", ", "").replace("; ", "") for line in lines if line.strip()]
    tight = [mark for mark in _SEPARATORS if sum(mark in line for line in filled) > len(filled) / 2]
    return tight or list(_SEPARATORS)


def _heads_one_column(lines: list[str], separator: str) -> bool:
    """Return whether the first line names a single column, and is not the title of a table.

    It does if it is a known name, or a lone word on top of lines that only sometimes hold the separator.
    """
    first, *others = lines
    if separator in first:
        return False
    ragged = bool(others and others[0].strip()) and any(line.strip() and separator not in line for line in others[:-1])
    return normalised_name(first[:60]) in KNOWN_NAMES or (first.isidentifier() and ragged)


def _rows(file: TextIO, path: Path, separator: str, padded: bool, ledger: Ledger) -> Iterator[Cells]:
    """Yield each row's cells, and recover from stray quotation marks without losing the rows after them.

    The csv module runs in strict mode, because otherwise one stray quotation mark silently swallows later rows. The
    lines of the current row are remembered, so that those after a bad one can be read again.
    """
    row_lines: list[str] = []
    to_reread: deque[str] = deque()
    number = length = 0
    has_warned = False

    def lines() -> Iterator[str]:
        nonlocal length
        while line := to_reread.popleft() if to_reread else file.readline(MAX_ROW_CHARACTERS + 1):
            row_lines.append(line)
            length += len(line)
            if length > MAX_ROW_CHARACTERS:
                raise row_too_long(path, number)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=padded, strict=True)
    for number in count(1):
        row_lines.clear()
        length = 0
        try:
            cells = next(reader)
            # Valid as a cell of several lines, but just as likely whole rows between two stray quotes.
            if (
                len(row_lines) > 2
                and separator == "\t"
                and all(separator in line for line in row_lines)
                and not has_warned
            ):
                has_warned = True
                ledger.note(
                    f"Row {number} spans {len(row_lines)} lines. If they are separate rows, remove its stray quotes."
                )
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error):
                raise UserError(
                    f"In {path.name}, a quotation mark in row {number:,} is never closed. The file may be cut short. "
                    "Mend that row, or save the file again."
                ) from None
            if len(row_lines) > 1 and separator != "\t":  # several lines with bare quotes: where they end is a guess
                rest = islice(lines(), _MAX_LINES_SKIPPED)
                while "".join(row_lines).count('"') % 2 and next(rest, None):
                    pass
                yield Cells(number, [], f"its quotation marks do not pair up, over {len(row_lines)} lines of the file")
                continue
            # Text that merely starts with a quotation mark. Take the line as typed, and read on from the next.
            to_reread.extendleft(reversed(row_lines[1:]))
            cells = [_unquoted(cell) for cell in row_lines[0].rstrip("\n").split(separator)]
        yield Cells(number, cells)


def _unquoted(cell: str) -> str:
    """Remove the quotation marks from a cell that is properly quoted, and leave any other as it is."""
    whole = re.fullmatch(r'"((?:[^"]|"")*+)" *', cell)
    return whole[1].replace('""', '"') if whole else cell
