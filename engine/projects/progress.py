"""Reads from a run's log how far the run came and how well it did.

Lists of runs are redrawn while a run trains, and a log may have a hundred thousand lines. So each log is read once, and
after that only what has been appended to it.
"""

import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from trickletune.engine import events
from trickletune.engine.evaluation.feedback import figure_of
from trickletune.engine.runs.event_log import EventReader

State = Literal["queued", "training", "finished", "stopped", "paused", "failed", "interrupted"]

_STATES: dict[type[events.Ending], State] = {
    events.RunFinished: "finished",
    events.RunStopped: "stopped",
    events.RunPaused: "paused",
    events.RunFailed: "failed",
}
_LATEST_TIME = 2**32  # every system can format a time before this


@dataclass(frozen=True)
class RunProgress:
    """What a run's log says about how far it came and how well it did."""

    ending: State | None = None
    updates: int = 0
    planned_updates: int = 0
    seconds: float = 0
    """The time spent on updates."""
    held_out_losses: tuple[tuple[int, float | None], ...] = ()
    """Each evaluation's update and loss, up to the update that is the run's result."""
    judged: tuple[events.Evaluated, ...] = ()
    """Those of the same evaluations that have an accuracy or a reward."""
    recall: events.Recalled | None = None
    last_active: float = 0

    @property
    def loss_before(self) -> float | None:
        return self.held_out_losses[0][1] if self.held_out_losses else None

    @property
    def loss_after(self) -> float | None:
        return self.held_out_losses[-1][1] if len(self.held_out_losses) > 1 else None

    def after(self, event: events.Event) -> "RunProgress":
        """Return the progress with the run's next event taken into account."""
        progress = replace(self, last_active=event.time) if 0 < event.time < _LATEST_TIME else self
        match event:
            case events.Step():
                seconds = self.seconds + event.seconds
                return replace(progress, updates=self.updates + 1, planned_updates=event.steps, seconds=seconds)
            case events.Evaluated():
                judged = self.judged if figure_of(event) is None else (*self.judged, event)
                return replace(
                    progress, held_out_losses=(*self.held_out_losses, (event.step, event.loss)), judged=judged
                )
            case events.Recalled():
                return replace(progress, recall=event)
            case events.Ending() if self.ending is None:
                result_step = event.earlier_result or self.updates
                losses = tuple((step, loss) for step, loss in self.held_out_losses if step <= result_step)
                judged = tuple(each for each in self.judged if each.step <= result_step)
                return replace(progress, ending=_STATES[type(event)], held_out_losses=losses, judged=judged)
        return progress


class _Tally:
    """Keeps one log's progress up to date."""

    def __init__(self, log: Path) -> None:
        self._log, self._lock = log, threading.Lock()
        self._reader, self._progress = EventReader(log), RunProgress()

    def progress(self) -> RunProgress:
        with self._lock:
            if self._reader.was_rewritten():
                self._reader, self._progress = EventReader(self._log), RunProgress()
            for event in self._reader.read():
                self._progress = self._progress.after(event)
            return replace(self._progress, last_active=self._progress.last_active or self._log.stat().st_mtime)


_tally_of = lru_cache(maxsize=512)(_Tally)


def progress_of(log: Path) -> RunProgress:
    """Return the progress that the log at that path shows now."""
    return _tally_of(log).progress()
