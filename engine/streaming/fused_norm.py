"""RMS normalisation (Zhang and Sennrich 2019, arXiv:1910.07467) as one autograd node.

transformers writes a norm as seven tensor operations, whose backward pass makes as many temporaries again. Families
differ in where their gain comes from: a weight, one plus a weight, or nothing. So each norm is asked for its gain, and
is replaced only if it then agrees with the formula here. The gain is a constant, so the norm must not be trained.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from trickletune.engine.hardware.allocation import empty

_FAR_ABOVE_EPSILON = 2.0**20


@dataclass(frozen=True)
class FusedRmsNorm:
    """Replaces the `forward` of a norm. It computes gain * x / sqrt(mean(x^2) + epsilon) in fp32."""

    gain: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and x.requires_grad:
            y: Tensor = _RmsNorm.apply(x, x, self)  # type: ignore[no-untyped-call]
            return y
        return self.normalise(x)[0]

    def normalise(self, x: Tensor, reciprocal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the norm's output, and the reciprocal of each row's root mean square, which may be known already."""
        wide = x.float()
        scratch = empty(wide)
        if reciprocal is None:
            reciprocal = torch.mul(wide, wide, out=scratch).mean(-1, keepdim=True).add_(self.epsilon).rsqrt_()
        return torch.mul(wide, reciprocal, out=scratch).mul_(self.gain).to(x.dtype), reciprocal


class _RmsNorm(torch.autograd.Function):
    """With r as the reciprocal, the gradient is grad * gain * r - x * r^3 * mean(grad * gain * x).

    x is given twice, and gets one term each time. Autograd then adds them to the residual's gradient in the order that
    it would for transformers' own operations, so that fp32 results are the same to the last bit.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, x_again: Tensor, norm: FusedRmsNorm) -> Tensor:
        y, reciprocal = norm.normalise(x)
        ctx.norm, ctx.output = norm, None
        ctx.save_for_backward(x, reciprocal)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, reciprocal), ctx.output = ctx.saved_tensors, None
        wide, gained = x.float(), grad * ctx.norm.gain
        scratch = gained * wide
        along_x = scratch.sum(-1, keepdim=True).mul_(reciprocal.pow(3)).div_(-x.shape[-1])
        terms = gained.mul_(reciprocal), torch.mul(wide, along_x, out=scratch)
        return (*terms, None) if x.dtype == torch.float32 else (terms[0].add_(terms[1]).to(x.dtype), None, None)


def recomputer_of(y: Tensor) -> Callable[[], Tensor] | None:
    """If `y` is a fused norm's output, return a function that makes it again in the backward pass.

    The layers after a norm then need not save their input. They share one copy, which the norm's own turn frees.
    """
    node: Any = y.grad_fn
    if type(node).__name__ != f"{_RmsNorm.__name__}Backward":
        return None

    def recompute() -> Tensor:
        if node.output is None:
            node.output, _ = node.norm.normalise(*node.saved_tensors)
        output: Tensor = node.output
        return output

    return recompute


@torch.no_grad()
def fuse_norms(blocks: nn.Module) -> None:
    """Replace the forward of each RMS norm in the blocks. Their weights must be loaded, and must not change."""
    for module in blocks.modules():
        if type(module).__name__.endswith("RMSNorm") and (fused := _fused(module)):
            module.forward = fused


def unfuse_norms(blocks: nn.Module) -> None:
    """Give each norm its own forward back, so that its weight can be trained."""
    for module in blocks.modules():
        if isinstance(module.forward, FusedRmsNorm):
            del module.forward


def _fused(module: nn.Module) -> FusedRmsNorm | None:
    """Return the norm's replacement, or None if it is not a plain RMS norm over its last dimension."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.ndim != 1 or epsilon is None or len(inspect.signature(module.forward).parameters) != 1:
        return None
    gain = module(torch.full_like(weight, _FAR_ABOVE_EPSILON, dtype=torch.float32)).float()
    fused = FusedRmsNorm(
        weight.float() if torch.equal(gain, weight.float()) else gain, epsilon
    )  # a copy only if need be
    # A ramp shows a subtracted mean or a norm by groups, and a faint one shows where epsilon goes.
    ramp = torch.linspace(-1, 3, len(weight), device=weight.device)
    probe = torch.stack([ramp, ramp * epsilon**0.5])
    return fused if torch.allclose(fused(probe), module(probe).float(), rtol=1e-5, atol=1e-6) else None
