"""Attention on a CPU for a whole micro-batch, as one node of the autograd graph.

The kernel behind `scaled_dot_product_attention` also returns each query's log-sum-exp, with which attention over two
sets of keys can be merged exactly (as in Hydragen, Juravsky et al. 2024, arXiv:2402.05099). So every example attends to
its own tokens, all the examples of a group attend to their shared prefix in one call, and no key is ever copied. Given
the merged result, the kernel's backward pass over either set of keys gives exactly that set's share of the gradient.

The kernel is a private operator of torch. Where `is_available` is false, `attention.py` uses the public function.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

GroupLengths = Sequence[tuple[int, Sequence[int]]]
"""For each group of examples, the length of its shared prefix, and the length of the rest of each example."""

_OPERATOR = "_scaled_dot_product_flash_attention_for_cpu"


@cache
def is_available() -> bool:
    """Return whether this torch has the private operator, and it still agrees with the public function."""
    generator = torch.Generator().manual_seed(0)
    # Keys have fewer heads than queries, which older kernels overlook. They then read on, so there is more to read.
    stored = [torch.randn(1, 4, 5, 8, generator=generator) for _ in range(3)]
    q, k, v = inputs = [tensor[:, :heads].requires_grad_() for tensor, heads in zip(stored, (4, 2, 2), strict=True)]
    with torch.enable_grad():
        expected = scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5, enable_gqa=True).transpose(1, 2)
        wanted = [expected, *torch.autograd.grad(expected.square().sum(), inputs)]
        try:
            actual = attend(q, k, v, groups=[(2, [3])], scale=0.5)
            found = [actual, *torch.autograd.grad(actual.square().sum(), inputs)]
        except (AttributeError, RuntimeError, TypeError, ValueError):  # it has gone, or its signature has changed
            return False
    return all(torch.allclose(one, other, atol=1e-4) for one, other in zip(found, wanted, strict=True))


def attend(query: Tensor, key: Tensor, value: Tensor, groups: GroupLengths, scale: float) -> Tensor:
    """Attend causally within each example, from (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    out: Tensor = _MergedAttention.apply(query, key, value, list(_kernel_calls(groups)), scale)  # type: ignore[no-untyped-call]
    return out


def _kernel_calls(groups: GroupLengths) -> Iterator[tuple[slice, slice]]:
    """Yield queries and the keys that they see. A run of tokens meets itself, causally, before it meets its prefix."""
    end = 0
    for shared, lengths in groups:
        first = end
        for length in filter(None, (shared, *lengths)):
            run = slice(end, end := end + length)
            yield run, run
        if shared:
            yield slice(first + shared, end), slice(first, first + shared)


class _MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, calls: list[tuple[slice, slice]], scale: float) -> Tensor:
        kernel = getattr(torch.ops.aten, _OPERATOR)
        _, heads, tokens, _ = q.shape
        result = q.new_empty(1, tokens, heads, v.shape[-1])
        out, lse = result.transpose(1, 2), torch.empty(1, tokens, heads).transpose(1, 2)  # lse is the log-sum-exp
        for rows, seen in calls:
            causal = rows == seen
            part, part_lse = kernel(q[:, :, rows], k[:, :, seen], v[:, :, seen], 0.0, causal, scale=scale)
            if causal:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                prefix_share = (part_lse - lse[:, :, rows]).sigmoid_()
                out[:, :, rows].lerp_(part, prefix_share[..., None].to(part.dtype))
                lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], part_lse)
        ctx.calls, ctx.scale = calls, scale
        ctx.save_for_backward(q, k, v, result, lse)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel = getattr(torch.ops.aten, f"{_OPERATOR}_backward")
        q, k, v, result, lse = ctx.saved_tensors
        grad_q, grad_k, grad_v = (torch.empty_like(tensor) for tensor in (q, k, v))
        # The kernel shares its work out by key heads, of which there may be few. So the key heads become the batch
        # dimension, and each query head gets its own view of its keys: (kv_heads, heads / kv_heads, tokens, ...).
        grad, out, lse, q, grouped_grad_q = (
            tensor[0].unflatten(0, (k.shape[1], -1))
            for tensor in (grad.transpose(1, 2), result.transpose(1, 2), lse, q, grad_q)
        )
        k, v = (tensor.transpose(0, 1).expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
        for rows, seen in ctx.calls:
            causal = rows == seen
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, seen], v[:, :, seen], out[:, :, rows], lse[:, :, rows]
            part_q, part_k, part_v = kernel(*inputs, 0.0, causal, scale=ctx.scale)
            store = Tensor.copy_ if causal else Tensor.add_
            store(grouped_grad_q[:, :, rows], part_q)
            store(grad_k[0, :, seen], part_k.sum(1))
            store(grad_v[0, :, seen], part_v.sum(1))
        return grad_q, grad_k, grad_v, None, None
