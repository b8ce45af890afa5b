"""How many cores a run takes when it is to keep the computer usable. This module needs no torch."""

import psutil
from trickletune.engine.hardware.target import Target
from trickletune.engine.settings import Settings

_USUAL_CORES = 4  # of a computer that is only described


def threads_that_leave_room(threads: int) -> int:
    """Return how many of the usual threads to use: all but a quarter, and at least one fewer."""
    return max(1, threads - max(1, threads // 4))


def slowdown(target: Target, settings: Settings) -> float:
    """Return how much longer training takes for the cores that it leaves alone. torch has a thread for each core."""
    if not settings.keep_usable or target.traits.is_gpu:
        return 1.0
    cores = _USUAL_CORES if settings.computer else psutil.cpu_count(logical=False) or 1
    return cores / threads_that_leave_room(cores)
