"""Keeps track of which runs are being scored, for all pages, and starts the scoring of a run that has ended."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trickletune.engine.api.scoring import score_run, write_base_answers
from trickletune.engine.errors import UserError
from trickletune.engine.events import RunFinished, RunStopped
from trickletune.engine.inference.progress import OnWorking
from trickletune.engine.projects.added_data import delete_unless_used, new_entry
from trickletune.engine.projects.project import Project, projects_locked
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import end_scoring
from trickletune.engine.runs.scorecard import Scorecard, latest_scorecard
from trickletune.engine.settings import Source
from trickletune.ui.job import ANSWERS_ARE_KEPT, Job
from trickletune.ui.run_view import RunView

_BASE_ANSWERS_FILE = "general-answers.jsonl"


@dataclass(frozen=True)
class _Latest:
    """The last work that was started for a run."""

    version: str
    """The run as it was then. Once it has been resumed, this no longer counts."""
    job: "Job[Scorecard | str]"
    """It gives a scorecard, or a sentence for the user."""


class Scorings:
    """At most one job for each run. They borrow the device, so they take turns, and give way to a run or a chat."""

    def __init__(self) -> None:
        self._latest: dict[Path, _Latest] = {}
        self._lock = threading.Lock()

    def job_of(self, view: RunView) -> "Job[Scorecard | str] | None":
        latest = self._latest.get(view.run.folder)
        return latest.job if latest and latest.version == view.version else None

    def card_of(self, view: RunView) -> Scorecard | None:
        """Return the scorecard to show: the latest of the run's result, or a later one of another checkpoint."""
        if not can_be_scored(view):
            return None
        job, cards = self.job_of(view), []
        if job and isinstance(job.outcome, Scorecard):
            cards.append(job.outcome)
        with suppress(UserError, OSError):  # the run is being deleted
            cards += filter(None, [latest_scorecard(view.run)])
        return max(cards, key=lambda card: card.made, default=None)

    def score_if_new(self, view: RunView) -> None:
        """Score a run that has a result and no scorecard, unless that has been tried or cancelled already."""
        if can_be_scored(view) and not (self.job_of(view) or self.card_of(view)):
            self.score(view)

    def score(self, view: RunView, step: int | None = None, data: Path | None = None, task: str | None = None) -> None:
        def work(show: OnWorking) -> Scorecard:
            return score_run(view.run, step=step, data=data, task=task, in_background=True, on_working=show)

        self._start(view, work, "The run is being scored, to see whether it worked.")

    def mix_in_base_answers(self, view: RunView, project: Project) -> None:
        """Have the base model answer general questions, and add those answers to the project's data."""

        def work(show: OnWorking) -> str:
            (entry := new_entry()).mkdir(parents=True)
            try:
                count = write_base_answers(view.run, entry / _BASE_ANSWERS_FILE, in_background=True, on_working=show)
                with projects_locked():
                    settings = project.settings
                    others = [source for source in settings.sources if source.name != _BASE_ANSWERS_FILE]
                    project.choose(replace(settings, sources=[*others, Source(path=str(entry / _BASE_ANSWERS_FILE))]))
            finally:
                delete_unless_used([entry])
            return (
                f"{count} of the base model's own answers have joined your data. Click Plan a new run to train again."
            )

        self._start(view, work, "Its answers will join your data, so that the next run forgets less.")

    def cancel(self, run: Run) -> None:
        """End the app's work on a run, and the queue's scoring of it."""
        if latest := self._latest.get(run.folder):
            latest.job.cancel()
        end_scoring(run.folder)

    def _start(self, view: RunView, work: Callable[[OnWorking], Scorecard | str], purpose: str) -> None:
        with self._lock:
            if not ((job := self.job_of(view)) and job.is_busy):
                if stale := self._latest.get(view.run.folder):
                    stale.job.cancel()
                self._latest[view.run.folder] = _Latest(view.version, Job(work, ANSWERS_ARE_KEPT, purpose))


def can_be_scored(view: RunView) -> bool:
    """Return whether a run has ended with something learned. A paused or queued one is not done yet."""
    return isinstance(view.ending, RunFinished | RunStopped) and bool(view.steps) and not view.place_in_queue
