"""Attention over packed examples: each attends within itself, with no dense mask.

transformers builds no mask for an attention function that it does not know, and hands a block's extra keyword arguments
down to that function. That is how the `Segments` arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from trickletune.engine.hardware.buckets import EXACT_LENGTHS, Buckets
from trickletune.engine.planning.layout import ATTENTION_CHUNK
from trickletune.engine.streaming import cpu_attention
from trickletune.engine.streaming.padding import pad, unpad

AttentionKernel = Literal["cpu_flash", "sdpa", "eager"]
"""The CPU's flash kernel, whose partial results can be merged; torch's own choice of kernel; or plain matmuls."""


class AttentionCache(Protocol):
    """Does a micro-batch's attention in generation, where each example continues a sequence that it remembers."""

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Store the new keys and values, and attend to all so far. The shapes are those of `segment_attention`."""

    def recurrent_state(self, layer: nn.Module, example: int) -> Any:
        """Return transformers' own cache for a layer of linear attention, just before it takes that example."""


@dataclass(frozen=True)
class Segments:
    """Says where the examples of a micro-batch begin and end, and how to attend within them."""

    groups: cpu_attention.GroupLengths
    kernel: AttentionKernel
    cache: AttentionCache | None = None
    buckets: Buckets = EXACT_LENGTHS

    @cached_property
    def tokens(self) -> int:
        """The number of the examples' tokens. Any that the micro-batch has after those are padding."""
        return sum(shared + sum(lengths) for shared, lengths in self.groups)


def register() -> str:
    """Make `segment_attention` known to transformers, and return the name to ask for it by."""
    AttentionInterface.register("trickletune_segments", segment_attention)
    return "trickletune_segments"


def segment_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, head_dim)
    key: Tensor,  # (1, kv_heads, tokens, head_dim)
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Return causal attention within each example, as (1, tokens, heads, head_dim), and no attention weights."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    q, k, v = (unpad(tensor, segments.tokens, dim=2) for tensor in (query, key, value))
    if segments.cache:
        out = segments.cache.attend(module, q, k, v, scale, sliding_window, softcap)
    else:
        out = _attend_by_example(q, k, v, segments, scale, sliding_window, softcap)
    return pad(out, query.shape[2], dim=1), None


def _attend_by_example(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    sliding_window: int | None,
    softcap: float | None,
) -> Tensor:
    longest = max(shared + max(lengths) for shared, lengths in segments.groups)
    plain = not softcap and longest <= (sliding_window or longest)
    if segments.kernel == "cpu_flash" and plain and cpu_attention.is_available():
        return cpu_attention.attend(query, key, value, segments.groups, scale)

    def attend(q: Tensor, *keys_and_values: Tensor) -> Tensor:
        """Attend to the keys and values, which alternate: a shared prefix's first, if any, and then the example's."""
        k, v = _joined(keys_and_values[::2]), _joined(keys_and_values[1::2])
        queries, keys = q.shape[2], k.shape[2]
        # Only a GPU has a kernel for fewer queries than keys. Elsewhere torch would build a dense mask.
        has_kernel = segments.kernel != "eager" if queries == keys else segments.kernel == "sdpa"
        if not has_kernel or softcap or keys > (sliding_window or keys):
            return _chunked_attention(q, k, v, scale, sliding_window, softcap, segments.buckets)
        repeats = q.shape[1] // k.shape[1]
        if repeats > 1:  # the only kernel for older GPUs and for fp32 does not take grouped heads
            k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
        mask = None if queries == keys else causal_lower_right(queries, keys)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)

    sizes = [size for shared, lengths in segments.groups for size in (shared, *lengths) if size]
    pieces = zip(*(tensor.split(sizes, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = []
    for shared, lengths in segments.groups:
        if shared:
            q, *prefix = next(pieces)
            outputs.append(attend(q, *prefix))
        for q, k, v in islice(pieces, len(lengths)):
            # Each example's copy of the prefix is made again in the backward pass, and is not kept.
            outputs.append(recomputed(attend, q, *prefix, k, v) if shared else attend(q, k, v))
    return torch.cat([out.transpose(1, 2) for out in outputs], dim=1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), dim=2) if len(parts) > 1 else parts[0]


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call the function under activation checkpointing, so that its intermediate tensors are not saved."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    result: Tensor = checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return result


def _chunked_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None, buckets: Buckets
) -> Tensor:
    """Attend with a few queries at a time, to the keys that they can see. The backward pass recomputes the scores."""
    outputs = []
    position = k.shape[2] - q.shape[2]
    for chunk in q.split(ATTENTION_CHUNK, dim=2):
        seen = slice(max(0, position - window + 1) if window else 0, position + chunk.shape[2])
        keys_and_values = k[:, :, seen], v[:, :, seen]
        outputs.append(recomputed(_eager_attention, chunk, *keys_and_values, scale, window, softcap, buckets))
        position += chunk.shape[2]
    return torch.cat(outputs, dim=2)


def _eager_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None, buckets: Buckets
) -> Tensor:
    """Compute causal attention with plain matmuls, where the last query is at the last key's position.

    The scores are computed in fp32, as fused kernels compute them. The keys of Qwen2 and Qwen2.5 reach about 170, so
    their scores are in the thousands, where a step of bf16 is 8 or more, and differences of 1 decide the softmax.
    """
    real_queries, real_keys = q.shape[2], k.shape[2]
    q, k, v = (pad(tensor, buckets.attention(tensor.shape[2]), dim=2) for tensor in (q, k, v))
    _, heads, queries, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    scores = ((q.float() * scale).reshape(1, kv_heads, -1, q.shape[-1]) @ k.float().mT).view(1, heads, queries, keys)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    # A padding query sits at the last real position, so it sees some key, and no query sees a padding key.
    first = real_keys - real_queries
    positions = torch.arange(first, first + queries, device=q.device).minimum(torch.tensor(real_keys - 1))
    distance = positions[:, None] - torch.arange(keys, device=q.device)
    masked = (distance < 0) | (distance >= (window or keys))
    weights = scores.masked_fill(masked, -torch.inf).softmax(-1).to(v.dtype)
    return unpad((weights.view(1, kv_heads, -1, keys) @ v).view(1, heads, queries, -1), real_queries, dim=2)
