"""Says what came of answering a file."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Applied:
    """A file that has been answered."""

    path: Path
    rows: int
    answered: int
    columns: list[str]
    """The input's columns."""
    answer_column: str
    counts: dict[str, int]
    """For labels, how many rows got each, the commonest first."""
    first_rows: list[tuple[str, str, float | None]]
    """A few questions, each with its answer and any confidence."""
    notes: list[str]

    @property
    def sentence(self) -> str:
        deed = "Labelled" if self.counts else "Answered"
        return f"{deed} {self.answered:,} of {self.rows:,} rows, in the new column {self.answer_column!r}."
