"""Says which file a run is to answer, and what came of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ApplyRequest:
    run: Path
    data: Path
    out: Path
    prompt_column: str | None = None
    step: int | None = None
    max_new_tokens: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    """Settings that replace the run's, such as its device."""
    in_background: bool = False
    """Whether it gives way to a run or a chat."""


@dataclass(frozen=True, kw_only=True)
class Applied:
    """A file that has been answered."""

    path: Path
    rows: int
    answered: int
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
