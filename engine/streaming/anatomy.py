"""Finds out, by running a block with stand-ins for its linear layers, which of their products can be spared."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.streaming.attention import KeyValueCache, Segments
from engine.streaming.harness import BlockCall, standing_in


@dataclass(frozen=True)
class Anatomy:
    after_attention: Collection[nn.Module]
    """Layers that work token by token from there to the block's end."""
    dispensable: nn.Module | None
    """The last layer, if no gradient depends on its output. That is not so where a norm follows it."""


def study(block: nn.Module, linears: Collection[nn.Module], hidden: Tensor, call: BlockCall) -> Anatomy:
    def trace(poisoned: nn.Module | None) -> tuple[list[tuple[nn.Module, int]], Tensor]:
        """Each call of a layer with how many attentions came before it, and the gradient of the block's input."""
        cache, calls = KeyValueCache(), []

        def stand_in(linear: nn.Module) -> Callable[[Tensor], Tensor]:
            outputs = linear.get_parameter("weight").shape[isinstance(linear, Conv1D)]

            def forward(x: Tensor) -> Tensor:
                calls.append((linear, len(cache.layers)))
                return x.mean(-1, keepdim=True) + x.new_full([outputs], torch.nan if linear is poisoned else 1.0)

            return forward

        start, segments = hidden.detach().requires_grad_(), Segments([(0, [hidden.shape[1]])], "written", [cache])
        with torch.enable_grad(), standing_in({linear: stand_in(linear) for linear in linears}):
            output = block(start, *call.args, **call.kwargs, segments=segments)
        return calls, torch.autograd.grad(output, start, torch.ones_like(output))[0]

    calls, _ = trace(None)
    if not calls:
        return Anatomy((), None)
    last, attentions = calls[-1]
    earlier = {linear for linear, seen in calls if seen < attentions or not attentions}
    return Anatomy(set(linears) - earlier, None if trace(last)[1].isnan().any() else last)
