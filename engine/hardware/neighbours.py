"""Notices other programs that want the processor's cores, and stops torch's threads from spinning while they do.

Between operations, OpenMP's threads spin for some milliseconds, which makes the next operation start at once. When a
thread has to share its core, though, the others spin away their time while they wait for it, and it uses up its own
share of the core in spinning. Two threads are then several times slower than one. Threads that sleep lose none of that.
The number of threads stays as it is, so every sum keeps its order, and no bit of a result changes.
"""

import ctypes
import os
import threading
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_LOOK_EVERY_S = 0.25
_SHORT_OF_CORES = 0.25  # when the others and torch's threads together want this many more than there are
_QUIET_FOR_S = 3.0  # before the threads spin again


class Waiting:
    """How the threads wait. This base is for a build of torch whose runtime offers no choice."""

    def sleep(self) -> None:
        """Have idle threads sleep at once."""

    def spin(self) -> None:
        """Undo `sleep`."""


class _KmpWaiting(Waiting):
    """Intel's and LLVM's OpenMP, which torch uses on Windows and macOS, have a call for it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._usual_ms = library, library.kmp_get_blocktime()

    def sleep(self) -> None:
        self._library.kmp_set_blocktime(0)

    def spin(self) -> None:
        self._library.kmp_set_blocktime(self._usual_ms)


class _GnuWaiting(Waiting):
    """GNU's OpenMP has no such call, but hardly spins while it has more threads than CPUs (see GOMP_SPINCOUNT).

    So another thread starts a team of that many, which then sleep until that thread ends.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._release = library, threading.Event()

    def sleep(self) -> None:
        self._release = threading.Event()
        threading.Thread(target=self._hold_a_team, args=[self._release], name="trickletune-idle", daemon=True).start()

    def spin(self) -> None:
        self._release.set()

    def _hold_a_team(self, release: threading.Event) -> None:
        do_nothing = ctypes.CDLL(None).free  # which each member calls with a null pointer
        self._library.GOMP_parallel(do_nothing, None, (os.cpu_count() or 1) + 1, 0)
        release.wait()


def openmp_waiting() -> Waiting:
    """Return the control for the OpenMP runtime that torch comes with."""
    folder = Path(torch.__file__).parent / "lib"
    for pattern, kind in (("libiomp5md.dll", _KmpWaiting), ("libomp.dylib", _KmpWaiting), ("libgomp*", _GnuWaiting)):
        for path in folder.glob(pattern):
            return kind(ctypes.CDLL(str(path)))
    return Waiting()


class Usage(NamedTuple):
    """A moment's counters, for the CPUs that this process may use."""

    at: float
    cpus: int
    others_s: float
    """The CPU time that all other programs have had."""


def read_usage() -> Usage:
    process, by_cpu = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None  # macOS has no affinity
    times = [each for number, each in enumerate(by_cpu) if not allowed or number in allowed]
    busy_s = sum(each.user + each.system + getattr(each, "nice", 0) for each in times)
    return Usage(time.monotonic(), len(times), busy_s - time.process_time())


class Neighbours:
    """Switches between spinning and sleeping. Call `watch` often, from the thread that computes."""

    def __init__(self, waiting: Waiting, usage: Usage) -> None:
        self._waiting, self._last, self._crowded_at = waiting, usage, usage.at
        self.is_crowded = False

    def watch(self) -> None:
        if time.monotonic() - self._last.at >= _LOOK_EVERY_S:
            self.observe(read_usage(), torch.get_num_threads())

    def observe(self, usage: Usage, threads: int) -> None:
        """Learn how many cores the other programs have used since the last look."""
        others = (usage.others_s - self._last.others_s) / (usage.at - self._last.at)
        self._last = usage
        if threads > 1 and others + threads - usage.cpus > _SHORT_OF_CORES:
            self._crowded_at = usage.at
            if not self.is_crowded:
                self.is_crowded = True
                self._waiting.sleep()
        elif self.is_crowded and usage.at - self._crowded_at >= _QUIET_FOR_S:
            self.is_crowded = False
            self._waiting.spin()


@cache
def neighbours() -> Neighbours:
    """Return the one watcher of this process, whose threads all its models share."""
    return Neighbours(openmp_waiting(), read_usage())
