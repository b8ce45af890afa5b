"""What a forward pass depends on besides its tokens: the adapter and dropout.

A caller passes one `ForwardContext`. transformers' blocks give their linear layers nothing but a tensor, so while a
block runs, the engine puts the context where those layers can find it, in the model's `ActiveContext`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from trickletune.engine.hardware.buckets import EXACT_LENGTHS, Buckets
from trickletune.engine.streaming.adapter import Adapter
from trickletune.engine.streaming.padding import pad
from trickletune.engine.weights.rounding import seeded_generator


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """Says which variant of the model a forward pass computes."""

    adapter: Adapter | None
    """The adapter to apply, or None for the model without one."""
    strength: float = 1.0
    """Multiplies LoRA's low-rank update, as PEFT's `rescale_adapter_scale` does. Trained token rows are not scaled."""
    dropout_key: str | None = None
    """Seeds the adapter's dropout masks, and differs from update to update. None turns dropout off."""

    @property
    def has_dropout(self) -> bool:
        return self.dropout_key is not None and self.adapter is not None and self.adapter.dropout > 0


NO_ADAPTER = ForwardContext(adapter=None)
"""This is the base model only for LoRA and QLoRA. Trained base weights apply in every context."""


@dataclass(frozen=True)
class BlockContext:
    """A `ForwardContext`, and what the engine knows about one call of a block on one micro-batch."""

    forward: ForwardContext = NO_ADAPTER
    examples: tuple[tuple[int, int], ...] = ()
    """The key and the length of each example in the micro-batch."""
    needed_rows: Tensor | None = None
    """In the last block, the only token positions whose output anything will read."""
    recomputing: bool = False
    """True if the block runs again only to build its graph for the backward pass, so its output is not read."""
    buckets: Buckets = EXACT_LENGTHS

    def dropout_mask(self, module: str, width: int, rate: float, device: torch.device) -> Tensor:
        """Return which of a layer's inputs are kept, as (tokens, width) booleans.

        A mask depends only on the dropout key, the example and the module. So a recomputed block draws the masks that
        it drew the first time, and splitting an update into other micro-batches changes nothing.
        """
        masks = []
        for key, length in self.examples:
            generator = seeded_generator(f"{self.forward.dropout_key}/{key}/{module}", device)
            mask = torch.empty(self.buckets.tokens(length), width, dtype=torch.bool, device=device)
            masks.append(mask.bernoulli_(1 - rate, generator=generator)[:length])
        return pad(torch.cat(masks), self.buckets.tokens(sum(map(len, masks))))


class ActiveContext:
    """Holds the context of the call that is in progress. Between calls it has no adapter."""

    def __init__(self) -> None:
        self.value = BlockContext()

    @contextmanager
    def use(self, context: BlockContext) -> Iterator[None]:
        earlier, self.value = self.value, context
        try:
            yield
        finally:
            self.value = earlier
