"""Linear layers whose weight autograd never holds.

The layer asks the window for its weight in the forward pass and again in the backward pass. LoRA (Hu et al. 2021,
arXiv:2106.09685) is fused into the same autograd function, so only the input and its low-rank projection are saved.
If the base weight is itself trained, its gradient is added in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trickletune.engine.streaming.context import ActiveContext, BlockContext
from trickletune.engine.streaming.fused_norm import recomputer_of
from trickletune.engine.streaming.gating import Activation, find_gating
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
        adapter = context.forward.adapter
        lora = adapter.lora(self.name) if adapter else None
        a, b, mask, scale = None, None, None, 0.0
        if adapter and lora:
            a, b, scale = lora.a, lora.b, lora.scale * context.forward.strength
            if context.forward.has_dropout:
                mask = context.dropout_mask(self.name, x.shape[-1], adapter.dropout, x.device)
                scale /= 1 - adapter.dropout

        rows = context.needed_rows if self.after_attention else None
        gating = find_gating(x)
        inputs = [_rows_of(each, rows) for each in ((x.detach(), gating.gate, gating.up) if gating else (x,))]
        if rows is not None and mask is not None:
            mask = mask[rows]
        skip = self.skip_on_recompute and context.recomputing
        call = _Call(self, mask, scale, skip, gating.activation if gating else None, recomputer_of(x), rows)
        if torch.is_grad_enabled():
            y: Tensor = _LoraLinear.apply(call, self.bias, a, b, *inputs)  # type: ignore[no-untyped-call]
        else:
            y, _ = _output(call, self.bias, a, b, inputs[0])
        if rows is not None:
            y = y.new_zeros(x.shape[-2], y.shape[1]).index_put_((rows,), y)
        return y.view(*x.shape[:-1], -1)

    @property
    def outputs(self) -> int:
        return self.matrix.shape[1 if self.transposed else 0]


def _rows_of(x: Tensor, rows: Tensor | None) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    return flat if rows is None else flat[rows]


class _Call(NamedTuple):
    """What one call of a layer depends on, apart from the tensors that may need a gradient."""

    layer: StreamedLinear
    mask: Tensor | None
    scale: float
    skip: bool
    """True if the output is not computed, although everything that the backward pass needs is saved."""
    activation: Activation | None
    """The gate's activation, if the input is a gated product."""
    recompute_input: Callable[[], Tensor] | None
    """What makes the input again, if it is a fused norm's output."""
    rows: Tensor | None
    """The rows of that output that the layer is given, or None for all."""


def _output(
    call: _Call, bias: Tensor | None, a: Tensor | None, b: Tensor | None, x: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the layer's output, and the input's low-rank projection, (tokens, rank), if it has an adapter."""
    layer, matmul = call.layer, call.layer.matmul
    if call.skip:
        matmul.watch_memory()
        y = x.new_zeros(len(x), layer.outputs)
    else:
        y = matmul.multiply(x, layer.matrix, transposed=not layer.transposed)
    if bias is not None:
        y += bias
    if a is None or b is None:
        return y, None
    low_rank = (x if call.mask is None else x * call.mask) @ a.to(x.dtype).T
    matmul.count(len(x), a)
    if not call.skip:
        y.addmm_(low_rank, b.to(x.dtype).T, alpha=call.scale)
        matmul.count(len(x), b)
    return y, low_rank


class _LoraLinear(torch.autograd.Function):
    """Computes y = x W^T + bias + scale * ((x * mask) A^T) B^T.

    x is (tokens, inputs), A is (rank, inputs) and B is (outputs, rank). If x is a gated product, then the gate and the
    up projection follow it, and they are saved and get a gradient in its place.
    """

    @staticmethod
    def forward(
        ctx: Any, call: _Call, bias: Tensor | None, a: Tensor | None, b: Tensor | None, x: Tensor, *gated: Tensor
    ) -> Tensor:
        y, low_rank = _output(call, bias, a, b, x)
        ctx.call = call._replace(mask=None)  # the backward pass frees saved tensors, but not attributes
        ctx.needs_x = low_rank is not None or isinstance(call.layer.matrix, MasterMatrix)
        saves_x = ctx.needs_x and not gated and not call.recompute_input
        ctx.save_for_backward(low_rank, a, b, call.mask, x if saves_x else None, *gated)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, scale, activation = ctx.call.layer, ctx.call.scale, ctx.call.activation
        matmul, (low_rank, a, b, mask, x, *gated) = layer.matmul, ctx.saved_tensors
        if gated:
            gate, up = gated
            activated = activation.apply(gate)
            x = activated * up if ctx.needs_x else None
        elif ctx.needs_x and ctx.call.recompute_input:
            x = _rows_of(ctx.call.recompute_input(), ctx.call.rows)
        grad_x = grad_a = grad_b = None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[1] else None
        if isinstance(layer.matrix, MasterMatrix):
            left, right = (x, grad) if layer.transposed else (grad, x)
            matmul.accumulate(layer.matrix.gradient, left, right)
            del left, right
        if low_rank is not None:
            grad_low_rank = (grad @ b.to(grad.dtype)).mul_(scale)
            grad_b = (grad.T @ low_rank).to(b.dtype).mul_(scale)
            grad_a = (grad_low_rank.T @ (x if mask is None else x * mask)).to(a.dtype)
            matmul.count(len(grad), b, b, a)
        del x  # so that its gradient can take a recomputed product's memory
        if any(ctx.needs_input_grad[4:]):
            grad_x = matmul.multiply(grad, layer.matrix, transposed=layer.transposed)
            if low_rank is not None:
                matmul.count(len(grad), a)
                if mask is None:
                    grad_x.addmm_(grad_low_rank, a.to(grad.dtype))
                else:
                    grad_x += (grad_low_rank @ a.to(grad.dtype)).mul_(mask)
        if not gated:
            return None, grad_bias, grad_a, grad_b, grad_x
        assert grad_x is not None
        grad_up = activated.mul_(grad_x)
        grad_gate = activation.backward(grad_x.mul_(up), gate, grad_input=grad_x)
        return None, grad_bias, grad_a, grad_b, None, grad_gate, grad_up
