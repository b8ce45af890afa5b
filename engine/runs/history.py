"""Tells which runs came before a run that continues others, and what each of them did.

A continued run keeps this in its own `history.json` from before its first update, since an earlier run may be deleted
or left behind on another computer. The record goes into model cards, so it names no file or folder.
"""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel
from trickletune.engine.app_files import read_cache_file
from trickletune.engine.data.earlier import run_that_made
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.events import Evaluated, Step
from trickletune.engine.files import write_json
from trickletune.engine.runs.examples import examples_checksum
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.result import Result
from trickletune.engine.weights.names import public_name


class RunRecord(BaseModel):
    """What a run had done by the update that was taken from it."""

    base: str
    """The public name of the model that it was trained on."""
    method: str
    lr: float | None
    rows: int | None
    """The number of rows of data that it used, unless the summary of its examples is lost."""
    written: int = 0
    """The number of those rows that a model wrote from documents."""
    has_conversations: bool
    examples_checksum: str | None
    updates: int
    tokens: int
    losses: dict[int, float]
    """The held-out loss before training and at the last evaluation, by update, where it was measured and finite."""


class History(BaseModel):
    """The content of `history.json`."""

    runs: list[RunRecord] = []
    """The earlier runs, the oldest first."""
    has_unknown_start: bool = False
    """Whether it began with an adapter that was made elsewhere, or by a run that is gone and left no record."""


def record_of(result: Result) -> RunRecord:
    """Return a run's figures up to the update that the result holds."""
    run, settings = result.run, result.run.settings
    tokens = {event.step: event.tokens for event in run.event_log.of(Step)}
    last = result.step or max(tokens, default=0)
    losses = {event.step: event.loss for event in run.event_log.of(Evaluated) if event.step <= last}
    summary = checksum = None
    with suppress(UserError):  # with replay off, a run may be continued without its examples
        summary, checksum = Summary.open(run.data_folder), examples_checksum(run)
    return RunRecord(
        base=public_name(settings.model),
        method=settings.method,
        lr=settings.lr,
        rows=summary.report.used if summary else None,
        written=summary.report.written if summary else 0,
        has_conversations=bool(summary and summary.has_conversations),
        examples_checksum=checksum,
        updates=last,
        tokens=sum(count for step, count in tokens.items() if step <= last),
        losses={step: loss for step in (0, max(losses, default=0)) if (loss := losses.get(step)) is not None},
    )


def history_of(run: Run) -> History:
    """Return what came before a run. One without a record, as from version 0.1.0, has it read from the earlier runs."""
    if recorded := read_cache_file(run.history_file, History):
        return recorded
    settings = run.settings
    before_model = _history_through(Path(settings.model)) or History()
    if not settings.from_adapter:
        return before_model
    before_adapter = _history_through(Path(settings.from_adapter)) or History(has_unknown_start=True)
    # The adapter's run usually had the same model, and then tells of that model's runs too.
    only_model = [record for record in before_model.runs if record not in before_adapter.runs]
    return History(runs=only_model + before_adapter.runs, has_unknown_start=before_adapter.has_unknown_start)


def record_history(run: Run) -> None:
    """Write down what came before a run that is about to make its first update, if anything did."""
    if (history := history_of(run)) != History():
        write_json(run.history_file, history.model_dump(mode="json"))


def _history_through(weights: Path) -> History | None:
    """Return the history that ends with the run which made these weights, or None if no readable run of ours did."""
    if not (weights.is_absolute() and weights.is_dir() and (folder := run_that_made(weights))):
        return None
    run = Run(folder)
    with suppress(UserError, OSError):
        before, own = history_of(run), record_of(Result(run, weights.resolve()))
        return History(runs=[*before.runs, own], has_unknown_start=before.has_unknown_start)
    return None
