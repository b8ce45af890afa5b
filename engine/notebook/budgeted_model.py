"""Keeps a notebook's model within its memory budget, although nobody says beforehand what work will come.

The layout is planned for the largest batch so far, and again whenever a larger one arrives. A batch with gradients is
always one pass, since the trainer decides when its backward pass runs. A batch without them may come while that pass
is waiting, as DPO's reference does, so it keeps the same layout and takes as many passes as that needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trickletune.engine.errors import UserError
from trickletune.engine.places import home
from trickletune.engine.planning.fitting import Fitter, soft_limit
from trickletune.engine.planning.generation import GenerationFitter
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.memory import heap_ceiling
from trickletune.engine.planning.remedies import gib_rounded_up
from trickletune.engine.planning.shapes import FP32_BYTES
from trickletune.engine.planning.workload import TypicalUpdate
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.opening import ModelOpener, bytes_in_use
from trickletune.engine.units import GIB, MIB
from trickletune.engine.weights.meta_model import linears_in

_TRAINERS_BYTES = 48 * MIB  # what a trainer loads and keeps after its first batch: its optimizer's code, logs, saving
_TENSORS_PER_TRAINED_WEIGHT = 3  # its gradient and AdamW's two moments


class Demand(NamedTuple):
    """The most that any call has asked of the model."""

    longest: int = 1
    """The tokens in a sequence."""
    tokens: int = 1
    """The tokens in a batch with gradients."""
    trained_weights: int = 0
    rank: int = 0
    dropout: bool = False
    logits_bytes: int = 0
    """The memory for whole logits, if the caller wants those."""


@dataclass(frozen=True)
class _OnePassFitter(Fitter):
    """Chooses among the layouts whose passes hold the largest batch whole."""

    def _starting_layouts(self) -> Iterator[Layout]:
        return (replace(layout, pass_tokens=self.work.update_tokens) for layout in super()._starting_layouts())

    def _pass_sizes(self, start: Layout, limit: int) -> Iterator[Layout]:
        return (layout for layout in super()._pass_sizes(start, limit) if layout.pass_tokens == start.pass_tokens)


@dataclass(frozen=True)
class _UnpackedFitter(GenerationFitter):
    """Leaves the weights as they are stored, since training may follow."""

    @property
    def _can_pack(self) -> bool:
        return False


class BudgetedModel:
    """A streamed model, and the planning of its layout for each kind of call."""

    def __init__(self, opener: ModelOpener) -> None:
        layout, planner = opener.plan.layout, opener.planner
        settings = replace(planner.settings, dtype=layout.dtype, optimizer="adamw", optimizer_on="device")
        self._planner, self._budget = replace(planner, settings=settings), planner.budget
        self.model = StreamedModel(opener.source, _without_weights(layout), opener.device, None)
        self.source = opener.source
        """The weights that it computes with: the model's own, or their 4-bit copy."""
        meta_model = self.model.meta_model
        self.linear_names = {name for name, _ in linears_in(meta_model.blocks, meta_model.blocks_name)}
        self.text_prefixes = f"{meta_model.names[meta_model.model.get_decoder()]}.", meta_model.names[meta_model.head]
        """How the names of the modules start that text goes through."""
        self._demand = Demand()
        self._for_passes: tuple[Fitter, Layout] | None = None
        self._adapter_weights = -1

    def backbone(self) -> Backbone:
        home().mkdir(parents=True, exist_ok=True)
        return Backbone(self.model, home())

    def arrange_for_passes(self, demand: Demand, adapter_weights: int) -> None:
        """Make room for a batch, given the number of weights in all the model's adapters."""
        self._note_size_of_process(
            adapter_weights, starts_training=demand.trained_weights > self._demand.trained_weights
        )
        demand = Demand(*map(max, self._demand, demand))  # type: ignore[arg-type]
        if demand != self._demand or self._for_passes is None:
            base, tokens = self._planner.fitter(), max(demand.tokens, demand.longest)
            work = replace(
                base.work,
                trained_parameters=demand.trained_weights,
                rank=demand.rank,
                dropout=demand.dropout,
                longest=demand.longest,
                update_tokens=tokens,
                typical=TypicalUpdate(examples=tokens // demand.longest, length=demand.longest),
            )
            fitter = _OnePassFitter(base.settings, work, base.target)
            layout = self._best(
                fitter,
                (adapter_weights - demand.trained_weights) * FP32_BYTES + demand.logits_bytes,
                f"A batch of {tokens:,} tokens{' with its whole logits' if demand.logits_bytes else ''}",
                "Lower per_device_train_batch_size and raise gradient_accumulation_steps, shorten the examples",
            )
            self._demand, self._for_passes = demand, (fitter, layout)
        self._arrange(*self._for_passes)

    def arrange_for_generation(self, prompts: Sequence[list[int]], reply_tokens: int, adapter_weights: int) -> int:
        """Make room for generating, and return for how many of the prompts at a time there is room."""
        self._note_size_of_process(adapter_weights, starts_training=False)
        base = self._planner.for_prompts(prompts, reply_tokens).fitter()
        fitter = _UnpackedFitter(base.settings, replace(base.work, trained_parameters=0), base.target)
        others = (adapter_weights + _TENSORS_PER_TRAINED_WEIGHT * self._demand.trained_weights) * FP32_BYTES
        work = f"A reply of {reply_tokens:,} tokens to a prompt of {fitter.work.longest:,}"
        layout = self._best(fitter, others, work, "Lower max_new_tokens")
        # With a row for every prompt, sampling draws the same random numbers as transformers' does.
        whole = replace(fitter.without_optional_memory(layout), rows=len(prompts))
        if fitter.fits(whole, limit := soft_limit(self._budget, fitter.target) - others):
            layout = fitter.use_spare_memory(whole, limit)
        self._arrange(fitter, layout)
        return layout.rows

    def release(self) -> None:
        """Free the resident weights, and stop keeping freed memory for reuse."""
        self.model.arrange(_without_weights(self.model.layout))
        self.model.device.reuse_freed(None)

    def _note_size_of_process(self, adapter_weights: int, starts_training: bool) -> None:
        """Measure all else that this process holds, whenever a trainer and its data may have arrived."""
        if adapter_weights == self._adapter_weights and not starts_training:
            return
        self._adapter_weights, self._for_passes, target = adapter_weights, None, self._planner.target
        self.release()
        in_use = bytes_in_use() - (0 if target.traits.has_own_memory else adapter_weights * FP32_BYTES)
        self._planner = replace(self._planner, target=replace(target, library_bytes=in_use + _TRAINERS_BYTES))

    def _best(self, fitter: Fitter, other_bytes: int, work: str, remedy: str) -> Layout:
        """Return the fastest layout that leaves room for `other_bytes`, or refuse the work."""
        layout = fitter.best(self._budget - other_bytes, soft_limit(self._budget, fitter.target) - other_bytes)
        if layout is None:
            needed = gib_rounded_up(fitter.peak(fitter.leanest()) + other_bytes)
            raise UserError(
                f"{work} needs {needed:.2f} GiB, and the budget is {self._budget / GIB:.2f} GiB. {remedy}, or raise "
                "memory_gib in from_pretrained."
            )
        return layout

    def _arrange(self, fitter: Fitter, layout: Layout) -> None:
        if layout != self.model.layout:
            self.model.arrange(layout)
        self.model.device.reuse_freed(heap_ceiling(fitter.work, layout, fitter.target))


def _without_weights(layout: Layout) -> Layout:
    return replace(layout, resident=0, head_resident=False, direct=False)
