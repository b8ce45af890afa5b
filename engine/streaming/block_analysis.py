"""Finds out which of a block's matrix products can be skipped, by running it with stubs for its linear layers.

Asking the block itself, and not a table of families, keeps the answer right for a family that nobody has listed.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from trickletune.engine.hardware.kernels import one_thread
from trickletune.engine.streaming.attention import Segments
from trickletune.engine.streaming.model_forward import BlockCall, stubbed
from trickletune.engine.weights.meta_model import experts_in


@dataclass(frozen=True)
class BlockAnalysis:
    after_attention: Collection[nn.Module]
    """The layers that come after the last attention. From there to the block's end, tokens do not affect each other."""
    skip_on_recompute: nn.Module | None
    """The last layer, or the experts, if no gradient depends on its output. One does if a norm follows it."""


class _AttentionCounter:
    """Poses as a key-value cache in order to count the attention layers that have run."""

    calls = 0

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *options: Any, **_: Any) -> Tensor:
        """Return something of the output's shape that depends on all three inputs, as attention does."""
        self.calls += 1
        return (query.mean(-1, keepdim=True) + key.mean() + value.mean(1, keepdim=True)).transpose(1, 2)

    def recurrent_state(self, layer: nn.Module, example: int) -> None:
        return None


@one_thread()
def analyse_block(block: nn.Module, linears: Collection[nn.Module], hidden: Tensor, call: BlockCall) -> BlockAnalysis:
    """Trace the block on a few tokens. Then make its last layer return NaN, and see whether a gradient notices."""
    widths = {linear: _outputs(linear) for linear in linears} | dict.fromkeys(experts_in(block), hidden.shape[-1])

    def trace(poisoned: nn.Module | None) -> tuple[list[tuple[nn.Module, int]], Tensor]:
        """Return each call of a layer with the number of attentions before it, and the block input's gradient."""
        counter, calls = _AttentionCounter(), []

        def stub(layer: nn.Module, outputs: int) -> Callable[..., Tensor]:
            def forward(x: Tensor, *routing: Tensor) -> Tensor:
                calls.append((layer, counter.calls))
                return x.mean(-1, keepdim=True) + x.new_full([outputs], torch.nan if layer is poisoned else 1.0)

            return forward

        start, segments = hidden.detach().requires_grad_(), Segments([(0, [hidden.shape[1]])], "eager", counter)
        with torch.enable_grad(), stubbed({layer: stub(layer, width) for layer, width in widths.items()}):
            output, _ = call.run(block, start, segments)
        return calls, torch.autograd.grad(output, start, torch.ones_like(output))[0]

    calls, _ = trace(poisoned=None)
    if not calls:
        return BlockAnalysis((), None)
    last, attentions = calls[-1]
    before_attention = {linear for linear, seen in calls if seen < attentions or not attentions}
    _, gradient = trace(poisoned=last)
    return BlockAnalysis(set(linears) - before_attention, None if gradient.isnan().any() else last)


def _outputs(linear: nn.Module) -> int:
    return linear.get_parameter("weight").shape[1 if isinstance(linear, Conv1D) else 0]
