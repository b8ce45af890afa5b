"""What the check of a computer found, and the report that a user can paste where others will read it."""

import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from trickletune.engine.errors import UserError, explain_os_error
from trickletune.engine.places import homes
from trickletune.engine.tasks import TaskKilled

_LONGEST_DETAIL = 400


@dataclass(frozen=True)
class Check:
    """One thing that was tried."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Checking:
    """How far the check has come."""

    doing: str
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class CheckReport:
    """The outcome. `checks`, `passed`, `verdict` and `text` are public."""

    device: str
    """Where it trained, in words."""
    checks: Sequence[Check]
    advice: Sequence[str] = field(default_factory=list)
    """What holds the computer back, though it may train correctly."""
    computer: str = ""
    """The versions and the hardware, a line each."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        if self.passed:
            return f"This computer trains correctly on {self.device}: all {len(self.checks)} checks passed."
        failed = [check.name for check in self.checks if not check.passed]
        return f"{len(failed)} of {len(self.checks)} checks failed on {self.device}: {'; '.join(failed)}."

    @property
    def text(self) -> str:
        """The whole report. It names no folder, file or program of the user's."""
        lines = [f"{'passed' if check.passed else 'FAILED'}  {check.name}: {check.detail}" for check in self.checks]
        return "\n\n".join(
            filter(None, [self.verdict, "\n".join(lines), "\n".join(self.advice), self.computer.strip()])
        )

    def to_json(self) -> dict[str, Any]:
        checks = list(map(asdict, self.checks))
        return {"passed": self.passed, "verdict": self.verdict, "checks": checks, "report": self.text}


def percent(share: float) -> str:
    """Write a small share as a percentage with two significant digits, and without an exponent."""
    return f"{np.format_float_positional(100 * share, precision=2, fractional=False, trim='-')}%"


@contextmanager
def failing_as(name: str, checks: list[Check]) -> Iterator[None]:
    """Turn any error into a failed check of that name, since a computer on which things break is the one to report."""
    try:
        yield
    except Exception as error:
        checks.append(Check(name, False, _cause(error)))


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return explain_os_error(error)
    if isinstance(error, TaskKilled):
        return "Its process crashed or was ended, perhaps for lack of memory. Close other programs, and check again."
    last_line = (str(error).strip().splitlines() or [type(error).__name__])[-1]  # a task's error is a whole traceback
    return str(error) if isinstance(error, UserError) else last_line


def without_paths(text: str) -> str:
    """Replace each folder that may tell who the user is with a placeholder, and shorten the text for the report.

    The check touches none of the user's own files, so whatever follows such a folder in a path is ours.
    """
    program = Path(__file__).resolve().parents[2]
    folders = {*homes(), Path.home(), Path(tempfile.gettempdir()), Path(sys.prefix), Path(sys.base_prefix), program}
    folders |= {folder.resolve() for folder in folders}
    for parts in sorted((folder.parts for folder in folders if len(folder.parts) > 1), key=len, reverse=True):
        # Windows' paths turn up with either slash, with doubled backslashes, and in any case.
        pattern = r"[\\/]+".join(re.escape(part.rstrip("\\/")) for part in parts)
        text = re.sub(pattern, "<folder>", text, flags=re.IGNORECASE)
    return " ".join(text.split())[:_LONGEST_DETAIL]
