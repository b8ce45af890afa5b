"""Says which result of a run is to answer a batch of prompts, and how it gets the device."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trickletune.engine.hardware.target import find_target
from trickletune.engine.runs.folder import Run


@dataclass(frozen=True, kw_only=True)
class BatchRequest:
    run: Path
    step: int | None = None
    """The update whose checkpoint answers, in place of the run's result."""
    max_new_tokens: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    """Settings that replace the run's, such as its device."""
    in_background: bool = False
    """Whether it gives way to a run or a chat."""

    @property
    def device(self) -> str:
        return find_target(self.changes.get("device") or Run(self.run).settings.device).device


@dataclass(frozen=True, kw_only=True)
class ScoreRequest(BatchRequest):
    data: Path | None = None
    """A test file, in place of the run's held-out examples."""


@dataclass(frozen=True, kw_only=True)
class ApplyRequest(BatchRequest):
    data: Path
    out: Path
    prompt_column: str | None
    strength: float
