"""Turns rows of cells into records, and finds the header, even under a title, if there is one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from trickletune.engine.data.formats.records import Record, excerpt
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.names import CONTENT_KEYS, SPEAKER_KEYS, kind_of_column, kinds_of_columns, normalised_name

_ROWS_EXAMINED = 200
_MAX_TITLE_ROWS, _MAX_TITLE_ROWS_OF_ONE_COLUMN = 20, 3
_LABEL = re.compile(r"[^\W\d][\w ()/#.-]{0,39}(?<!\.)")


@dataclass(frozen=True)
class Cells:
    """One row of a table, before its columns have names."""

    number: int
    values: list[str]
    problem: str = ""
    faults: dict[int, str] = field(default_factory=dict)
    """For each cell that is left empty because it has no usable value, its index and what is wrong with it."""

    @property
    def filled(self) -> list[str]:
        return [value for value in self.values if value.strip()]


def table_records(
    rows: Iterable[Cells], header: bool | None, ledger: Ledger, positions: Sequence[int] | None = None
) -> Iterator[Record]:
    """Yield a record for each row of data. `header` says whether there is a header, or is None to detect that.

    A sheet gives the `positions` of its columns, counted from 1. In a text file, the header or the usual row says how
    many columns there are, and a longer row has been cut by a stray separator.
    """
    rows = (row for row in rows if row.filled or row.problem or row.faults)  # an empty row holds nothing to lose
    head = list(islice(rows, _ROWS_EXAMINED))
    if not head:
        return
    start, has_header = _find_start(head, header)
    for row in head[:start]:
        name = excerpt(" ".join(row.filled)) or f"row {row.number}"
        ledger.cannot_use("part", name, f"row {row.number} is taken as a title above the table")
    if header is None and not _known_names(head[start]):
        ledger.note(f"Row {head[start].number} is taken as {'the header' if has_header else 'data: no header'}.")

    body = head[start + 1 if has_header else start :]
    if positions is None:
        width = _named_width(head[start], body) if has_header else _usual_width(body)
        positions = range(1, width + 1)
    width = len(positions)
    titles = head[start].values[:width] if has_header else []
    names = column_names(titles, positions)
    ledger.titles = dict(zip(names, titles or names, strict=False))
    standing = _standing_columns(titles, body)
    for row in chain(body, rows):
        faults = (fault for index, fault in row.faults.items() if kind_of_column(names[index]))
        if problem := row.problem or next(faults, ""):
            yield Record(row.number, {}, problem)
        elif any(value.strip() for value in row.values[width:]):
            yield Record(row.number, {}, "it has more cells than there are columns; a separator may need quotes")
        elif titles and row.values[:width] == titles:
            yield Record(row.number, {}, "it repeats the header")
        else:
            cells = enumerate(row.values[:width])
            yield Record(row.number, {names[i]: cell for i, cell in cells if i in standing or cell.strip()})


def header_of(rows: Iterable[Cells], header: bool | None) -> list[str]:
    """Return the names in a table's header, or none if it has no header."""
    head = list(islice((row for row in rows if row.filled), _ROWS_EXAMINED))
    start, has_header = _find_start(head, header) if head else (0, False)
    return head[start].filled if has_header else []


def column_names(titles: Sequence[str], positions: Sequence[int]) -> list[str]:
    """Return a distinct name for each column, numbering those that have none or that repeat another's."""
    names: list[str] = []
    taken: set[str] = set()
    for index, position in enumerate(positions):
        name = (titles[index].strip() if titles else "") or f"column {position}"
        while normalised_name(name) in taken:
            name = f"{name} ({position})"
        names.append(name)
        taken.add(normalised_name(name))
    return names


def _standing_columns(titles: list[str], body: list[Cells]) -> set[int]:
    """Return the columns that a record has even where they are empty: those with a name, and those often filled."""
    named = {index for index, title in enumerate(titles) if title.strip()}
    return named | {index for index, rows in _filled_counts(body).items() if rows >= len(body) / 2}


def _filled_counts(rows: list[Cells]) -> Counter[int]:
    """Count the filled cells in each column."""
    return Counter(index for row in rows for index, value in enumerate(row.values) if value.strip())


def _usual_width(rows: list[Cells]) -> int:
    return Counter(len(row.values) for row in rows).most_common(1)[0][0]


def _named_width(header: Cells, below: list[Cells]) -> int:
    """Return the number of columns, leaving out any at the end that have no name and are mostly empty.

    Text in such a column is the rest of a cell that a stray separator has cut, so its row must be reported.
    """
    filled = _filled_counts(below)
    kept = (index for index, title in enumerate(header.values) if title.strip() or filled[index] > len(below) / 2)
    return max(kept, default=0) + 1


def _known_names(row: Cells) -> int:
    """Count the kinds of known column name in a row. A speaker and a message, as in a chat log, are two."""
    names = set(map(normalised_name, row.values))
    is_chat = names & {*SPEAKER_KEYS, "character", "name"} and names & {*CONTENT_KEYS, "line"}
    return max(kinds_of_columns(row.values), 2 if is_chat else 0)


def _looks_like_header(row: Cells) -> bool:
    """Return whether a row could be a header: its cells are all different, and each is a few words at most."""
    cells = [value.strip() for value in row.filled]
    return len(set(cells)) == len(cells) and all(_LABEL.fullmatch(cell) and cell.count(" ") < 3 for cell in cells)


def _find_start(head: list[Cells], header: bool | None) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    usual_width = Counter(len(row.filled) for row in head[::-1]).most_common(1)[0][0]
    top = head[:_MAX_TITLE_ROWS]
    first_full = next((index for index, row in enumerate(top) if len(row.filled) >= min(2, usual_width)), 0)
    if header is not False:
        for index, row in enumerate(top):
            if _known_names(row) >= 2 and (index == first_full or _is_title_block(top[:index], row)):
                return index, True
        # One known name is enough for a table of one column, or of one beside pandas' unnamed index.
        if (
            _known_names(head[0])
            and len(head[0].filled) == 1
            and (len(head[0].values) == 1 == usual_width or head[0].values[0] == "")
        ):
            return 0, True
        if usual_width == 1 and (start := _header_of_one_column(head)):
            return start, True
    first = head[first_full]
    if header is None:
        below = head[first_full + 1 :]
        # Where rows of data look like labels too, as in a word list, nothing says that the first is special.
        stands_out = sum(map(_looks_like_header, below)) < len(below) / 5
        # pandas heads unnamed columns with 0, 1, 2 and so on.
        numbered = len(first.values) > 1 and first.filled == [str(n) for n in range(len(first.filled))]
        header = numbered or (_looks_like_header(first) and (stands_out or _known_names(first) > 0))
    # Without a header to mark the table's start, a short row may be damaged data, so it is kept and reported.
    return (first_full if header or first.number > head[max(0, first_full - 1)].number + 1 else 0), header


def _header_of_one_column(head: list[Cells]) -> int | None:
    """Return the index of a known name under a short title. In a list of words, such a word is only one of them."""
    for index, row in enumerate(head[: _MAX_TITLE_ROWS_OF_ONE_COLUMN + 1]):
        below = head[index + 1 :]
        if len(row.filled) == 1 and _known_names(row) and sum(map(_looks_like_header, below)) < len(below) / 5:
            return index
    return None


def _is_title_block(above: list[Cells], row: Cells) -> bool:
    """Return whether the rows above a header are only a title, such as "Exported, 3 May", and not a table."""
    return sum(len(other.filled) >= len(row.filled) for other in above) <= 8
