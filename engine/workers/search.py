"""Finds a good learning rate, in a run's worker, before the run's own first update. `planning/search.py` sizes it.

Each trial is trained by the ordinary `Trainer`, in a folder of its own, on a model that is opened for it with the
run's layout. One model is open at a time, so a search needs no more memory than its run.
"""

import datetime
import gc
import math
import time
from contextlib import suppress
from dataclasses import replace

from trickletune.engine import events
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import BrokeDown
from trickletune.engine.evaluation.trend import judge
from trickletune.engine.observer import Observer, phase
from trickletune.engine.planning.search import (
    RATE_RATIO,
    START_UP_S,
    Pace,
    SearchPlan,
    allowed_seconds,
    fit_search,
    least_seconds,
)
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import is_undone
from trickletune.engine.runs.search import Standings, carry_on_with_choice, discard, trial_of
from trickletune.engine.streaming.opening import ModelOpener
from trickletune.engine.training.baseline import Baseline
from trickletune.engine.training.checkpoints import State
from trickletune.engine.training.clock import AwakeClock
from trickletune.engine.training.limits import deadline
from trickletune.engine.training.loop import Trainer
from trickletune.engine.units import duration_text

_TIMED_UPDATES = 3
_MOST_TIME_FOR_TIMING = 0.04  # of the time in all
_DIVERGED_FACTOR, _DIVERGED_NATS = 1.3, 0.1  # a held-out loss that is above the untrained model's by both has diverged
_LEAST_REST = 0.5  # the share of the run's last part that a slow search must leave time for


def _finite(loss: float | None) -> float | None:
    """Return a loss as the log stores it, which is None unless it is finite."""
    return loss if loss is not None and math.isfinite(loss) else None


class _TrialObserver:
    """Keeps a trial's updates and evaluations in the trial's own log, and passes on what concerns the whole run."""

    def __init__(self, trial: Run, of_run: Observer) -> None:
        self._trial, self._of_run = trial, of_run
        self.events = trial.event_log.read()

    def emit(self, event: events.Event) -> None:
        is_about_the_start = isinstance(event, events.Note) and not self.steps  # as the check of int8 is
        if isinstance(event, events.Step | events.Evaluated | events.Saving | events.Saved):
            self._trial.event_log.append(event)
            self.events.append(event)
        elif isinstance(event, events.BlockEntered) or is_about_the_start:
            self._of_run.emit(event)

    def check(self) -> None:
        self._of_run.check()

    @property
    def steps(self) -> list[events.Step]:
        return [event for event in self.events if isinstance(event, events.Step)]

    @property
    def evaluations(self) -> list[events.Evaluated]:
        return [event for event in self.events if isinstance(event, events.Evaluated)]


