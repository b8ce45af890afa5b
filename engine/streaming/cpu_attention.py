"""Attention on a CPU for a whole micro-batch, as one node of the graph.

The kernel behind `scaled_dot_product_attention` also returns each query's log-sum-exp, with which attention over two
sets of keys can be merged exactly. So every example attends to its own tokens, all of a bundle attend to its shared
prefix in one call, and no key is ever copied. Given the merged result, the kernel's backward pass over either set of
keys gives exactly that set's share of the gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Bundles = Sequence[tuple[int, Sequence[int]]]
"""For each bundle, the length of its shared prefix and then of the rest of each example."""

_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_attend_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend_by_parts(query: Tensor, key: Tensor, value: Tensor, bundles: Bundles, scale: float) -> Tensor:
    """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    out: Tensor = _ByParts.apply(query, key, value, list(_parts(bundles)), scale)  # type: ignore[no-untyped-call]
    return out


def _parts(bundles: Bundles) -> Iterator[tuple[slice, slice]]:
    """Queries and the keys that they see. A run of tokens meets itself, causally, before it meets its prefix."""
    end = 0
    for shared, lengths in bundles:
        first = end
        for length in filter(None, (shared, *lengths)):
            own = slice(end, end := end + length)
            yield own, own
        if shared:
            yield slice(first + shared, end), slice(first, first + shared)


class _ByParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, parts: list[tuple[slice, slice]], scale: float) -> Tensor:
        _, heads, tokens, _ = q.shape
        result = q.new_empty(1, tokens, heads, v.shape[-1])
        out, sums = result.transpose(1, 2), torch.empty(1, tokens, heads).transpose(1, 2)
        for rows, seen in parts:
            part, part_sums = _attend(q[:, :, rows], k[:, :, seen], v[:, :, seen], 0.0, rows == seen, scale=scale)
            if rows == seen:
                out[:, :, rows], sums[:, :, rows] = part, part_sums
            else:
                out[:, :, rows].lerp_(part, (part_sums - sums[:, :, rows]).sigmoid_()[..., None].to(part.dtype))
                sums[:, :, rows] = torch.logaddexp(sums[:, :, rows], part_sums)
        ctx.parts, ctx.scale = parts, scale
        ctx.save_for_backward(q, k, v, result, sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, result, sums = ctx.saved_tensors
        totals = [torch.empty_like(tensor) for tensor in (q, k, v)]
        # The kernel shares its work out by key heads, of which there may be few. So each query head gets its own view.
        grad, out, sums, q, grad_q = (
            tensor[0].unflatten(0, (k.shape[1], -1))
            for tensor in (grad.transpose(1, 2), result.transpose(1, 2), sums, q, totals[0])
        )
        k, v = (tensor.transpose(0, 1).expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
        for rows, seen in ctx.parts:
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, seen], v[:, :, seen], out[:, :, rows], sums[:, :, rows]
            of_q, of_k, of_v = _attend_backward(*inputs, 0.0, rows == seen, scale=ctx.scale)
            put = Tensor.copy_ if rows == seen else Tensor.add_
            put(grad_q[:, :, rows], of_q)
            put(totals[1][0, :, seen], of_k.sum(1))
            put(totals[2][0, :, seen], of_v.sum(1))
        return *totals, None, None
