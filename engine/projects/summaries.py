"""Sums a run up for a list, and sets two runs side by side."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from trickletune.engine import events
from trickletune.engine.errors import UserError
from trickletune.engine.projects.labels import label_of
from trickletune.engine.runs.event_log import EventLog
from trickletune.engine.runs.examples import held_out_identity
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import RULES, Settings, Source
from trickletune.engine.units import duration_text
from trickletune.engine.weights.names import model_label

State = Literal["training", "finished", "stopped", "paused", "failed", "interrupted"]

_STATES: dict[type[events.Ending], State] = {
    events.RunFinished: "finished",
    events.RunStopped: "stopped",
    events.RunPaused: "paused",
    events.RunFailed: "failed",
}
_NOT_COMPARED = ("model", "data", "out", "prompt_column", "response_column", "computer")
"""Settings that have a row of their own in a comparison, or that say nothing about how a run was trained."""
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Record:
    """What a run's log says about how far it came and how well it did."""

    ending: State | None
    updates: int
    planned_updates: int
    seconds: float
    """The time spent on updates."""
    loss_before: float | None
    loss_after: float | None
    """The held-out loss before training, and that of the run's result."""
    recall: events.Recalled | None
    last_active: float


@dataclass(frozen=True)
class RunSummary:
    """A run as a list shows it."""

    run: Run
    name: str
    state: State
    data: str
    model: str
    record: Record

    @property
    def progress(self) -> str:
        """Its state in words, with how far it came unless it finished."""
        record = self.record
        if self.state == "finished" or not record.planned_updates:
            return self.state
        return f"{self.state} at {record.updates:,} of {record.planned_updates:,}"

    @property
    def result(self) -> str:
        """How well it did, in a few words, or nothing if that was not measured."""
        record = self.record
        if record.recall:
            return f"recalls {record.recall.recalled} of {record.recall.asked}"
        if record.loss_before is None or record.loss_after is None:
            return ""
        return f"held-out loss {record.loss_before:.2f} to {record.loss_after:.2f}"

    @property
    def when(self) -> str:
        moment = time.localtime(self.record.last_active)
        return f"{moment.tm_mday} {time.strftime('%b %Y, %H:%M', moment)}"


def summarise(run: Run) -> RunSummary:
    """Sum a run up. One whose settings are damaged is still listed, so that it can be opened and deleted."""
    status = run.events_file.stat()
    record = _record(run.events_file, status.st_size, status.st_mtime_ns)
    state = record.ending or ("training" if run.has_worker() else "interrupted")
    data = model = _UNKNOWN
    with suppress(UserError):
        settings = run.settings
        data, model = data_label(settings.all_sources), model_label(settings.model)
    return RunSummary(run, label_of(run).name, state, data, model, record)


def data_label(sources: Iterable[Source]) -> str:
    """Name some data in a few words."""
    names = [source.name for source in sources]
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 2 else " and ".join(names) or "none yet"


@lru_cache(maxsize=512)
def _record(log: Path, size: int, changed_ns: int) -> Record:
    """Read a log. Its size and time of change are arguments so that a log that has changed is read again."""
    history = EventLog(log).read()
    steps = [event for event in history if isinstance(event, events.Step)]
    ending = next((event for event in history if isinstance(event, events.Ending)), None)
    result_step = (ending and ending.earlier_result) or len(steps)
    losses = [event.loss for event in history if isinstance(event, events.Evaluated) and event.step <= result_step]
    return Record(
        ending=_STATES[type(ending)] if ending else None,
        updates=len(steps),
        planned_updates=steps[-1].steps if steps else 0,
        seconds=sum(step.seconds for step in steps),
        loss_before=losses[0] if losses else None,
        loss_after=losses[-1] if len(losses) > 1 else None,
        recall=next((event for event in reversed(history) if isinstance(event, events.Recalled)), None),
        last_active=history[-1].time if history and 0 < history[-1].time < 2**32 else changed_ns / 1e9,
    )


@dataclass(frozen=True)
class Comparison:
    """Two runs side by side."""

    verdict: str
    names: tuple[str, str]
    rows: list[tuple[str, str, str]]
    """What is compared, and its value in each run. The results come first, and then each setting that differs."""


def compare_runs(first: Run, second: Run) -> Comparison:
    """Compare two runs' results, and list the settings in which they differ."""
    if first.folder == second.folder:
        raise UserError("Those are the same run. Choose two different ones.")
    one, other = summarise(first), summarise(second)
    rows = [
        ("Result", one.result or "not measured", other.result or "not measured"),
        ("State", one.progress, other.progress),
        ("Data", one.data, other.data),
        ("Model", one.model, other.model),
        ("Updates", f"{one.record.updates:,}", f"{other.record.updates:,}"),
        ("Time in updates", duration_text(one.record.seconds), duration_text(other.record.seconds)),
        *_differences(first.settings, second.settings),
    ]
    return Comparison(_verdict(one, other), (one.name, other.name), rows)


def _verdict(one: RunSummary, other: RunSummary) -> str:
    """Say which run did better, provided that both took the same test."""
    if not _took_the_same_test(one.run, other.run):
        return "They were tested on different examples or tokens, so their figures do not say which is better."
    if one.record.recall and other.record.recall:
        scores = [-one.record.recall.recalled, -other.record.recall.recalled]
        figures = [f"it recalls {-score}" for score in scores]
    elif one.record.loss_after is not None and other.record.loss_after is not None:
        scores = [round(100 * one.record.loss_after), round(100 * other.record.loss_after)]
        figures = [f"its held-out loss is {score / 100:.2f}" for score in scores]
    else:
        return "Not both have a measured result, so nothing says which is better."
    if scores[0] == scores[1]:
        return "They did equally well on the same test."
    best = scores.index(min(scores))
    against = figures[1 - best].split()[-1]
    return f"{(one, other)[best].name} did better on the same test: {figures[best]}, against {against}."


def _took_the_same_test(first: Run, second: Run) -> bool:
    """Return whether both runs held out the same tokens. Otherwise their losses are on different scales."""
    identity = held_out_identity(first)
    return identity is not None and identity == held_out_identity(second)


def _differences(first: Settings, second: Settings) -> list[tuple[str, str, str]]:
    """Return a row for each setting that the runs really used and that differs."""

    def shown(settings: Settings, name: str) -> str:
        value = getattr(settings, name)
        return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)

    rows = [
        (name.replace("_", "-"), shown(first, name), shown(second, name)) for name in RULES if name not in _NOT_COMPARED
    ]
    return [row for row in rows if row[1] != row[2]]
