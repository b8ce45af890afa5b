"""Turns the time of an update into the range of times that a whole run is likely to take."""

import math

from trickletune.engine.hardware.rates import Rates
from trickletune.engine.planning.arithmetic import MOST_CHECKED_TOKENS
from trickletune.engine.planning.search import EVALUATION_TIME_FACTOR, START_UP_S, allowed_seconds, unhurried_seconds
from trickletune.engine.planning.workload import Workload
from trickletune.engine.settings import Settings

# The lowest and the highest multiple of the estimated time that a run may take, by where the rates came from.
TIME_RANGES = {"data sheet": (0.7, 1.8), "speed test": (0.8, 1.25), "earlier runs": (0.85, 1.2)}
_INT8_CHECK_COST = 2.6  # in int8 updates of the same tokens: one of those, and an exact one


def run_seconds(
    settings: Settings, work: Workload, rates: Rates, update_s: float, updates: int, evaluates: bool
) -> tuple[float, float]:
    """Return the shortest and the longest time. It leaves out a download, and a copy that is made only once."""
    seconds, before_s = updates * update_s * (EVALUATION_TIME_FACTOR if evaluates else 1), float(START_UP_S)
    if work.int8 and work.typical:
        before_s += _INT8_CHECK_COST * update_s * min(1, MOST_CHECKED_TOKENS / work.typical.tokens)
    limit_s = (settings.minutes or math.inf) * 60
    if settings.search_minutes:  # whose limit includes the start
        seconds, limit_s = unhurried_seconds(updates, update_s), max(0, allowed_seconds(settings) - before_s)
    low, high = (before_s + min(limit_s, seconds * factor) for factor in TIME_RANGES[rates.source])
    return low, high
