"""The rotary position embedding (Su et al. 2021, arXiv:2104.09864) as one autograd node, which gives the same bits.

transformers writes it as `x * cos + rotate_half(x) * sin`, which with its backward pass goes over the queries and keys
fourteen times. That is a function of the family's module, and not a layer. So each attention layer gets a copy of its
own `forward` in which that one name means the function here. The class and its module are left as they are.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from trickletune.engine.hardware.allocation import empty

_NAME = "apply_rotary_pos_emb"


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Return the rotation of x, (1, heads, tokens, head_dim), or with `backward` its transpose."""
    out = torch.mul(x, cos, out=empty(x.transpose(1, 2)).transpose(1, 2))  # by token, as the projection's output is
    (x_low, x_high), (out_low, out_high), (sin_low, sin_high) = (each.chunk(2, -1) for each in (x, out, sin))
    term = torch.mul(x_high, sin_high if backward else sin_low, out=empty(x_low.transpose(1, 2)).transpose(1, 2))
    out_low.add_(term, alpha=1 if backward else -1)
    out_high.add_(torch.mul(x_low, sin_low if backward else sin_high, out=term), alpha=-1 if backward else 1)
    return out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, backward=True), None, None


def _apply(
    original: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any
) -> Any:
    """Rotate the queries and the keys. Any unusual call, such as for part of each head, goes to the original."""
    if more or named or cos.shape[-1] != q.shape[-1] or cos.dtype != q.dtype:
        return original(q, k, cos, sin, *more, **named)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if not torch.is_grad_enabled():
        return _rotate(q, cos, sin, backward=False), _rotate(k, cos, sin, backward=False)
    return _Rotary.apply(q, cos, sin), _Rotary.apply(k, cos, sin)  # type: ignore[no-untyped-call]


def _is_plain(original: Callable[..., Any]) -> bool:
    """Return whether a family's function pairs the two halves of a head. Some pair neighbouring values."""
    if list(inspect.signature(original).parameters)[:4] != ["q", "k", "cos", "sin"]:
        return False
    generator = torch.Generator().manual_seed(0)
    probe = *torch.randn(2, 1, 2, 3, 8, generator=generator), *torch.randn(2, 1, 3, 8, generator=generator)
    try:
        return all(map(partial(torch.allclose, atol=1e-5), original(*probe), _apply(original, *probe)))
    except RuntimeError:  # it takes tables of another shape
        return False


def _fused_forward(kind: type[nn.Module]) -> FunctionType | None:
    """Return the class's forward with the fused rotation, or None if it has no plain one."""
    forward = inspect.unwrap(kind.forward)  # its decorators only rename old arguments
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    original = forward.__globals__.get(_NAME)
    if original is None or not _is_plain(original):
        return None
    names = forward.__globals__ | {_NAME: partial(_apply, original)}
    fused = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


def fuse_rotary(blocks: nn.Module) -> None:
    """Have each attention layer of the blocks use the fused rotation."""
    forwards = {kind: _fused_forward(kind) for kind in {type(module) for module in blocks.modules()}}
    for module in blocks.modules():
        if forward := forwards[type(module)]:
            module.forward = MethodType(forward, module)
