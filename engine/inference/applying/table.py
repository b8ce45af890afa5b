"""Reads the table that is to be answered, and finds each row's question as training would have."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from trickletune.engine.data.columns import detect_columns
from trickletune.engine.data.examples import Example
from trickletune.engine.data.formats.opening import DOCUMENT_SUFFIXES, read_records, sheets_to_read
from trickletune.engine.data.formats.records import Record
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.mapping import ColumnMapping
from trickletune.engine.data.names import CONVERSATIONS, PROMPTS, TEXTS, normalised_name
from trickletune.engine.data.rows import RowMaker
from trickletune.engine.errors import UserError
from trickletune.engine.settings import Source

MOST_ROWS = 200_000
_RECORDS_INSPECTED = 1000
# Training's code makes an example only of a row with an answer. So each row is given this one, which is then dropped.
_STUB_COLUMN, _STUB_ANSWER = "trickletune stub answer", "?"


class ChooseColumn(UserError):
    """It is not clear which column holds the questions."""

    def __init__(self, message: str, columns: list[str]) -> None:
        super().__init__(message)
        self.columns = columns

    def __reduce__(self) -> tuple[type["ChooseColumn"], tuple[str, list[str]]]:
        return ChooseColumn, (str(self), self.columns)


class Table:
    """A file of rows. Opening it reads it through once, so that what cannot be copied whole is refused at the start."""

    def __init__(self, source: Source, prompt_column: str | None = None) -> None:
        self.path, self.ledger = Path(source.path or ""), Ledger()
        if self.path.suffix.lower() in DOCUMENT_SUFFIXES:
            raise UserError(f"{self.path.name} is a document, not a table. Save the questions as CSV, one in each row.")
        sheets = sheets_to_read(self.path, source, Ledger()) if self.path.suffix.lower() != ".json" else []
        self.sheet = sheets[0] if sheets else None
        self.notes = [f"Only the sheet {self.sheet!r} is answered."] * (len(sheets) > 1)
        self._has_columns_of_training = bool(source.prompt_column or source.context_column or source.prompt_template)
        if prompt_column and prompt_column != source.prompt_column:
            source = replace(source, prompt_column=prompt_column, prompt_template=None)
        self._source = replace(source, sheet=sheets[:1] or None)
        names: dict[str, None] = {}
        self.rows = 0
        for record in self.records():
            if record.problem:
                raise UserError(f"Row {record.number:,} of {self.path.name} cannot be read: {record.problem}. Mend it.")
            names |= dict.fromkeys(record.fields)
            self.rows += 1
            if self.rows > MOST_ROWS:
                raise UserError(f"{self.path.name} has more than the limit of {MOST_ROWS:,} rows. Split it.")
        if not self.rows:
            raise UserError(f"{self.path.name} has no rows. Check the file, or choose another.")
        self.columns = list(self.ledger.titles | names)
        self._mapping = self._choose_columns()

    def records(self) -> Iterator[Record]:
        return read_records(self.path, self._source, self.ledger)

    def free_name(self, wanted: str) -> str:
        """Return a name for a new column: the wanted one or, if the table has that, one with a number."""
        taken = {name.casefold() for name in self.columns}
        names = (wanted, *(f"{wanted}_{number}" for number in range(2, len(taken) + 2)))
        return next(name for name in names if name not in taken)

    def questions(self) -> Iterator[tuple[Record, Example | None]]:
        """Yield each row with its conversation up to the question, or with None if it has none."""
        source = replace(self._source, response_column=_STUB_COLUMN)
        make_row = RowMaker(source, self._mapping, Ledger(source.use or ()))
        for record in self.records():
            yield record, _without_reply(make_row(_with_answer(record, _STUB_COLUMN)).example)

    def _choose_columns(self) -> ColumnMapping:
        """Choose the columns: the one that is named, or those of training, or else by a guess, which is noted."""
        head, source = list(islice(self.records(), _RECORDS_INSPECTED)), self._source
        if not (source.prompt_column or source.prompt_template):
            source = replace(source, prompt_column=source.text_column or self._guess(head))
            self.notes.append(f"The questions are taken from the column {source.prompt_column!r}.")
        source = replace(source, response_column=_STUB_COLUMN, text_column=None)
        detected = detect_columns([_with_answer(record, _STUB_COLUMN) for record in head], source)
        if detected.question:
            raise self._which_column(f"It has no column called {source.prompt_column!r}.")
        mapping = detected.mapping
        if self._has_columns_of_training:
            return mapping
        return replace(mapping, contexts=self._guessed_contexts(head, mapping))

    def _guess(self, head: list[Record]) -> str:
        written = {normalised_name(name): name for name in self.columns}
        detected = detect_columns(head, Source(path=str(self.path)))
        known = [name for name in (*CONVERSATIONS, *PROMPTS, *TEXTS) if name in written]
        if not detected.question and detected.mapping.prompt in known:
            return written[detected.mapping.prompt]
        if known or len(written) == 1:
            return written[next(iter(known or written))]
        if not detected.question and (name := detected.mapping.whole):  # the others are numbers and the like
            return written[name]
        raise self._which_column("It is not clear which column holds the questions.")

    def _guessed_contexts(self, head: list[Record], mapping: ColumnMapping) -> tuple[str, ...]:
        """Return the columns that training joins to such a question by itself, such as Alpaca's `input`."""
        for records in ([_with_answer(record, "output") for record in head], head):
            detected = detect_columns(records, Source(path=str(self.path)))
            if not detected.question and detected.mapping.prompt == mapping.prompt:
                return detected.mapping.contexts
        return ()

    def _which_column(self, problem: str) -> ChooseColumn:
        listed = ", ".join(self.columns[:30])
        return ChooseColumn(f"{self.path.name}: {problem} Choose the prompt column among: {listed}.", self.columns)


def _with_answer(record: Record, column: str) -> Record:
    return replace(record, fields=record.fields | {column: _STUB_ANSWER})


def _without_reply(example: Example | None) -> Example | None:
    """Drop the stub, and any replies that a stored conversation ends with, so that its last question is asked."""
    messages = list(example["messages"]) if example else []
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return example | {"messages": messages} if example and messages and messages[-1]["role"] != "system" else None
