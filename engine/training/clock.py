"""A clock that stands still while the process does: when the computer sleeps, or the worker is suspended.

No system clock does that everywhere, so a thread takes the time often, and counts any long gap as a suspension.
"""

import threading
import time
from typing import Self

_TICK_S = 0.25
_LONGEST_GAP_S = 3.0


def _both_clocks() -> tuple[float, float]:
    """Read the precise clock, and the time of day, which alone goes on through a sleep on every system."""
    return time.perf_counter(), time.time()


class AwakeClock:
    """Counts the seconds for which the process has been running inside `with` blocks."""

    def __init__(self) -> None:
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._awake_s, self._looked_at = 0.0, _both_clocks()
        self.suspended_s = 0.0
        """The time for which the process has been suspended, as of the last `now()`."""

    def __enter__(self) -> Self:
        self._closed = threading.Event()
        threading.Thread(target=self._tick, args=(self._closed,), name="trickletune-clock", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()

    def _tick(self, closed: threading.Event) -> None:
        while not closed.wait(_TICK_S):
            self.now()

    def now(self) -> float:
        with self._lock:
            before, self._looked_at = self._looked_at, _both_clocks()
            gap, by_the_wall = (now - then for now, then in zip(self._looked_at, before, strict=True))
            if max(gap, by_the_wall) > _LONGEST_GAP_S:
                self.suspended_s += max(gap, by_the_wall)
                gap = min(gap, _TICK_S)
            self._awake_s += gap
            return self._awake_s
