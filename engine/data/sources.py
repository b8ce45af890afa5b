"""Opens a source (a file, an archive, a folder or a Hub data set) as files, each of which gives a stream of rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from trickletune.engine.data.archives import ARCHIVE_SUFFIXES, unpacked
from trickletune.engine.data.chats.reading import chat_log_records, chat_table_records
from trickletune.engine.data.columns import DetectedColumns, detect_columns
from trickletune.engine.data.folders import FolderFile, folder_files
from trickletune.engine.data.formats.opening import DOCUMENT_SUFFIXES, read_records, sheets_to_read
from trickletune.engine.data.formats.records import Record
from trickletune.engine.data.hub_data import fetch_rows
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.names import TEST_SPLITS
from trickletune.engine.data.nested import (
    divided_documents,
    flattened,
    named_speakers_list,
    one_message_a_row,
    one_question_a_line,
)
from trickletune.engine.data.rows import Row, RowMaker
from trickletune.engine.errors import UserError, shown_path
from trickletune.engine.objective_traits import Reads
from trickletune.engine.settings import Source
from trickletune.engine.tasks import Progress, no_progress

_ROWS_INSPECTED = 1000
_CHARACTERS_INSPECTED = 4_000_000
_COLUMN_CHOICES = ("prompt_column", "context_column", "prompt_template", "response_column", "text_column")


class NoRowUsable(UserError):
    """A file was read to its end, and gave no example."""


@dataclass
class DataFile:
    """One file of a source, or one sheet of a workbook. Nothing is read until its columns or rows are asked for."""

    path: Path
    name: str
    source: Source
    is_test_set: bool = False
    sampling_note: str = ""
    """For a Hub data set, how its rows were drawn."""
    ledger: Ledger = field(default_factory=Ledger)
    """The account of its latest reading."""
    reads: Reads = "examples"

    @property
    def reading(self) -> list[object]:
        """The choices of columns and sheet, which a folder may make for each of its files."""
        return [getattr(self.source, name) for name in (*_COLUMN_CHOICES, "sheet")]

    def open(self) -> tuple[DetectedColumns, Iterator[Record]]:
        """Detect the columns from the first records, and return them with an iterator over all the records."""
        source = self.source
        self.ledger = Ledger(source.use or ())
        records = chat_log_records(self.path, source, self.ledger) if self.path.is_file() else None
        if records is None:
            head, records = self._inspected(self._records())
            may_be_a_chat = source.speaker or not (source.has_columns or source.prompt_template)
            if may_be_a_chat and 2 * sum(bool(named_speakers_list(record)) for record in head) > len(head):
                head, records = self._inspected(one_message_a_row(records))
            chat = chat_table_records(head, records, source, self.ledger) if may_be_a_chat else None
            if chat is None:
                return detect_columns(head, source, needs_answers=self.reads != "prompts"), records
            records = chat
        head, records = self._inspected(records, most=1)
        return detect_columns(head, replace(source, **dict.fromkeys(_COLUMN_CHOICES))), records

    def _records(self) -> Iterator[Record]:
        records = read_records(self.path, self.source, self.ledger)
        is_document = self.path.suffix.lower() in DOCUMENT_SUFFIXES
        records = flattened(divided_documents(records, self.ledger) if is_document else records)
        return one_question_a_line(records) if is_document and self.reads == "prompts" else records

    def _inspected(
        self, records: Iterator[Record], most: int = _ROWS_INSPECTED
    ) -> tuple[list[Record], Iterator[Record]]:
        """Return the first records, and an iterator that still has them all. Refuse a file that has none."""
        limited = islice(records, self.source.max_rows)
        head, readable, characters = [], 0, 0
        for record in islice(limited, _ROWS_INSPECTED):
            head.append(record)
            readable, characters = readable + bool(record.fields), characters + len(str(record.fields))
            if readable >= most or characters > _CHARACTERS_INSPECTED:
                break
        if not readable:
            cause = f"In row {head[0].number}, {head[0].problem}." if head and head[0].problem else "It has no rows."
            raise UserError(f"{self.name} holds no examples. {cause} Check the file, or choose another.")
        return head, chain(head, limited)

    def rows(self, system_prompt: str | None = None) -> Iterator[Row]:
        """Yield every row. Raise a `UserError` if the columns are in doubt, or at the end if no row was usable."""
        yield from self.rows_from(*self.open(), system_prompt)

    def rows_from(
        self, detected: DetectedColumns, records: Iterator[Record], system_prompt: str | None
    ) -> Iterator[Row]:
        """Do as `rows` does, with what `open` has returned."""
        if detected.question:
            raise UserError(f"{self.name}: {detected.question}")
        for note in filter(None, (detected.note, detected.mapping.quiz.note if detected.mapping.quiz else "")):
            self.ledger.note(note)
        mapping, written = detected.mapping, detected.columns
        if mapping.prompt and mapping.response:
            self.ledger.chosen_columns = {
                "prompt_column": written.get(mapping.prompt),
                "context_column": [written[name] for name in mapping.contexts if name in written] or None,
                "response_column": written.get(mapping.response),
            }
        make_row = RowMaker(self.source, detected.mapping, self.ledger, system_prompt, self.is_test_set, self.reads)
        problems: Counter[str] = Counter()
        for row in map(make_row, records):
            problems[row.problem if row.example is None else ""] += 1
            yield row
        if self.sampling_note:
            self.ledger.note(self.sampling_note)
        elif problems.total() == self.source.max_rows and not self.source.hub:
            self.ledger.note(f"Only the first {self.source.max_rows:,} rows are read.")
        if not problems[""]:
            reason = problems.most_common(1)[0][0]
            raise NoRowUsable(f"No row of {self.name} can be used: {reason}. Check the file, or choose other columns.")


@dataclass(frozen=True)
class OpenSource:
    """The files of a source that are read."""

    files: list[DataFile]
    ledger: Ledger
    """The account of choosing them, which names the files and sheets that are not read."""


def open_source(
    source: Source, on_progress: Progress = no_progress, preview: bool = False, reads: Reads = "examples"
) -> OpenSource:
    """Find a source's files. A Hub data set is first fetched into one, and an archive is first unpacked."""
    opened = _find_files(source, on_progress, preview)
    return replace(opened, files=[replace(file, reads=reads) for file in opened.files])


