"""What the simulated GPU keeps account of: its memory, its time, its compiled graphs and the order of its streams.

Every operation really finishes at once. Races are found all the same, with vector clocks: an operation that touches
memory must be known to come after the earlier ones that touched it, through its stream, an event or a wait on the host.
"""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from tests.support.simulated.profiles import own_profile

_GRANULE_BYTES = 512  # CUDA's allocator rounds up to this


class Stream:
    """Poses as `torch.cuda.Stream`. `seen` has the latest operation of each stream that its next one follows."""

    all: ClassVar = weakref.WeakSet()

    def __init__(self, device=None):
        self.seen = Counter()
        self.all.add(self)

    def record_event(self):
        with gpu.lock:
            return Event(self.seen | gpu.seen_by_host)

    def wait_event(self, event):
        with gpu.lock:
            self.seen |= event.seen


@dataclass
class Event:
    seen: Counter

    def synchronize(self):
        with gpu.lock:
            gpu.seen_by_host |= self.seen


@dataclass
class _Accesses:
    """The latest write to some memory, and the latest reads of it, as each stream's count of operations."""

    written: Counter = field(default_factory=Counter)
    read: Counter = field(default_factory=Counter)


class Gpu:
    def __init__(self, profile):
        self.profile, self.lock = profile, threading.RLock()
        self.total = self.limit = int(profile.memory_gib * 2**30)
        self.others = int(profile.others_gib * 2**30)
        self.allocated = self.peak = 0
        self.busy_s = 0.0
        """The simulated time that its operations have taken. `time.perf_counter` includes it."""
        self.graphs = set()
        """On MPS, each combination of an operator and shapes for which a graph has been compiled."""
        self.default_stream, self.seen_by_host = Stream(), Counter()
        self.thread = threading.local()
        self.pinned = weakref.WeakKeyDictionary()
        """For each pinned storage of the host, the event that follows the latest copy from it."""
        self._storages = weakref.WeakKeyDictionary()

    @property
    def stream(self):
        return getattr(self.thread, "stream", self.default_stream)

    def allocate(self, storage):
        """Charge for a storage unless it is known already. Earlier work on this stream may still use its memory."""
        with self.lock:
            if storage in self._storages:
                return
            size = -(-storage.nbytes() // _GRANULE_BYTES) * _GRANULE_BYTES
            # Windows' driver pages other programs out, or spills into RAM, and so never refuses on their account.
            room = self.limit if self.profile.windows else min(self.limit, self.total - self.others)
            if self.allocated + size > room:
                if self.profile.build == "mps":
                    raise RuntimeError(f"MPS backend out of memory. Tried to allocate {size} bytes.")
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
            self._storages[storage] = _Accesses(Counter({self.stream: self.stream.seen[self.stream]}))
            weakref.finalize(storage, self._free, size).atexit = False

    def _free(self, size):
        with self.lock:
            self.allocated -= size

    def launch(self, name, reads, writes):
        """Queue an operation on the current stream, and raise if it could overlap another stream's use of a storage."""
        with self.lock:
            stream = self.stream
            stream.seen |= self.seen_by_host
            stream.seen[stream] += 1
            for storages, is_write in ((reads, False), (writes, True)):
                for accesses in map(self._storages.__getitem__, storages):
                    if not (accesses.written | accesses.read if is_write else accesses.written) <= stream.seen:
                        raise AssertionError(f"{name} races with another stream, for whose work it has not waited.")
                    (accesses.written if is_write else accesses.read)[stream] = stream.seen[stream]

    def copy_from_pinned(self, storage):
        """Note a copy that the host does not wait for. The host has just refilled the storage that it reads."""
        with self.lock:
            if (earlier := self.pinned[storage]) and not earlier.seen <= self.seen_by_host:
                raise AssertionError("A pinned buffer was refilled while a copy from it may have been in flight.")
            self.pinned[storage] = self.stream.record_event()


gpu = Gpu(own_profile())
