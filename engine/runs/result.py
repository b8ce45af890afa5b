"""Says which state of a run is meant. Chat, the Try tab and every export take theirs from here."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trickletune.engine.data.split import NO_FACT
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import UserError
from trickletune.engine.evaluation.choice import better_step
from trickletune.engine.events import Evaluated
from trickletune.engine.files import file_digest
from trickletune.engine.planning.adapters import WEIGHTS_FILE
from trickletune.engine.runs.folder import MODEL_STAMP, Run


@dataclass(frozen=True)
class Result:
    """What a run had learned at some update."""

    run: Run
    tuned_weights: Path
    """The folder that holds it: the run's adapter, the run's model or a checkpoint."""

    @cached_property
    def step(self) -> int | None:
        """The update after which the weights were saved, if that is known."""
        run, checkpoints = self.run, self.run.checkpoints
        if self.tuned_weights == run.folder / "adapter":
            digest = file_digest(self.tuned_weights / WEIGHTS_FILE)
            holders = (step for step in reversed(checkpoints.steps()) if checkpoints.holds(step, digest))
            return next(holders, run.published_step)
        stamp = self.tuned_weights / MODEL_STAMP
        number = (stamp.read_text(encoding="utf-8") if stamp.exists() else self.tuned_weights.name).partition("-")[2]
        return int(number) if number.isdecimal() else None

    @property
    def description(self) -> str:
        """Words that say which update this is, to complete "This is ..."."""
        last = self.run.last_saved_step
        if self.step is None:
            return "the run's result"
        if self.step >= last:
            return f"update {self.step:,}, the run's {'last' if self.run.published_step else 'latest'}"
        if self.step == self.run.published_step:
            return f"update {self.step:,} of {last:,}, which did clearly better on the held-out examples than the last"
        return f"update {self.step:,} of {last:,}"


def result_of(run: Run, step: int | None = None) -> Result:
    """Return the checkpoint of that update. Without one, return the run's result, or else its latest checkpoint."""
    _ = run.settings  # refuses a folder that is not a run
    if step is None and not run.is_being_trained() and (published := run.adapter or run.model):
        return Result(run, published)
    if not (steps := run.checkpoints.steps()):
        raise UserError(f"{run.folder} has no checkpoint, so it has learned nothing yet. Let it train first.")
    step = steps[-1] if step is None else step
    if step not in steps or run.checkpoints.read(step) is None:
        problem = "is damaged" if step in steps else "was not kept"
        others = ", ".join(str(other) for other in steps if other != step) or "none"
        raise UserError(f"The checkpoint of update {step} {problem}. Choose one of the others: {others}.")
    return Result(run, run.checkpoints.folder(step))


def choose_earlier_result(run: Run) -> int | None:
    """Return the update that a run should end on instead of its last, if the held-out examples prove one better.

    Facts are learned late, and no held-out example can show that. So a run that repeated facts keeps its last update.
    Nor do held-out facts prove anything, since they could never be learned, or another run's examples.
    """
    step = better_step(run.event_log.of(Evaluated), run.checkpoints.steps()[:-1])
    if step is None or (run.settings.fact_repeats or 1) > 1:
        return None
    store = TokenStore(run.data_folder)
    _, held_out = store.split(run.settings.holdout or 0, run.settings.seed)
    states_a_fact = store.facts[held_out[~store.replayed[held_out]]] != NO_FACT
    is_evidence = 2 * states_a_fact.sum() < len(states_a_fact)
    return step if is_evidence and run.checkpoints.read(step) else None
