"""Shows how a source is understood, without a tokenizer: its first examples, and any page of them all."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from trickletune.engine.data.chats.reading import ChooseSpeaker, is_chat_log
from trickletune.engine.data.columns import DetectedColumns
from trickletune.engine.data.examples import Example
from trickletune.engine.data.names import REJECTED
from trickletune.engine.data.reasoning import has_reasoning
from trickletune.engine.data.rows import LEFT_OUT_BY_USER, Row, texts_in
from trickletune.engine.data.sources import DataFile, NoRowUsable, OpenSource, open_source
from trickletune.engine.errors import UserError, error_text
from trickletune.engine.objective_traits import Reads
from trickletune.engine.settings import Source

EXAMPLES_SHOWN = 3
PAGE_SIZE = 20
_ROWS_SEARCHED = 200  # for the examples that are shown, and for any reasoning
_FILES_TRIED = 20


@dataclass
class Preview:
    """One file of a source, as far as it could be read. Columns go by the names that the file gives them."""

    files: list[str] = field(default_factory=list)
    """Each file and sheet of the source that is read."""
    file: str = ""
    columns: list[str] = field(default_factory=list)
    prompt_column: str | None = None
    context_columns: list[str] = field(default_factory=list)
    response_column: str | None = None
    rejected_column: str | None = None
    text_column: str | None = None
    sheets: dict[str, bool] = field(default_factory=dict)
    """Each sheet of a workbook, and whether it is read."""
    speakers: dict[str, int] = field(default_factory=dict)
    """In chat logs between people, each speaker's number of messages."""
    needs_speaker: bool = False
    rows: list[Row] = field(default_factory=list)
    has_reasoning: bool = False
    problem: str = ""
    """Why there is no example to show."""
    is_readable: bool = False
    """Whether the file has examples, or could have once the user has chosen its columns or a speaker."""


def preview(
    source: Source, system_prompt: str | None = None, file: str | None = None, reads: Reads = "examples"
) -> Preview:
    """Read the start of the file with that name, or else of the source's first that has something to show."""
    if source.hub:  # only the first rows are fetched, since the rest may take minutes
        source = replace(source, max_rows=min(_ROWS_SEARCHED, source.max_rows or 1))
    try:
        opened = open_source(source, preview=True, reads=reads)
    except (UserError, OSError) as error:
        return Preview(problem=error_text(error))
    chosen = [each for each in opened.files if each.name == file]
    tried = []
    for candidate in chosen or sorted(opened.files, key=lambda each: each.is_test_set)[:_FILES_TRIED]:
        tried.append(_preview_file(candidate, system_prompt))
        if tried[-1].rows:
            break
    shown = max(tried, key=lambda each: (bool(each.rows), each.is_readable))
    shown.files, shown.sheets = [each.name for each in opened.files], opened.ledger.sheets
    if shown.speakers and len(opened.files) > 1:
        shown.speakers = _all_speakers(opened)
    return shown


def _preview_file(file: DataFile, system_prompt: str | None) -> Preview:
    shown = Preview(file=file.name)
    try:
        detected, records = file.open()
        _note_columns(shown, detected)
        shown.is_readable = True
        rows = list(islice(file.rows_from(detected, records, system_prompt), _ROWS_SEARCHED))
        usable = [row for row in rows if row.outcome in ("learned", "tested")]
        shown.rows = usable[:EXAMPLES_SHOWN]
        shown.has_reasoning = ("part", "reasoning") in file.ledger.unused or any(map(_has_reasoning, usable))
        if not usable:
            shown.problem = (
                f"Its first rows are not learned. Row {rows[0].number} is {rows[0].outcome}: {rows[0].problem}."
            )
    except ChooseSpeaker as question:
        shown.problem, shown.needs_speaker, shown.is_readable = str(question), True, True
    except NoRowUsable as error:
        shown.problem = str(error)
        shown.is_readable = len(shown.columns) > 2 or any(each.is_usable for each in file.ledger.unused.values())
    except (UserError, OSError) as error:
        shown.problem = error_text(error)
    shown.speakers = file.ledger.speakers
    return shown


def _note_columns(shown: Preview, detected: DetectedColumns) -> None:
    written, mapping = detected.columns, detected.mapping
    shown.columns = list(written.values())
    shown.prompt_column, shown.response_column, shown.text_column = (
        written.get(name or "") for name in (mapping.prompt, mapping.response, mapping.whole)
    )
    shown.rejected_column = next((written[name] for name in (mapping.rejected, *REJECTED) if name in written), None)
    shown.context_columns = [written[name] for name in mapping.contexts if name in written]


def _has_reasoning(row: Row) -> bool:
    return any(map(has_reasoning, (row.example or {}).get("messages", [])))


def _all_speakers(source: OpenSource) -> dict[str, int]:
    """Count the messages of each speaker in all of a folder's chat logs."""
    speakers: Counter[str] = Counter()
    for file in source.files:
        if not file.ledger.speakers and is_chat_log(file.path):
            with suppress(UserError, OSError):
                file.open()
        speakers.update(file.ledger.speakers)
    return dict(speakers.most_common())


@dataclass(frozen=True)
class Entry:
    """One row in the table of all examples."""

    id: str
    """What to put in the source's `leave_out`, to leave it out."""
    file: str
    number: int
    example: Example | None
    problem: str
    """Why it is not learned, if it is not."""
    is_left_out: bool
    """Whether the user has left it out."""
    is_held_out: bool
    """Whether it is in a test set."""
    rejected: str = ""
    """The reply that a preference likes less."""


@dataclass(frozen=True)
class Page:
    entries: list[Entry]
    first: int
    """The place of its first entry among all that match, counted from 1."""
    has_more: bool


def browse(
    source: Source, system_prompt: str | None = None, query: str = "", page: int = 0, reads: Reads = "examples"
) -> Page:
    """Return a page, counted from 0, of the rows whose text has every word of the query.

    The files are read only as far as that page, and nothing is kept, so a source of any size takes little memory.
    """
    words = query.casefold().split()

    def matches(row: Row) -> bool:
        text = "\n".join([row.problem, *texts_in(row.example or row.record.fields)]).casefold()
        return all(word in text for word in words)

    found = ((file, row) for file, row in _every_row(source, system_prompt, reads) if not words or matches(row))
    rows = list(islice(found, page * PAGE_SIZE, (page + 1) * PAGE_SIZE + 1))
    entries = [_entry(file, row) for file, row in rows[:PAGE_SIZE]]
    return Page(entries, page * PAGE_SIZE + 1, has_more=len(rows) > PAGE_SIZE)


def _entry(file: str, row: Row) -> Entry:
    is_left_out, is_held_out = row.problem == LEFT_OUT_BY_USER, row.outcome == "tested"
    rejected = " ".join(texts_in((row.example or {}).get("rejected") or row.record.fields.get("rejected")))
    return Entry(row.id, file, row.number, row.example, row.problem, is_left_out, is_held_out, rejected)


def _every_row(source: Source, system_prompt: str | None, reads: Reads) -> Iterator[tuple[str, Row]]:
    """Yield each row with its file's name. A file that cannot be read is passed over, as the report says it is."""
    files = open_source(source, reads=reads).files
    for file in files:
        try:
            yield from ((file.name, row) for row in file.rows(system_prompt))
        except NoRowUsable:
            continue
        except UserError:
            if len(files) == 1:
                raise
