"""A micro-batch: examples packed end to end, which go through a block in one call.

There is no padding between them. A device with length buckets gets some at the end, which no example can see.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from trickletune.engine.data.packing import PrefixGroup, Sample
from trickletune.engine.streaming.attention import Segments
from trickletune.engine.streaming.context import BlockContext, ForwardContext
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.model_forward import BlockInputs, GraphCut


class BlockGraph(NamedTuple):
    """The autograd graph of one block on one micro-batch."""

    input: Tensor
    output: Tensor
    cuts: list[GraphCut]


@dataclass
class MicroBatch:
    """A micro-batch on its way through the blocks."""

    segments: Segments
    inputs: BlockInputs
    context: BlockContext
    hidden: Tensor
    """(1, tokens, hidden): the hidden states on the way forward, and their gradient on the way back."""
    positions: Tensor
    """The positions whose next token the loss mask covers or, in generation, is to be chosen."""
    targets: Tensor
    """The next token at each of those positions. In generation it is empty."""
    needed_rows: Tensor | None
    """The rows that the last block must compute: those positions, and others to fill a bucket. None means all."""
    graphs: list[BlockGraph] = field(default_factory=list)
    """The graphs of the blocks that skip recomputation, in the order of the forward pass."""


def embed(model: StreamedModel, groups: Sequence[PrefixGroup], context: ForwardContext) -> MicroBatch:
    """Pack the groups into one micro-batch, and run the model's forward up to its first block."""

    def packed(column: Callable[[Sample], NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([group.lay_out(column) for group in groups])

    def on_device(values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(model.device.torch)

    buckets, tokens = model.device.traits.buckets, sum(map(len, groups))
    padding = buckets.tokens(tokens) - tokens
    samples = [sample for group in groups for sample in group.samples]
    position_ids = packed(lambda sample: np.arange(len(sample)))
    # The padding repeats the last token at its position, since a later one could switch on LongRoPE.
    columns = [np.pad(column, (0, padding), "edge") for column in (packed(lambda sample: sample.ids), position_ids)]
    block_context = BlockContext(context, tuple((sample.key, len(sample)) for sample in samples), buckets=buckets)
    with model.active.use(block_context), torch.set_grad_enabled(torch.is_grad_enabled() and model.trains_embeddings):
        inputs = model.forward.block_inputs(*map(on_device, columns))
    hidden = inputs.hidden.detach()
    if not inputs.hidden.requires_grad:  # then the embeddings need not outlive the first block
        inputs = inputs._replace(hidden=hidden.new_empty(0))
    is_supervised = np.pad(packed(lambda sample: sample.wanted_states), (0, padding))
    positions = np.flatnonzero(is_supervised)
    needed_rows = np.argsort(~is_supervised, kind="stable")[: buckets.tokens(len(positions))]
    lengths = [(group.shared, group.lengths) for group in groups]
    return MicroBatch(
        segments=Segments(lengths, model.device.attention, buckets=buckets),
        inputs=inputs,
        context=block_context,
        hidden=hidden,
        positions=on_device(positions),
        targets=on_device(packed(lambda sample: np.roll(sample.ids, -1))[positions]),
        needed_rows=on_device(needed_rows),
    )
