"""The window: a cache of weights, which says which of them are in memory now.

A unit is a set of weights that are loaded and freed together, as in FSDP: a decoder block, a range of the head's rows,
or an expert. A pass visits units 0 to N and then N to 0, which is the worst case for least-recently-used eviction. So a
fixed set stays resident, and a thread prefetches the others in the order that the pass announces.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from torch import Tensor
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.loaders import Load, Loader, MappingLoader, loader_for
from trickletune.engine.weights.checkpoint import Span


class Window:
    """Loads units as a pass needs them. Call `assign` and `arrange`, and then `hold` each unit inside `prefetching`."""

    _loader: Loader

    def __init__(self, device: Device, many_units: bool = False) -> None:
        """With `many_units`, resident units are copied, since each mapping would hold a file descriptor open."""
        self._device, self._many_units = device, many_units
        self._units: Sequence[Sequence[Span]] = []
        self._slots = 0
        self._reader = ThreadPoolExecutor(1, "trickletune-reader")
        self._upcoming: deque[int] = deque()
        self._loads: deque[tuple[int, Load, Future[None] | None]] = deque()
        self._held: dict[Span, Tensor] = {}
        self.waited_s = 0.0
        """How long computation has waited for the reader so far."""
        self.resident: dict[int, dict[Span, Tensor]] = {}

    def assign(self, units: Sequence[Sequence[Span]]) -> None:
        """Say where each unit's weights now lie, between passes. Call `arrange` next."""
        self._cancel_prefetching()
        unmoved = {unit for unit, (new, old) in enumerate(zip(units, self._units, strict=False)) if new == old}
        self.resident = {unit: tensors for unit, tensors in self.resident.items() if unit in unmoved}
        self._units = units

    def arrange(self, resident: Collection[int], prefetch: int, direct: bool) -> None:
        """Choose the resident units, between passes. What is no longer wanted is freed before anything new is read."""
        self._cancel_prefetching()
        self.resident = {unit: tensors for unit, tensors in self.resident.items() if unit in resident}
        self.resident |= {unit: {} for unit, spans in enumerate(self._units) if not spans}  # these are master weights
        self._slots, self._loader = 1 + prefetch, MappingLoader(self._device)  # this frees the old loader's buffers
        self._device.release_freed()
        streamed = [spans for unit, spans in enumerate(self._units) if spans and unit not in resident]
        self._loader = loader_for(self._device, self._slots, streamed, direct, self._many_units)
        for unit in sorted(set(resident) - self.resident.keys()):
            load = self._loader.start(self._units[unit], resident=True)
            load.read()
            self.resident[unit] = load.claim()
        self._device.note_mappings()

    @contextmanager
    def prefetching(self, order: Iterable[int], then: Sequence[int] = ()) -> Iterator[None]:
        """Announce the units that are about to be held, in order.

        `then` is a guess at what will be asked for next, so that prefetching carries on from the blocks to the head
        and into the backward pass. A wrong guess only wastes a read.
        """
        streamed = [unit for unit in order if unit not in self.resident]
        expected = [*(unit for unit, _, _ in self._loads), *self._upcoming]
        if then or expected[: len(streamed)] != streamed:
            self._cancel_prefetching()
            self._upcoming = deque([*streamed, *(unit for unit in then if unit not in self.resident)])
        try:
            self._prefetch()
            yield
        except BaseException:
            self._cancel_prefetching()
            raise

    @contextmanager
    def hold(self, unit: int) -> Iterator[None]:
        """Make a unit's tensors available to `fetch`, waiting for them if need be."""
        if self._device.neighbours:
            self._device.neighbours.watch()
        if unit in self.resident:
            self._held = self.resident[unit]
        else:
            expected, load, reading = self._loads[0]
            if unit != expected:
                raise RuntimeError(f"Unit {unit} was asked for, but the next in order is {expected}.")
            started = time.perf_counter()
            if reading:
                reading.result()
            else:  # without prefetching, a thread would only add two handovers
                load.read()
            self.waited_s += time.perf_counter() - started
            self._held = load.claim()
        try:
            yield
        finally:
            self._held = {}
        if unit not in self.resident:
            self._loads.popleft()[1].release()
            self._prefetch()

    def holds(self, span: Span) -> bool:
        return span in self._held

    def fetch(self, span: Span) -> Tensor:
        """Return a tensor of the unit that is being held. It must not outlive the hold."""
        return self._held[span]

    def _prefetch(self) -> None:
        while self._upcoming and len(self._loads) < self._slots:
            unit = self._upcoming.popleft()
            load = self._loader.start(self._units[unit], resident=False)
            self._loads.append((unit, load, self._reader.submit(load.read) if self._slots > 1 else None))

    def _cancel_prefetching(self) -> None:
        self._upcoming.clear()
        while self._loads:
            _, load, reading = self._loads.popleft()
            if reading:
                wait([reading])
            load.release()


def spread(count: int, total: int) -> set[int]:
    """Choose `count` of `total` blocks, evenly spaced, so that every read has some computation to hide behind."""
    return {index * total // count for index in range(count)}
