"""RMS normalisation (Zhang and Sennrich 2019, arXiv:1910.07467) as one autograd node.

transformers writes a norm as seven tensor operations, whose backward pass makes as many temporaries again. Families
differ in where their gain comes from: a weight, one plus a weight, or nothing. So each norm is asked for its gain, and
is replaced only if it then agrees with the formula here. The gain is a constant, so the norm must not be trained.
"""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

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
            y: Tensor = _RmsNorm.apply(x, self)  # type: ignore[no-untyped-call]
            return y
        return self.normalise(x)[0]

    def normalise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the norm's output, and the reciprocal of each row's root mean square."""
        wide = x.float()
        mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        reciprocal = mean_square.add_(self.epsilon).rsqrt_()
        return torch.mul(wide, reciprocal, out=empty(wide)).mul_(self.gain).to(x.dtype), reciprocal


class _RmsNorm(torch.autograd.Function):
    """With r as the reciprocal, the gradient is r * (grad * gain - x * r^2 * mean(grad * gain * x))."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: FusedRmsNorm) -> Tensor:
        y, reciprocal = norm.normalise(x)
        ctx.gain = norm.gain
        ctx.save_for_backward(x, reciprocal)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, reciprocal = ctx.saved_tensors
        wide_x, wide_grad = x.float(), grad.float()
        scratch = wide_grad * wide_x
        along_x = (scratch @ ctx.gain).unsqueeze_(-1).mul_(reciprocal.square())
        grad_x = torch.mul(wide_grad, ctx.gain, out=scratch).addcmul_(wide_x, along_x, value=-1 / x.shape[-1])
        return grad_x.mul_(reciprocal).to(x.dtype), None


class Normalised(NamedTuple):
    """The factors of a norm's output, which is input * reciprocal * gain. Autograd holds them all already."""

    input: Tensor
    reciprocal: Tensor
    gain: Tensor


def find_norm(y: Tensor) -> Normalised | None:
    """Return the factors of a fused norm's output, which a linear layer can save in its place at no cost."""
    node: Any = y.grad_fn
    if type(node).__name__ != f"{_RmsNorm.__name__}Backward":
        return None
    x, reciprocal = node.saved_tensors
    return Normalised(x.detach(), reciprocal, node.gain)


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
