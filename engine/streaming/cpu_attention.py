"""Attention on a CPU for a whole micro-batch, as one node of the autograd graph.

The kernel behind `scaled_dot_product_attention` also returns each query's log-sum-exp, with which attention over two
sets of keys can be merged exactly (as in Hydragen, Juravsky et al. 2024, arXiv:2402.05099). So every example attends to
its own tokens, all the examples of a group attend to their shared prefix in one call, and no key is ever copied. Given
the merged result, the kernel's backward pass over either set of keys gives exactly that set's share of the gradient.

The kernel skips masked keys only 512 at a time, so on a short example half of its work is wasted. Such an example's
queries are therefore cut into chunks, each of which is given only the keys up to its own end.

The kernel is a private operator of torch. Where `is_available` is false, `attention.py` uses the public function.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from trickletune.engine.hardware.allocation import empty

GroupLengths = Sequence[tuple[int, Sequence[int]]]
"""For each group of examples, the length of its shared prefix, and the length of the rest of each example."""

_OPERATOR = "_scaled_dot_product_flash_attention_for_cpu"
_CHUNK = 128  # queries; in the backward pass, each chunk also costs a sum into the keys' gradient
_LONGEST_CHUNKED = 768  # beyond this, the kernel's own skipping does as well


class _KernelCall(NamedTuple):
    """Some queries, and the keys that they see."""

    rows: slice
    seen: slice
    is_prefix: bool = False
    """The keys are a shared prefix's, which are all visible. Otherwise they end where the queries do."""

    def causality(self, dtype: torch.dtype) -> dict[str, Any]:
        """Return the kernel's arguments that hide later keys. Its own `is_causal` aligns the first query and key."""
        if self.is_prefix or self.rows == self.seen:
            return {"is_causal": not self.is_prefix}
        queries, keys = self.rows.stop - self.rows.start, self.seen.stop - self.seen.start
        return {"is_causal": False, "attn_mask": _causal_mask(dtype)[-queries:, -keys:]}


@cache
def _causal_mask(dtype: torch.dtype) -> Tensor:
    """Return the additive mask for a last query at the last key. Its bottom right corner serves any smaller chunk."""
    mask = torch.full((_CHUNK, _LONGEST_CHUNKED), -torch.inf, dtype=dtype)
    return mask.triu_(_LONGEST_CHUNKED - _CHUNK + 1)


@cache
def is_available() -> bool:
    """Return whether this torch has the private operator, and it still agrees with the public function."""
    generator = torch.Generator().manual_seed(0)
    # Keys have fewer heads than queries, which older kernels overlook. They then read on, so there is more to read.
    stored = [torch.randn(1, 4, _CHUNK + 5, 8, generator=generator) for _ in range(3)]
    q, k, v = inputs = [tensor[:, :heads].requires_grad_() for tensor, heads in zip(stored, (4, 2, 2), strict=True)]
    with torch.enable_grad():
        expected = scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5, enable_gqa=True).transpose(1, 2)
        wanted = [expected, *torch.autograd.grad(expected.square().sum(), inputs)]
        try:
            actual = attend(q, k, v, groups=[(2, [_CHUNK + 3])], scale=0.5)
            found = [actual, *torch.autograd.grad(actual.square().sum(), inputs)]
        except (AttributeError, RuntimeError, TypeError, ValueError):  # it has gone, or its signature has changed
            return False
    return all(torch.allclose(one, other, atol=1e-4) for one, other in zip(found, wanted, strict=True))


def attend(query: Tensor, key: Tensor, value: Tensor, groups: GroupLengths, scale: float) -> Tensor:
    """Attend causally within each example, from (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    out: Tensor = _MergedAttention.apply(query, key, value, groups, scale)  # type: ignore[no-untyped-call]
    return out


def _kernel_calls(groups: GroupLengths) -> Iterator[_KernelCall]:
    """Yield the calls for a micro-batch. A run of tokens meets itself, causally, before it meets its prefix."""
    end = 0
    for shared, lengths in groups:
        first = end
        for length in filter(None, (shared, *lengths)):
            start, end, step = end, end + length, _CHUNK if length <= _LONGEST_CHUNKED else length
            for row in range(start, end, step):
                yield _KernelCall(slice(row, min(row + step, end)), slice(start, min(row + step, end)))
        if shared:
            yield _KernelCall(slice(first + shared, end), slice(first, first + shared), is_prefix=True)


class _MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, groups: GroupLengths, scale: float) -> Tensor:
        kernel = getattr(torch.ops.aten, _OPERATOR)
        _, heads, tokens, _ = q.shape
        result = empty(q, (1, tokens, heads, v.shape[-1]))
        out, lse = result.transpose(1, 2), torch.empty(1, tokens, heads).transpose(1, 2)  # lse is the log-sum-exp
        for call in _kernel_calls(groups):
            rows, seen, is_prefix = call
            part, part_lse = kernel(
                q[:, :, rows], k[:, :, seen], v[:, :, seen], 0.0, scale=scale, **call.causality(q.dtype)
            )
            if not is_prefix:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                prefix_share = (part_lse - lse[:, :, rows]).sigmoid_()
                out[:, :, rows].lerp_(part, prefix_share[..., None].to(part.dtype))
                lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], part_lse)
        ctx.groups, ctx.scale = groups, scale
        ctx.save_for_backward(q, k, v, result, lse)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel = getattr(torch.ops.aten, f"{_OPERATOR}_backward")
        q, k, v, result, lse = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        # The kernel shares its work out by key heads, of which there may be few. So the key heads become the batch
        # dimension, and each query head gets its own view of its keys: (kv_heads, heads / kv_heads, tokens, ...).
        grad, out, lse, q, grouped_grad_q = (
            tensor[0].unflatten(0, (k.shape[1], -1))
            for tensor in (grad.transpose(1, 2), result.transpose(1, 2), lse, q, grad_q)
        )
        k, v = (tensor.transpose(0, 1).expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
        for call in _kernel_calls(ctx.groups):
            rows, seen, is_prefix = call
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, seen], v[:, :, seen], out[:, :, rows], lse[:, :, rows]
            part_q, part_k, part_v = kernel(*inputs, 0.0, scale=ctx.scale, **call.causality(q.dtype))
            store = Tensor.add_ if is_prefix else Tensor.copy_
            store(grouped_grad_q[:, :, rows], part_q)
            grad_k[0, :, seen].add_(part_k.sum(1))
            grad_v[0, :, seen].add_(part_v.sum(1))
        return grad_q, grad_k, grad_v, None, None
