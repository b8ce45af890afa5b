"""Chooses the layout for generation: how many replies grow at once, and what the rest of the budget is spent on.

One row is all that generation needs, so the number of prompts never decides whether it fits. Rows of the KV cache and
resident blocks then compete for the spare memory, and the time model says which mix is fastest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product, starmap

from trickletune.engine.data.packing import common_prefix_length
from trickletune.engine.hardware.computer import cpu_has_avx2
from trickletune.engine.hardware.rates import Rates
from trickletune.engine.planning.fitting import Fitter
from trickletune.engine.planning.generation_speed import generation_seconds, whole_job
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.speed import exceeds_page_cache

_SMALLEST_MICRO_BATCH = 64
_LONGEST_PASS = 8192  # tokens of prompts; a longer one would only keep the rows that are decoding waiting


@dataclass(frozen=True)
class GenerationFitter(Fitter):
    """Chooses layouts for a workload with `reply_tokens`."""

    def seconds(self, layout: Layout) -> float:
        return self.seconds_at(layout, self.target.traits.typical_rates)

    def seconds_at(self, layout: Layout, rates: Rates) -> float:
        """Return the time of all the replies, if each goes on to its limit."""
        return generation_seconds(self.work, layout, self.target, rates, whole_job(self.work, layout))

    def best(self, budget: int, soft_budget: int) -> Layout | None:
        start = self.starting_layout(budget)
        if start is None:
            return None
        fitting = [layout for layout in self._candidates(start, soft_budget) if self.fits(layout, soft_budget)]
        return min((self.use_spare_memory(layout, soft_budget) for layout in [start, *fitting]), key=self.seconds)

    def _starting_layouts(self) -> Iterator[Layout]:
        """Yield layouts with one row. A prompt may span several micro-batches, so those can be short."""
        for layout in super()._starting_layouts():
            yield replace(layout, rows=1, micro_tokens=_SMALLEST_MICRO_BATCH, pass_tokens=self.work.longest)

    def _candidates(self, start: Layout, limit: int) -> Iterator[Layout]:
        """Yield layouts with several numbers of rows and sizes of micro-batch, before any block is made resident."""
        work, traits = self.work, self.target.traits
        if traits.is_cpu and not exceeds_page_cache(work, start, self.target):
            start = replace(start, prefetch=0)  # mapping cached pages is too quick to be worth a second slot
        most_rows = min(work.examples, self._most_rows)
        micro_sizes = (traits.micro_tokens, traits.micro_tokens // 4, _SMALLEST_MICRO_BATCH)
        reuses, packings = [False, True] if traits.is_cpu else [False], [False, True] if self._can_pack else [False]
        for micro_tokens, reuse, packed in product(micro_sizes, reuses, packings):
            pass_tokens = min(_LONGEST_PASS, 8 * micro_tokens)
            lean = replace(start, micro_tokens=micro_tokens, pass_tokens=pass_tokens, reuse=reuse, packed=packed)
            all_resident = replace(lean, resident=work.shape.layers, head_resident=True)
            most, beside_the_weights = (self._increase(each, "rows", most_rows, limit) for each in (lean, all_resident))
            for rows in sorted(
                {beside_the_weights.rows, *(most.rows * eighths // 8 for eighths in (1, 2, 4, 6, 8))} - {0}
            ):
                waves = math.ceil(work.examples / rows)
                yield replace(lean, rows=math.ceil(work.examples / waves))  # the fewest that need no further wave

    @property
    def _can_pack(self) -> bool:
        """Whether `streaming.packed` applies: to fp32 arithmetic on an x86 CPU, with weights that 16 bits hold."""
        shape = self.work.shape
        in_16_bits = shape.stored_bytes == 2 and not shape.gguf
        return self.target.traits.is_cpu and cpu_has_avx2() and self._dtype == "fp32" and in_16_bits


def mean_shared_prefix(prompts: Sequence[list[int]]) -> float:
    """Return how many first tokens a prompt has in common with an earlier one, on average."""
    return sum(starmap(common_prefix_length, pairwise(sorted(prompts)))) / max(1, len(prompts) - 1)
