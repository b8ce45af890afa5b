"""A mixture-of-experts layer, streamed one expert at a time. Only the experts that the router chose are read.

Nothing of an expert is saved for the backward pass, which reads it again and recomputes it. So only one expert's
activations exist at a time, and a recomputed block need not run its experts, unless a norm follows them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trickletune.engine.hardware.buckets import Buckets
from trickletune.engine.streaming.context import ActiveContext, BlockContext
from trickletune.engine.streaming.linear import StreamedLinear
from trickletune.engine.streaming.padding import pad
from trickletune.engine.streaming.window import Window


class Expert(NamedTuple):
    """One expert's gated MLP, and its unit in the experts' window."""

    unit: int
    gate: StreamedLinear
    up: StreamedLinear
    down: StreamedLinear


@dataclass
class StreamedExperts:
    """Replaces the `forward` of the module that holds a block's experts. Experts never have an adapter."""

    experts: Sequence[Expert]
    activation: Callable[[Tensor], Tensor]
    window: Window
    active: ActiveContext
    skip_on_recompute: bool
    buckets: Buckets

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of the chosen experts. `x` is (tokens, hidden), and the others (tokens, top_k)."""
        y: Tensor = _RoutedExperts.apply(x, weights.to(x.dtype), chosen, self)  # type: ignore[no-untyped-call]
        return y

    def visit(self, chosen: Tensor, work: Callable[[Expert, Tensor, Tensor], None]) -> None:
        """Load each chosen expert in turn, and call `work` with the rows and columns of `chosen` that name it."""
        numbers, counts = chosen.unique(return_counts=True)
        experts = [self.experts[number] for number in numbers.tolist()]
        order, top_k, sizes = chosen.flatten().argsort(stable=True), chosen.shape[1], counts.tolist()
        tokens, choices = (order // top_k).split(sizes), (order % top_k).split(sizes)
        with self.window.prefetching(expert.unit for expert in experts):
            for expert, rows, columns in zip(experts, tokens, choices, strict=True):
                with self.window.hold(expert.unit):
                    work(expert, rows, columns)

    def padded(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Fill one expert's tokens up to a bucket. The extra rows are the first token's, with a weight of zero."""
        length = self.buckets.tokens(len(tokens))
        return pad(tokens, length), pad(weights, length)

    def run_expert(self, expert: Expert, x: Tensor, weights: Tensor, recomputing: bool) -> Tensor:
        context = BlockContext(recomputing=recomputing)
        gated = self.activation(expert.gate.forward(x, context)) * expert.up.forward(x, context)
        # The router's weight comes before the last projection, so that no gradient depends on that one's output.
        return expert.down.forward(gated * weights[:, None], context)


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, chosen: Tensor, layer: StreamedExperts) -> Tensor:
        ctx.layer, y = layer, torch.zeros_like(x)
        ctx.save_for_backward(x, weights, chosen)

        def add_output(expert: Expert, tokens: Tensor, choices: Tensor) -> None:
            rows, row_weights = layer.padded(tokens, weights[tokens, choices])
            y.index_add_(0, rows, layer.run_expert(expert, x[rows], row_weights, recomputing=False))

        if not (layer.skip_on_recompute and layer.active.value.recomputing):
            layer.visit(chosen, add_output)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, chosen = (tensor.detach() for tensor in ctx.saved_tensors)
        grad_x, grad_weights = torch.zeros_like(x), torch.zeros_like(weights)

        def add_gradient(expert: Expert, tokens: Tensor, choices: Tensor) -> None:
            rows, row_weights = ctx.layer.padded(tokens, weights[tokens, choices])
            inputs = x[rows].requires_grad_(), row_weights.requires_grad_()
            with torch.enable_grad():
                y = ctx.layer.run_expert(expert, *inputs, recomputing=True)
            grad_rows, grad_row_weights = torch.autograd.grad(y, inputs, grad[rows])
            grad_x.index_add_(0, rows, grad_rows)
            grad_weights[tokens, choices] = grad_row_weights[: len(tokens)]

        ctx.layer.visit(chosen, add_gradient)
        return grad_x, grad_weights, None, None
