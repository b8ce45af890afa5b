"""Sums up a run's loss curves in a word."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.events import Evaluated, Step

Trend = Literal["too early", "learning", "levelled off", "memorising", "diverging"]

_FEWEST_UPDATES = 8
_NOTICEABLE = 0.02  # of the loss


def trend_of(steps: Sequence[Step], evaluations: Sequence[Evaluated]) -> Trend:
    """Judge a run by its losses or, if it learns from rewards, by those. GRPO's own loss stays near zero."""
    if rewards := [step.reward for step in steps if step.reward is not None]:
        return _judge_rewards(np.array(rewards))
    return judge([step.loss for step in steps], [(each.step, each.loss) for each in evaluations])


def _judge_rewards(rewards: NDArray[np.float64]) -> Trend:
    if len(rewards) < _FEWEST_UPDATES:
        return "too early"
    quarter = len(rewards) // 4
    first, previous, latest = (
        part.mean() for part in (rewards[:quarter], rewards[-2 * quarter : -quarter], rewards[-quarter:])
    )
    noise = 2 * float(np.diff(rewards).std()) / quarter**0.5
    if latest < first - 2 * noise:
        return "diverging"
    is_rising = latest > previous + noise or (len(rewards) < 4 * _FEWEST_UPDATES and latest > first + noise)
    return "learning" if is_rising else "levelled off"


def judge(losses: Sequence[float | None], evals: Sequence[tuple[int, float | None]]) -> Trend:
    """Judge the run from each update's training loss and from the held-out loss by step.

    None stands for a loss that was not finite.
    """
    values = np.array([loss for loss in losses if loss is not None])
    if list(losses[-2:]) == [None, None]:
        return "diverging"
    if len(values) < _FEWEST_UPDATES:
        return "too early"
    held_out = [(step, loss) for step, loss in evals if loss is not None]
    quarter = len(values) // 4
    first, previous, latest = (
        part.mean() for part in (values[:quarter], values[-2 * quarter : -quarter], values[-quarter:])
    )
    noise = 2 * float(values[-2 * quarter :].std()) * (2 / quarter) ** 0.5  # batches differ even if nothing is learned
    if latest > 1.3 * first + min(noise, first):
        return "diverging"
    if len(held_out) >= 2:
        now, best = held_out[-1][1], min(loss for _, loss in held_out)
        if now > best * (1 + 2 * _NOTICEABLE):
            return "memorising" if latest < first else "diverging"
        earlier = [loss for step, loss in held_out if step <= 0.75 * held_out[-1][0]] or [held_out[0][1]]
        return "learning" if now < earlier[-1] * (1 - _NOTICEABLE) else "levelled off"
    falling = latest < previous * (1 - _NOTICEABLE) or len(values) < 4 * _FEWEST_UPDATES
    return "learning" if falling and latest < first else "levelled off"
