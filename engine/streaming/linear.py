"""Linear layers whose weight autograd never holds.

The layer asks the window for its weight in the forward pass and again in the backward pass. LoRA (Hu et al. 2021,
arXiv:2106.09685) is fused into the same autograd function, so only the input and its low-rank projection are saved.
If the base weight is itself trained, its gradient is added in place.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from trickletune.engine.streaming.context import ActiveContext, BlockContext
from trickletune.engine.streaming.matmul import DequantisingMatmul
from trickletune.engine.weights.matrices import MasterMatrix, Matrix


@dataclass
class StreamedLinear:
    """Replaces the `forward` of a linear layer."""

    name: str
    matrix: Matrix
    transposed: bool
    """True if the matrix is stored as (inputs, outputs), as GPT-2's are."""
    matmul: DequantisingMatmul
    active: ActiveContext
    bias: Tensor | None = None
    after_attention: bool = False
    """True if no later operation in the block mixes tokens, so the last block may compute only the needed rows."""
    skip_on_recompute: bool = False
    """True if no gradient depends on this layer's output, so a recomputed block need not compute it."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward(x, self.active.value)

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        """Map (..., tokens, inputs) to (..., tokens, outputs). Rows that the context does not need are zero."""
        flat = x.reshape(-1, x.shape[-1])
        adapter = context.forward.adapter
        lora = adapter.lora(self.name) if adapter else None
        a, b, mask, scale = None, None, None, 0.0
        if adapter and lora:
            a, b, scale = lora.a, lora.b, lora.scale * context.forward.strength
            if context.forward.has_dropout:
                mask = context.dropout_mask(self.name, flat.shape[1], adapter.dropout, x.device)
                scale /= 1 - adapter.dropout

        rows = context.needed_rows if self.after_attention else None
        saves_input = lora is not None or isinstance(self.matrix, MasterMatrix)
        factors = _saved_factors(x) if saves_input and rows is None else ()
        if rows is not None:
            flat, mask = flat[rows], None if mask is None else mask[rows]
        skip = self.skip_on_recompute and context.recomputing
        y: Tensor = _LoraLinear.apply(flat, self.bias, a, b, mask, scale, self, skip, factors)  # type: ignore[no-untyped-call]
        if rows is not None:
            y = y.new_zeros(x.shape[-2], y.shape[1]).index_put_((rows,), y)
        return y.view(*x.shape[:-1], -1)

    @property
    def outputs(self) -> int:
        return self.matrix.shape[1 if self.transposed else 0]


def _saved_factors(x: Tensor) -> tuple[Tensor, ...]:
    """Return the two tensors of which `x` is the product, if autograd holds them anyway, as it does in a gated MLP.

    Saving those in place of `x` costs no memory. If this torch does not expose them, `x` itself is saved.
    """
    if type(x.grad_fn).__name__ != "MulBackward0":
        return ()
    pair = [getattr(x.grad_fn, name, None) for name in ("_saved_self", "_saved_other")]
    factors = tuple(factor for factor in pair if factor is not None and factor.dtype == x.dtype)
    return factors if len(factors) == 2 else ()


class _LoraLinear(torch.autograd.Function):
    """Computes y = x W^T + bias + scale * ((x * mask) A^T) B^T.

    x is (tokens, inputs), A is (rank, inputs) and B is (outputs, rank). With `skip`, y is not computed, but everything
    that the backward pass needs is still saved.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        mask: Tensor | None,
        scale: float,
        layer: StreamedLinear,
        skip: bool,
        factors: tuple[Tensor, ...],
    ) -> Tensor:
        ctx.layer, ctx.scale, matmul = layer, scale, layer.matmul
        if skip:
            matmul.watch_memory()
            y = x.new_zeros(len(x), layer.outputs)
        else:
            y = matmul.multiply(x, layer.matrix, transposed=not layer.transposed)
        if bias is not None:
            y += bias
        low_rank = None
        if a is not None and b is not None:
            low_rank = (x if mask is None else x * mask) @ a.to(x.dtype).T  # (tokens, rank)
            matmul.count(len(x), a)
            if not skip:
                y.addmm_(low_rank, b.to(x.dtype).T, alpha=scale)
                matmul.count(len(x), b)
        if low_rank is not None or isinstance(layer.matrix, MasterMatrix):
            ctx.save_for_backward(low_rank, a, b, mask, *(factors or [x]))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, matmul = ctx.layer, ctx.layer.matmul
        grad_x = grad_a = grad_b = None
        if ctx.needs_input_grad[0]:
            grad_x = matmul.multiply(grad, layer.matrix, transposed=layer.transposed)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[1] else None
        low_rank, a, b, mask, x, *second_factor = ctx.saved_tensors or [None] * 5
        if second_factor:
            x = (x * second_factor[0]).flatten(0, -2)
        if isinstance(layer.matrix, MasterMatrix):
            left, right = (x, grad) if layer.transposed else (grad, x)
            matmul.accumulate(layer.matrix.gradient, left, right)
        if low_rank is not None:
            grad_low_rank = (grad @ b.to(grad.dtype)).mul_(ctx.scale)
            grad_b = (grad.T @ low_rank).to(b.dtype).mul_(ctx.scale)
            grad_a = (grad_low_rank.T @ (x if mask is None else x * mask)).to(a.dtype)
            matmul.count(len(x), b, b, a)
            if grad_x is not None:
                matmul.count(len(x), a)
                if mask is None:
                    grad_x.addmm_(grad_low_rank, a.to(grad.dtype))
                else:
                    grad_x += (grad_low_rank @ a.to(grad.dtype)).mul_(mask)
        return grad_x, grad_bias, grad_a, grad_b, None, None, None, None, None
