"""When a run ends: at whichever of its limits on epochs, updates, tokens and time comes first."""

import datetime
import math
import time

import numpy as np
from numpy.typing import NDArray

from engine.data.order import Order, total_updates
from engine.settings import Settings, clock_time


def planned_updates(settings: Settings, order: Order, lengths: NDArray[np.int64]) -> int:
    """By every limit that can be known beforehand."""
    assert settings.batch
    limits = [settings.steps]
    if settings.max_tokens:
        seen = 0
        for done, indices in enumerate(order.updates(settings.batch)):
            seen += int(lengths[indices].sum())
            if seen > settings.max_tokens or done == settings.steps:
                limits.append(max(1, done))
                break
    return total_updates(order.epoch_samples, settings.batch, settings.epochs, min(filter(None, limits), default=None))


def deadline(settings: Settings, spent_s: float, now: datetime.datetime) -> float | None:
    """The moment to be done by, as a timestamp. `spent_s` is the training time before this start."""
    moments = []
    if settings.minutes:
        moments.append(now.timestamp() + settings.minutes * 60 - spent_s)
    if settings.stop_by:
        moment = datetime.datetime.combine(now.date(), clock_time(settings.stop_by))
        moments.append((moment + datetime.timedelta(days=moment <= now)).timestamp())
    return min(moments, default=None)


def fitted_total(planned: int, step: int, until: float | None, update_s: float, reserve_s: float) -> int:
    """The run's length at the present pace. The schedule uses it, so the rate still falls to nothing at the end."""
    if until is None:
        return planned
    return min(planned, step + max(0, math.floor((until - time.time() - reserve_s) / update_s)))
