"""When a run ends: at whichever of its limits on epochs, updates, tokens and time comes first."""

import datetime
import math
import time
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.order import Order, total_updates
from trickletune.engine.settings import Settings, clock_time
from trickletune.engine.training.clock import AwakeClock

_UPDATES_COUNTED_ONE_BY_ONE = 5000


def planned_updates(settings: Settings, order: Order, lengths: NDArray[np.int64]) -> int:
    """Return the run's length by every limit that can be known beforehand."""
    assert settings.batch
    if not settings.max_tokens:
        return total_updates(order.epoch_samples, settings.batch, settings.epochs, settings.steps)
    # No update is empty, so `max_tokens` is itself a bound on the number of updates.
    most = total_updates(order.epoch_samples, settings.batch, settings.epochs, settings.steps or settings.max_tokens)
    return max(1, min(most, _updates_within_tokens(settings, order, lengths, most)))


def _updates_within_tokens(settings: Settings, order: Order, lengths: NDArray[np.int64], most: int) -> int:
    """Count the updates that fit in `max_tokens`, an epoch at a time, and give up once there are `most`.

    Far into a run, the remaining whole epochs are taken to have as many tokens as the last. That is exact unless
    sources are mixed by shares, and it keeps the count quick however large the limit is.
    """
    assert settings.batch and settings.max_tokens
    per_epoch = math.ceil(order.epoch_samples / settings.batch)
    done, tokens_left = 0, settings.max_tokens
    while done < most:
        position = settings.skip_updates + done
        count = min(per_epoch - position % per_epoch, most - done)
        updates = islice(order.updates(settings.batch, position), count)
        seen = np.cumsum([lengths[indices].sum() for indices in updates])
        tokens = int(seen[-1])
        if tokens > tokens_left:
            return done + int(seen.searchsorted(tokens_left, side="right"))
        epochs = tokens_left // tokens if count == per_epoch and done >= _UPDATES_COUNTED_ONE_BY_ONE else 1
        done, tokens_left = done + epochs * count, tokens_left - epochs * tokens
    return done


def deadline(settings: Settings, now: datetime.datetime) -> float:
    """Return the timestamp that `stop_by` means for a run that begins `now`: the next time that the clock shows it."""
    if not settings.stop_by:
        return math.inf
    moment = datetime.datetime.combine(now.date(), clock_time(settings.stop_by))
    if moment <= now:
        moment += datetime.timedelta(days=1)
    return moment.timestamp()


class TimeLimit:
    """Shortens a run to fit `minutes` and `stop_by`, from the pace of its updates.

    The learning rate's schedule follows the fitted length, so the rate still decays fully before the end. Time for
    which the worker was suspended neither uses up `minutes` nor counts towards the pace.
    """

    def __init__(self, settings: Settings, until: float, step: int, spent_s: float, clock: AwakeClock) -> None:
        """Start counting just before an update, so that the evaluation before training is not taken for its pace.

        `step` and `spent_s` are the updates and the training time so far. A pause does not use up `minutes`.
        """
        self._allowed_s, self._until, self._clock = (settings.minutes or math.inf) * 60, until, clock
        self._first_step, self._earlier_s, self._started = step, spent_s, clock.now()
        self._suspended_s = clock.suspended_s

    @property
    def spent_s(self) -> float:
        """The time spent training, with the saves and evaluations between updates."""
        return self._earlier_s + self._clock.now() - self._started

    def slept_past_the_end(self) -> bool:
        """Return whether `stop_by` has passed in a suspension since this was last asked."""
        self._clock.now()
        suspended_before, self._suspended_s = self._suspended_s, self._clock.suspended_s
        return self._suspended_s > suspended_before and time.time() >= self._until

    def fitted_total(self, planned: int, step: int, evaluation_s: float) -> int:
        """Return the run's length after `step` updates. `stop_by` leaves time for the last evaluation."""
        spent_s = self.spent_s
        left_s = min(self._allowed_s - spent_s, self._until - time.time() - evaluation_s)
        update_s = (spent_s - self._earlier_s) / (step - self._first_step)
        if left_s == math.inf or not update_s:
            return planned
        return min(planned, step + max(0, math.floor(left_s / update_s)))
