"""Sizes the search for a learning rate, so that the trials and the rest of the run fit the time that the user gave.

The search is successive halving (Jamieson and Talwalkar, 2016). Each rate gets a *trial*, which is the beginning of the
real run, on its schedule. After each *round* the worse half is dropped, and the rest train twice as far. The winner's
trial becomes the run, so only the losers' updates are extra work.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.planning.plan import Plan
from trickletune.engine.settings import Settings
from trickletune.engine.units import duration_text

START_UP_S = 8
"""What a worker takes to import its libraries and open a model."""
EVALUATION_TIME_FACTOR = 1.1
"""How much the evaluations between updates lengthen training."""
RATE_RATIO = 2.5
"""The ratio between neighbouring rates."""
_SPARE_TIME_FACTOR = 1.05  # since a pace that was measured on a few updates is not exact
_MOST_OVERHEAD = 0.25  # the share of the time that the wide search may spend between its trials' updates
_SHORTEST_CHANGEOVER_S = 1.0


class _Design(NamedTuple):
    """A way to search. Its first round is just longer than the usual warm-up, so that each rate reaches its peak."""

    powers: tuple[int, ...]
    """Each rate is the usual one times `RATE_RATIO` to such a power. The likeliest come first."""
    rounds: int
    first_round_share: float
    fewest_in_first_round: int
    fewest_updates: int


_WIDE = _Design((0, 1, -1, 2, -2), rounds=3, first_round_share=1 / 16, fewest_in_first_round=4, fewest_updates=48)
_NARROW = _Design((0, 1, -1), rounds=2, first_round_share=1 / 8, fewest_in_first_round=3, fewest_updates=16)
MOST_TRIALS = len(_WIDE.powers)


@dataclass(frozen=True)
class Pace:
    """How long the parts of a search take, in seconds."""

    update_s: float
    changeover_s: float
    """Opening the model for a trial's round, and saving and evaluating it afterwards."""


@dataclass(frozen=True)
class SearchPlan:
    """Which rates are tried and how far, and the length of the run that they are the beginning of."""

    rates: tuple[float, ...]
    rounds: tuple[int, ...]
    """The update at which each round ends."""
    steps: int

    def trials_in(self, round_index: int) -> int:
        """Return how many rates take part in a round, counting from 0. After the last round, that is one."""
        return math.ceil(len(self.rates) / (1 << round_index))

    @property
    def trial_updates(self) -> int:
        """The updates of all the trials together."""
        spans = pairwise((0, *self.rounds))
        return sum(self.trials_in(index) * (end - start) for index, (start, end) in enumerate(spans))

    @property
    def changeovers(self) -> int:
        """How often the model is opened and evaluated: for each round of each trial, and for the rest of the run."""
        return sum(map(self.trials_in, range(len(self.rounds) + 1)))

    def seconds(self, pace: Pace) -> float:
        """Return the time of the trials and of the rest of the run."""
        trials_s = self.trial_updates * pace.update_s
        rest_s = (self.steps - self.rounds[-1]) * pace.update_s * EVALUATION_TIME_FACTOR
        return trials_s + rest_s + self.changeovers * pace.changeover_s


def _sized(design: _Design, usual_rate: float, steps: int) -> SearchPlan:
    rates = (usual_rate if not power else float(f"{usual_rate * RATE_RATIO**power:.2g}") for power in design.powers)
    first = max(design.fewest_in_first_round, math.ceil(steps * design.first_round_share))
    rounds = tuple(first << index for index in range(design.rounds))
    return SearchPlan(tuple(rate for rate in rates if rate <= 1), rounds, steps)


def fit_search(usual_rate: float, updates: int, pace: Pace, seconds: float) -> SearchPlan | None:
    """Return the search for the longest run, of so many updates at most, that fits the time. None fits too little."""
    for design in (_WIDE, _NARROW):
        most = min(updates, int(max(0, seconds) / max(pace.update_s, 1e-6)))
        plans = (_sized(design, usual_rate, steps) for steps in range(most, design.fewest_updates - 1, -1))
        plan = next((plan for plan in plans if plan.seconds(pace) * _SPARE_TIME_FACTOR <= seconds), None)
        if plan and (design is _NARROW or plan.changeovers * pace.changeover_s <= _MOST_OVERHEAD * seconds):
            return plan
    return None


def unhurried_seconds(updates: int, update_s: float) -> float:
    """Return the time that a run of so many updates takes with its search, if no limit on time shortens it."""
    design = _WIDE if updates >= _WIDE.fewest_updates else _NARROW
    return _sized(design, 0, max(updates, design.fewest_updates)).seconds(_guessed_pace(update_s))


def least_seconds(pace: Pace) -> float:
    """Return the time of the smallest search, with its run."""
    return _sized(_NARROW, 0, _NARROW.fewest_updates).seconds(pace) * _SPARE_TIME_FACTOR


def _guessed_pace(update_s: float) -> Pace:
    return Pace(update_s, _SHORTEST_CHANGEOVER_S + update_s)


def allowed_seconds(settings: Settings) -> float:
    """Return the time that a run with a search has in all."""
    return 60 * min(settings.search_minutes or math.inf, settings.minutes or math.inf)


def search_obstacle(plan: Plan, lengths: NDArray[np.int64] | None, has_held_out: bool) -> str | None:
    """Say why a new run that is to find good settings cannot, if that is known before it starts."""
    settings, otherwise = plan.settings, "or train without Find good settings (search-minutes)"
    if not settings.search_minutes or lengths is None:
        return None
    if settings.objective_traits.generates or settings.objective_traits.needs_reference_log_probs:
        return f"Find good settings is for the objectives sft and orpo. Choose one of those, {otherwise}."
    if not has_held_out:
        return (
            "Find good settings compares learning rates on held-out examples, and this run holds none out. That is "
            f"usual with few examples, or with facts. Set a share to hold out (holdout), add a test file, {otherwise}."
        )
    if settings.processes > 1:
        return f"Find good settings works in one process. Set processes to 1, {otherwise}."
    if plan.updates is not None and plan.updates < _NARROW.fewest_updates:
        return (
            f"Comparing learning rates needs a run of {_NARROW.fewest_updates} updates or more, and this one has "
            f"{plan.updates}. Choose a longer run, such as Balanced, {otherwise}."
        )
    if plan.tokens_per_s and settings.batch:
        needed_s = START_UP_S + least_seconds(_guessed_pace(settings.batch * float(lengths.mean()) / plan.tokens_per_s))
        if needed_s > (allowed_s := allowed_seconds(settings)):
            return (
                f"{duration_text(allowed_s)} is too little time to compare learning rates on this computer. Allow "
                f"{duration_text(60 * math.ceil(1.25 * needed_s / 60))} or more, {otherwise}."
            )
    return None
