"""Searches for the fastest layout that stays within a memory budget.

The search has three steps. It finds a starting layout that fits, with every block streamed and recomputed. It then
tries several sizes of pass, and fills the memory that each leaves over with resident blocks and with blocks that skip
recomputation. Of those candidates it takes the one that the time model finds fastest.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.layout import EarlierSizes, Layout, Offload
from trickletune.engine.planning.memory import host_bytes, peak_bytes
from trickletune.engine.planning.objective_time import whole_update_seconds
from trickletune.engine.planning.speed import exceeds_page_cache
from trickletune.engine.planning.workload import Workload
from trickletune.engine.settings import Settings

_HOST_SHARE = 0.8  # of the free RAM, which a run on a GPU may use besides its budget
_PASS_SIZES_TRIED = 7
_MOST_ROWS_ON_A_CPU = 128  # with more, a step's time is all arithmetic, and only grows with them
_MOST_ROWS_ON_A_GPU = 256

_Adjustable = Literal["resident", "no_recompute", "pass_tokens", "micro_tokens", "rows"]


def soft_limit(budget: int, target: Target) -> int:
    """Return how much of the budget may be spent on speed. Only what a run cannot do without may go above this."""
    return int(budget * target.traits.spending_share)


@dataclass(frozen=True)
class Fitter:
    """Chooses layouts for one workload on one device. The planner uses it before a run, and the autotuner during it."""

    settings: Settings
    work: Workload
    target: Target
    earlier_pass_size: EarlierSizes | None = None
    """Keeping a resumed run's sizes keeps its losses bit for bit."""

    def peak(self, layout: Layout) -> int:
        return peak_bytes(self.work, layout, self.target)

    def seconds(self, layout: Layout) -> float:
        """Return an update's time at typical rates, so that a layout does not depend on what a speed test found."""
        return whole_update_seconds(self.settings, self.work, layout, self.target, self.target.traits.typical_rates)

    def fits(self, layout: Layout, limit: int) -> bool:
        return self.fits_host(layout) and self.peak(layout) <= limit

    def fits_host(self, layout: Layout) -> bool:
        """Return whether there is enough RAM for what a GPU with its own memory leaves on the host."""
        if not self.target.traits.has_own_memory:
            return True
        return host_bytes(self.work, layout, self.target) <= self.target.host_free_bytes * _HOST_SHARE

    def starting_layout(self, budget: int) -> Layout | None:
        """Return the most desirable starting layout that fits, or None if the run cannot fit at all."""
        return next((layout for layout in self._starting_layouts() if self.fits(layout, budget)), None)

    def leanest(self) -> Layout:
        """Return the layout that needs the least memory, preferring one whose share of RAM fits."""
        return min(self._starting_layouts(), key=lambda layout: (not self.fits_host(layout), self.peak(layout)))

    def best(self, budget: int, soft_budget: int) -> Layout | None:
        """Return the fastest layout within `budget` whose optional memory stays within `soft_budget`, or None."""
        start = self.starting_layout(budget)
        if start is None:
            return None
        if earlier := self._with_earlier_pass_size(start, budget, soft_budget):
            return self.use_spare_memory(earlier, soft_budget)
        for each in self._and_offloaded(start):
            sized = [layout for layout in self._pass_sizes(each, soft_budget) if self.fits(layout, soft_budget)]
            if sized:
                break
        candidates = [self._with_most_rows(layout, soft_budget) for layout in (start, *sized)]
        return min((self.use_spare_memory(layout, soft_budget) for layout in candidates), key=self.seconds)

    def _with_most_rows(self, layout: Layout, limit: int) -> Layout:
        """In a run that generates, let as many of an update's replies grow at once as fit."""
        if not self.work.rollouts:
            return layout
        return self._increase(layout, "rows", min(self.work.rollouts.examples, self._most_rows), limit)

    @property
    def _most_rows(self) -> int:
        return _MOST_ROWS_ON_A_CPU if self.target.traits.is_cpu else _MOST_ROWS_ON_A_GPU

    def _and_offloaded(self, start: Layout) -> list[Layout]:
        """Return the starting layout, and then on a CPU the same with its block inputs in a scratch file.

        A start that barely fits leaves no room for the heap to reuse memory, and page faults cost more than the file.
        """
        can_offload = self.target.traits.is_cpu and start.offload == "device"
        return [start, replace(start, offload="disk")] if can_offload else [start]

    def _with_earlier_pass_size(self, start: Layout, budget: int, soft_budget: int) -> Layout | None:
        """Return a layout with the earlier `earlier_pass_size`, if there is one and it fits."""
        if not self.earlier_pass_size:
            return None
        pass_tokens, micro_tokens, rows = self.earlier_pass_size
        as_before = replace(start, pass_tokens=pass_tokens, micro_tokens=micro_tokens)
        if self.work.rollouts:
            as_before = replace(as_before, rows=rows)
        reusing_the_heap = [next(self._pass_sizes(each, soft_budget)) for each in self._and_offloaded(start)]
        for example in (*reusing_the_heap, start):
            layout = replace(as_before, reuse=example.reuse, prefetch=example.prefetch, offload=example.offload)
            if self.fits(layout, budget):
                return layout
        return None

    def without_optional_memory(self, layout: Layout) -> Layout:
        """Undo `use_spare_memory`, so that every block is recomputed, and streamed if it may be."""
        return replace(layout, no_recompute=0, resident=self._fixed_window or 0, head_resident=False)

    def use_spare_memory(self, layout: Layout, limit: int) -> Layout:
        """Spend memory up to `limit` on resident blocks and on skipping recomputation, whichever first is faster.

        Neither changes any bit of a result, so the autotuner may call this in the middle of a run.
        """
        layers = self.work.shape.layers
        fields: list[_Adjustable] = []
        if "train" in self.work.phases:
            fields.append("no_recompute")
        if self._fixed_window is None:
            fields.append("resident")
        options = []
        for order in (fields, fields[::-1]):
            option = self.without_optional_memory(layout)
            for field in order:
                option = self._increase(option, field, layers, limit)
            with_head = replace(option, head_resident=True)
            options.append(with_head if option.resident == layers and self.fits(with_head, limit) else option)
        fastest = min(options, key=self.seconds)
        direct = self.target.traits.is_cpu and exceeds_page_cache(self.work, fastest, self.target)
        return replace(fastest, direct=direct)

    @property
    def _fixed_window(self) -> int | None:
        """The number of resident blocks, if that is not the planner's to choose."""
        window = self.settings.window
        if not self.work.sizes.block:  # every block is being trained, so none can be streamed
            return self.work.shape.layers
        return min(int(window), self.work.shape.layers) if window.isdecimal() else None

    def _pass_sizes(self, start: Layout, limit: int) -> Iterator[Layout]:
        """Yield layouts with several sizes of pass, the longest first, each with the largest micro-batch that helps.

        Longer passes read the weights less often. Shorter ones leave room to skip recomputation.
        """
        work, traits = self.work, self.target.traits
        micro_tokens = traits.micro_tokens
        # A shared prefix is computed, and an expert is read, once for each micro-batch, so larger ones save more.
        has_long_prefix = work.typical is not None and work.typical.shared_prefix * 4 > work.typical.length
        if has_long_prefix or work.shape.has_experts:
            micro_tokens *= 4
        shortest = replace(start, pass_tokens=work.longest, micro_tokens=micro_tokens, reuse=traits.is_cpu)
        if traits.is_cpu and not exceeds_page_cache(work, start, self.target):
            shortest = replace(shortest, prefetch=0)  # mapping cached pages is too quick to be worth a second slot

        # Try a geometric series from one example to the whole update, and the longest that fit at either extreme.
        ratio = work.update_tokens / work.longest
        sizes = {round(work.longest * ratio ** (step / (_PASS_SIZES_TRIED - 1))) for step in range(_PASS_SIZES_TRIED)}
        for no_recompute in (0, work.shape.layers):
            extreme = replace(shortest, no_recompute=no_recompute)
            sizes.add(self._increase(extreme, "pass_tokens", work.update_tokens, limit).pass_tokens)
        for tokens in sorted(sizes, reverse=True):
            layout = replace(shortest, pass_tokens=tokens, micro_tokens=work.longest)
            yield self._increase(layout, "micro_tokens", min(tokens, micro_tokens), limit)

    def _starting_layouts(self) -> Iterator[Layout]:
        """Yield lean layouts, the most desirable first. 8-bit AdamW comes last because it changes the result."""
        settings, work, traits, dtype = self.settings, self.work, self.target.traits, self._dtype
        worthwhile_pass = max(work.longest, min(work.update_tokens, traits.worthwhile_pass_tokens))
        prefetch_and_pass = ((1, worthwhile_pass), (1, work.longest), (0, work.longest))
        offloads: list[Offload] = ["device", "host", "disk"] if traits.has_own_memory else ["device", "disk"]
        uses_onednn = settings.matmul == "onednn" and traits.is_cpu and dtype == "fp32"
        for optimizer in ("adamw", "adamw8bit") if settings.optimizer == "auto" else (settings.optimizer,):
            choices = product(prefetch_and_pass, self._optimizer_places(optimizer), offloads)
            for (prefetch, pass_tokens), optimizer_on, offload in choices:
                yield Layout(
                    dtype=dtype,
                    resident=self._fixed_window or 0,
                    prefetch=prefetch,
                    micro_tokens=work.longest,
                    pass_tokens=pass_tokens,
                    rows=1 if work.rollouts else Layout.rows,
                    offload=offload,
                    tile_weights=traits.tile_weights,
                    matmul="onednn" if uses_onednn else "blas",
                    optimizer=optimizer,
                    optimizer_on=optimizer_on,
                )

    @property
    def _dtype(self) -> str:
        """The user's number format, or else the device's fastest one that does not overflow with this model."""
        if self.settings.float_dtype != "auto":
            return self.settings.float_dtype
        if self.target.fast_dtype == "fp16" and self.work.shape.family.overflows_fp16:
            return "fp32"
        return self.target.fast_dtype

    def _optimizer_places(self, optimizer: str) -> list[str]:
        """Return where the optimizer may run, the fastest first."""
        traits = self.target.traits
        if optimizer == "adamw8bit" and not traits.has_8bit_optimizer:
            return ["host"]
        if traits.is_gpu and self.settings.optimizer_on != "auto":
            return [self.settings.optimizer_on]
        return ["device", "host"] if traits.has_own_memory else ["device"]

    def _increase(self, layout: Layout, field: _Adjustable, maximum: int, limit: int) -> Layout:
        """Raise one field of the layout as far as it fits, by bisection."""

        def with_value(value: int) -> Layout:
            return replace(layout, **{field: value})  # type: ignore[arg-type]

        values = range(getattr(layout, field) + 1, maximum + 1)
        # The maximum may fit where a smaller value does not: with every block resident, no streaming slots are needed.
        if values and self.fits(with_value(maximum), limit):
            return with_value(maximum)
        fitting = bisect_left(values, True, key=lambda value: not self.fits(with_value(value), limit))
        return with_value(values[fitting - 1]) if fitting else layout