class Search:
    """Carries a run's search on from wherever its log says that it is."""

    def __init__(
        self, run: Run, opener: ModelOpener, observer: Observer, began: datetime.datetime, checksums: object
    ) -> None:
        """`checksums` are what a `Baseline` needs, or None if the untrained model's loss is not to be cached."""
        self._run, self._opener, self._observer, self._checksums = run, opener, observer, checksums
        self._settings, self._store = opener.spec.settings, TokenStore(run.data_folder)
        self._standings, self._clock = Standings.of(run), AwakeClock()
        self._earlier_s = self._standings.spent_s + START_UP_S
        self._allowed_s, self._deadline = allowed_seconds(run.settings_as_given), deadline(self._settings, began)
        self._untrained: tuple[State, list[events.Evaluated]] = State(), []
        """What every new trial starts from: the check of int8 and the first evaluation, once a trial has made them."""

    def run(self) -> None:
        """Choose a rate, and leave the run with that rate, and with its trial's checkpoint."""
        with self._clock:
            if not (self._standings.plan or self._standings.choice):
                self._plan()
            if self._standings.plan and not self._standings.choice:
                was_in_time = self._compare(self._standings.plan)
                self._choose(self._standings.plan, was_in_time)
        carry_on_with_choice(self._run)

    @property
    def _spent_s(self) -> float:
        return self._earlier_s + self._clock.now()

    @property
    def _left_s(self) -> float:
        return min(self._allowed_s - self._spent_s, self._deadline - time.time())

    def _emit(self, event: events.SearchEvent) -> None:
        event = replace(event, spent_s=round(self._spent_s, 3))
        self._standings = self._standings.after(event)
        self._observer.emit(event)

    def _free_memory(self) -> None:
        """Free the last trial's model, whose parts refer to each other, and with it any files that it had mapped."""
        gc.collect()
        self._opener.device.release_freed()

    def _open_trial(self, trial: Run, rate: float, steps: int | None) -> tuple[Trainer, _TrialObserver]:
        """Return a trainer for a trial, at its newest intact checkpoint or else at the beginning."""
        trial.folder.mkdir(parents=True, exist_ok=True)
        state, _ = trial.checkpoints.recover()
        trial.event_log.remove(lambda event: is_undone(event, state))
        observer = _TrialObserver(trial, self._observer)
        if not state.step:
            state = replace(self._untrained[0], evals=list(self._untrained[0].evals))
            for evaluation in self._untrained[1]:
                observer.emit(evaluation)
        settings = replace(self._settings, lr=rate, steps=steps, minutes=None, stop_by=None)
        checkpoint = trial.checkpoints.folder(state.step) if state.step else None
        model, _, spec, autotuner, _ = self._opener.open_at(checkpoint, state.stage, settings)
        baseline = Baseline(model, spec, self._checksums) if self._checksums else None
        return Trainer(model, spec, self._store, trial.folder, observer, state, autotuner, baseline=baseline), observer

    def _note_untrained(self, trainer: Trainer, observer: _TrialObserver) -> None:
        if first := [event for event in observer.evaluations if not event.step]:
            scores = [score for score in trainer.state.evals if not score[0]]
            self._untrained = State(evals=scores, int8=trainer.state.int8), first

    def _plan(self) -> None:
        """Time a few updates, and fit the search to the time. If none fits, choose the usual rate and say so."""
        usual_rate = self._settings.lr
        assert usual_rate
        phase(self._observer, "search", "Timing a few updates, to plan the search for good settings")
        discard(timed := Run(self._run.trials_folder / "0"))
        pace, updates = self._measure_pace(timed, usual_rate / RATE_RATIO**2)
        self._free_memory()
        discard(timed)
        if (plan := fit_search(usual_rate, updates, pace, self._left_s)) is None:
            needed = duration_text(self._spent_s + least_seconds(pace))
            reason = (
                f"That takes {needed} or more here" if self._left_s < least_seconds(pace) else "The run is too short"
            )
            message = f"Learning rates could not be compared. {reason}, so the run keeps the rate {usual_rate:g}."
            self._emit(events.RateChosen(lr=usual_rate, steps=None, message=message))
            return
        if plan.steps < updates:
            message = f"To keep to its time, the run has {plan.steps:,} of {updates:,} updates."
            self._observer.emit(events.Note(message=message))
        [untrained], (_, held_out) = (
            self._untrained[1],
            self._store.split(self._settings.holdout or 0, self._settings.seed),
        )
        self._emit(
            events.SearchPlanned(
                rates=plan.rates,
                rounds=plan.rounds,
                steps=plan.steps,
                held_out=len(held_out),
                untrained_loss=untrained.loss,
                update_s=pace.update_s,
                evaluation_s=untrained.seconds,
            )
        )

    def _measure_pace(self, timed: Run, rate: float) -> tuple[Pace, int]:
        """Return the pace of a trial that is thrown away, and the run's length without a limit on time."""
        started = self._clock.now()
        trainer, observer = self._open_trial(timed, rate, self._settings.steps)
        opening_s = min(self._clock.now() - started, START_UP_S)  # more than that is work that is done only once
        for until in range(1, min(_TIMED_UPDATES, trainer.total) + 1):
            trainer.advance(until)
            if sum(step.seconds for step in observer.steps) > _MOST_TIME_FOR_TIMING * self._allowed_s:
                break
        self._note_untrained(trainer, observer)
        steps = observer.steps[1:] or observer.steps  # the first one also warms the libraries up
        token_s = sum(step.seconds for step in steps) / sum(step.tokens for step in steps)
        mean_tokens = self._opener.spec.batch * float(self._store.lengths.mean())
        saving_s = min((event.seconds for event in observer.events if isinstance(event, events.Saved)), default=0)
        return Pace(token_s * mean_tokens, opening_s + saving_s + observer.evaluations[0].seconds), trainer.total

    def _compare(self, planned: events.SearchPlanned) -> bool:
        """Play the rounds until one rate is left. Return False if they had to end early for want of time."""
        plan = SearchPlan(planned.rates, planned.rounds, planned.steps)
        for index, until in enumerate(plan.rounds):
            for rate in self._standings.ranking:
                if (reached := self._standings.reached(rate)) >= until:
                    continue
                updates = until - reached + _LEAST_REST * (plan.steps - plan.rounds[-1])
                if self._left_s < updates * planned.update_s + planned.evaluation_s:
                    return False
                self._train_trial(planned, rate, until)
                self._free_memory()
                if rate in self._standings.dropped:
                    discard(trial_of(self._run, planned, rate))
            for rate in self._standings.ranking[plan.trials_in(index + 1) :]:
                self._emit(events.TrialDropped(lr=rate, step=until, diverged=False))
                discard(trial_of(self._run, planned, rate))
            if len(self._standings.ranking) <= 1:
                break
        return True

    def _train_trial(self, plan: events.SearchPlanned, rate: float, until: int) -> None:
        """Train a trial to the end of a round and test it there, or drop it as soon as it diverges."""
        which = f"round {plan.rounds.index(until) + 1} of {len(plan.rounds)}"
        doing = f"Finding good settings, {which}: trying the learning rate {rate:g}"
        before = math.inf if plan.untrained_loss is None else plan.untrained_loss
        others_done = sum(self._standings.reached(other) for other in plan.rates if other != rate)
        in_all = SearchPlan(plan.rates, plan.rounds, plan.steps).trial_updates
        on_progress = phase(self._observer, "search", doing)
        on_progress(others_done + self._standings.reached(rate), in_all)
        trainer, observer = self._open_trial(trial_of(self._run, plan, rate), rate, plan.steps)

        def is_diverging() -> bool:
            self._emit(events.TrialAdvanced(lr=rate, step=trainer.state.step))
            on_progress(others_done + trainer.state.step, in_all)
            losses = [_finite(step.loss) for step in observer.steps]
            return judge(losses, []) == "diverging" and (losses[-1] is None or losses[-1] > before)

        loss = None
        with suppress(BrokeDown):  # its gradients are not finite
            if trainer.advance(until, is_diverging):
                trainer.evaluate()
                loss = _finite(observer.evaluations[-1].loss)
        self._note_untrained(trainer, observer)
        if loss is not None:
            self._emit(events.TrialTested(lr=rate, step=until, loss=loss))
        if loss is None or loss > max(_DIVERGED_FACTOR * before, before + _DIVERGED_NATS):
            self._emit(events.TrialDropped(lr=rate, step=trainer.state.step, diverged=True))

    def _choose(self, plan: events.SearchPlanned, was_in_time: bool) -> None:
        standings = self._standings
        if rate := standings.leader:
            message = standings.verdict_on(rate)
        elif standings.ranking:
            rate = min(standings.ranking) if standings.dropped else plan.rates[0]
            message = f"No rate could be tested, so the run has {rate:g}."
        else:
            lowest_diverged = min(each.lr for each in standings.dropped.values() if each.diverged)
            rate = float(f"{lowest_diverged / RATE_RATIO:.2g}")
            message = f"Every rate that was still in diverged, so the run begins again with a lower one, {rate:g}."
        if not was_in_time:
            message = f"The search was cut short, to leave time for the run. {message}"
        self._emit(events.RateChosen(lr=rate, steps=plan.steps, message=message))
