"""Keeps what a run's search for a learning rate stores: its standings in the run's log, and its trials' folders.

A trial's folder has a log and checkpoints, as a run's has, so a trial resumes exactly as a run does. It is deleted when
the trial is dropped. The winner's checkpoint and events move into the run itself, which from then on is like any other.
"""

import shutil
from dataclasses import dataclass, field, replace
from typing import Self

from trickletune.engine import events
from trickletune.engine.files import rename
from trickletune.engine.planning.search import allowed_seconds
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import RULES
from trickletune.engine.weights.store import STORE

_FEWEST_FOR_A_FIRM_CHOICE = 10  # held-out examples


@dataclass(frozen=True)
class Standings:
    """How a search stands, as its events so far tell."""

    plan: events.SearchPlanned | None = None
    losses: dict[float, dict[int, float]] = field(default_factory=dict)
    """The held-out loss of each rate, by update."""
    dropped: dict[float, events.TrialDropped] = field(default_factory=dict)
    choice: events.RateChosen | None = None
    spent_s: float = 0

    @classmethod
    def of(cls, run: Run) -> Self:
        standings = cls()
        for event in run.event_log.of(events.SearchEvent):
            standings = standings.after(event)
        return standings

    def after(self, event: events.SearchEvent) -> Self:
        """Return the standings with the search's next event taken into account."""
        standings = replace(self, spent_s=max(self.spent_s, event.spent_s))
        match event:
            case events.SearchPlanned():
                return replace(standings, plan=event)
            case events.TrialTested() if event.loss is not None:
                tested = self.losses.get(event.lr, {}) | {event.step: event.loss}
                return replace(standings, losses=self.losses | {event.lr: tested})
            case events.TrialDropped():
                return replace(standings, dropped=self.dropped | {event.lr: event})
            case events.RateChosen():
                return replace(standings, choice=event)
        return standings

    def reached(self, rate: float) -> int:
        """Return the last update at which a rate was tested, or 0."""
        return max(self.losses.get(rate, {}), default=0)

    @property
    def ranking(self) -> list[float]:
        """The rates that are still in, the best first. Losses are compared only at the same update."""
        rates = [rate for rate in (self.plan.rates if self.plan else ()) if rate not in self.dropped]
        return sorted(
            rates, key=lambda rate: (-self.reached(rate), self.losses.get(rate, {}).get(self.reached(rate)) or 0)
        )

    @property
    def leader(self) -> float | None:
        """The best rate so far, once one has been tested."""
        return next((rate for rate in self.ranking if self.reached(rate)), None)

    def verdict_on(self, rate: float) -> str:
        """Say how the leading rate compares with the others, and with the one that the run would have had."""
        assert self.plan
        usual, tried = self.plan.rates[0], len(self.losses.keys() | self.dropped.keys())
        verdict = f"Of {tried} learning rates, {rate:g} did best" if tried > 1 else f"Only the rate {rate:g} was tried"
        if rate == usual:
            verdict += ", and that is the one that the run would have had anyway."
        elif step := min(self.reached(rate), self.reached(usual)):
            losses = [self.losses[each][step] for each in (rate, usual)]
            verdict += f". After {step:,} updates its held-out loss was {losses[0]:.3f}, against {losses[1]:.3f} with "
            verdict += f"{usual:g}, which the run would have had."
        else:
            verdict += f". With {usual:g}, which the run would have had, the loss rose."
        if tried == len(self.plan.rates) and rate in (min(self.plan.rates), max(self.plan.rates)) and rate != usual:
            beyond = "higher" if rate > usual else "lower"
            verdict += f" No {beyond} one was tried. To try some, search again with it as the learning rate."
        if self.plan.held_out < _FEWEST_FOR_A_FIRM_CHOICE:
            verdict += f" With only {self.plan.held_out} held out, the choice is rough."
        return verdict


def trial_of(run: Run, plan: events.SearchPlanned, rate: float) -> Run:
    """Return the folder of a rate's trial, which need not exist. Its name is short, for Windows' limit on paths."""
    return Run(run.trials_folder / str(plan.rates.index(rate) + 1))


def discard(trial: Run) -> None:
    """Delete a trial's folder. What cannot go now goes with the other trials."""
    shutil.rmtree(trial.folder, ignore_errors=True)


def discard_trials(run: Run) -> None:
    shutil.rmtree(run.trials_folder, ignore_errors=True)


def keep_the_leader(run: Run) -> None:
    """End the search of a run that has been stopped, with the best trial so far as what the run has learned."""
    standings = Standings.of(run)
    if not run.trials_folder.exists() or run.checkpoints.steps():
        return
    if standings.choice is None and standings.plan and (rate := standings.leader):
        message = f"The search was stopped early. {standings.verdict_on(rate)}"
        steps = standings.plan.steps
        run.event_log.append(events.RateChosen(lr=rate, steps=steps, message=message, spent_s=standings.spent_s))
    carry_on_with_choice(run)


def carry_on_with_choice(run: Run) -> None:
    """Make the chosen trial the run's own beginning, and delete the others.

    The run has begun once it has a checkpoint, so that moves last. After a crash before then, all of this is repeated.
    """
    standings = Standings.of(run)
    if choice := standings.choice:
        plan = standings.plan
        trial = trial_of(run, plan, choice.lr) if plan and choice.lr in plan.rates else None
        if (
            trial
            and trial.checkpoints.steps()
            and (run.folder / STORE).exists()
            and not (trial.folder / STORE).exists()
        ):
            rename(run.folder / STORE, trial.folder / STORE)  # undoes half a move, so that the checkpoint verifies
        state = trial.checkpoints.recover()[0] if trial else None
        _save_choice(run, standings, trained_s=state.seconds if state else 0)
        if trial and state and state.step:
            for event in trial.event_log.of(events.Event):
                if isinstance(event, events.Step | events.Evaluated) and event.step <= state.step:
                    run.event_log.append(event)
            run.event_log.append(events.Saving(step=state.step))
            if (trial.folder / STORE).exists():
                rename(trial.folder / STORE, run.folder / STORE)
            run.checkpoints.folder(state.step).parent.mkdir(exist_ok=True)
            for step in reversed(trial.checkpoints.steps()):
                rename(trial.checkpoints.folder(step), run.checkpoints.folder(step))
            run.event_log.append(events.Saved(step=state.step, seconds=0))
            run.checkpoints.publish(state.step)
    discard_trials(run)


def _save_choice(run: Run, standings: Standings, trained_s: float) -> None:
    """Give the run the chosen rate, the length that the trials were scheduled for, and the time that is left."""
    assert standings.choice
    settings, given, choice = run.settings, run.settings_as_given, standings.choice
    ending_s = 2 * standings.plan.evaluation_s if standings.plan else 0  # the last evaluation, and the test of recall
    left_s = allowed_seconds(given) - standings.spent_s - ending_s
    minutes = max(RULES["minutes"].low, (trained_s + left_s) / 60)  # a run counts its trial's time as its own
    run.save_settings(replace(settings, lr=choice.lr, steps=choice.steps or settings.steps, minutes=minutes))