def _find_files(source: Source, on_progress: Progress, preview: bool) -> OpenSource:
    ledger = Ledger(source.use or ())
    if source.hub:
        return OpenSource(_hub_files(source, ledger, on_progress, preview), ledger)
    path = Path(source.path or "")
    is_archive = path.suffix.lower() in ARCHIVE_SUFFIXES and path.is_file()
    content = unpacked(path) if is_archive else path
    if content.is_dir():
        found = folder_files(content, source, ledger, source.name if is_archive else shown_path(path))
        return OpenSource([sheet for file in found for sheet in _sheets_of(file, ledger, is_alone=False)], ledger)
    return OpenSource(_sheets_of(FolderFile(content, source.name, source), ledger, is_alone=True), ledger)


def _hub_files(source: Source, ledger: Ledger, on_progress: Progress, preview: bool) -> list[DataFile]:
    """Return the chosen split of a Hub data set, and any other that is asked for. A test split is only tested on."""
    fetched = fetch_rows(source, on_progress, preview)
    files = [DataFile(fetched.path, source.name, source, bool(source.held_out), fetched.note)]
    for split in fetched.other_splits:
        is_test_set = bool(source.held_out) or split.startswith(TEST_SPLITS)
        if ledger.admits("part", f"{split} split", "it would be tested on" if is_test_set else ""):
            other = fetch_rows(replace(source, split=split), on_progress, preview)
            files.append(DataFile(other.path, f"{source.name}, {split} split", source, is_test_set, other.note))
    return files


def _sheets_of(file: FolderFile, ledger: Ledger, is_alone: bool) -> list[DataFile]:
    """Return a workbook as a file for each sheet that is read, and any other file as it is."""
    is_test_set = file.held_out or bool(file.source.held_out)
    try:
        sheets = sheets_to_read(file.path, file.source, ledger) if file.path.is_file() else []
    except UserError:
        if is_alone:
            raise
        sheets = []  # reading it fails in the same way, and then costs the folder only this file
    if not sheets:
        return [DataFile(file.path, file.name, file.source, is_test_set)]
    tests = [sheet for sheet in sheets if sheet.strip().lower() in TEST_SPLITS and sheet not in ledger.wanted]
    return [
        DataFile(
            file.path,
            f"{file.name} ({sheet})" if len(sheets) > 1 else file.name,
            replace(file.source, sheet=(sheet,)),
            is_test_set or (sheet in tests and len(tests) < len(sheets)),
        )
        for sheet in sheets
    ]
