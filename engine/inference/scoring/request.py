"""Says what is to be scored."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    run: Path
    step: int | None = None
    """The update whose checkpoint is scored, in place of the run's result."""
    data: Path | None = None
    """A test file, in place of the run's held-out examples."""
    task: str | None = None
    max_new_tokens: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    """Settings that replace the run's, such as its device."""
    in_background: bool = False
    """Whether it gives way to a run or a chat."""
