"""Attention over examples that lie end to end: each on its own, with no padding and no dense mask.

transformers builds no mask for an attention function that it does not know, and hands extra keyword arguments of a
block down to it. That is how the `Segments` arrive.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from engine.planning.layout import ATTENTION_CHUNK


@dataclass
class KeyValueCache:
    """What one sequence has seen so far, for generation."""

    base: bool = False
    """Whether the sequence runs without the adapter."""
    tokens: int = 0
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        old_key, old_value = self.layers.get(layer, (key[:, :, :0], value[:, :, :0]))
        self.layers[layer] = torch.cat([old_key, key], dim=2), torch.cat([old_value, value], dim=2)
        return self.layers[layer]


@dataclass(frozen=True)
class Segments:
    lengths: list[int]
    fused: bool
    """Whether torch's own kernel may be used."""
    caches: list[KeyValueCache] | None = None


def register() -> str:
    """Make the function known to transformers, and return the name to ask for it by."""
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
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs = []
    pieces = zip(*(tensor.split(segments.lengths, dim=2) for tensor in (query, key, value)), strict=True)
    for index, (q, k, v) in enumerate(pieces):
        if segments.caches:
            k, v = segments.caches[index].extend(module, k, v)
        plain = not softcap and q.shape[2] == k.shape[2] <= (sliding_window or k.shape[2])
        if plain and segments.fused:
            groups = q.shape[1] // k.shape[1]
            if groups > 1:  # the only kernel for older cards and for fp32 does not take grouped heads
                k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
            out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        else:
            out = _by_chunks(q, k, v, scale, sliding_window, softcap)
        outputs.append(out.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _by_chunks(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None) -> Tensor:
    """A few queries at a time against the keys that they can see. Scores are recomputed in backward, never kept."""
    outputs = []
    position = k.shape[2] - q.shape[2]
    for chunk in q.split(ATTENTION_CHUNK, dim=2):
        seen = slice(max(0, position - window + 1) if window else 0, position + chunk.shape[2])
        arguments = (chunk, k[:, :, seen], v[:, :, seen], scale, window, softcap)
        if torch.is_grad_enabled():
            outputs.append(checkpoint(_written_out, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_written_out(*arguments))
        position += chunk.shape[2]
    return torch.cat(outputs, dim=2)


def _written_out(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None) -> Tensor:
    """Causal attention where the last query is at the last key's position."""
    _, heads, queries, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    scores = ((q * scale).reshape(1, kv_heads, -1, q.shape[-1]) @ k.mT).view(1, heads, queries, keys).float()
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    positions = torch.arange(keys, device=q.device)
    distance = positions[-queries:, None] - positions
    hidden = (distance < 0) | (distance >= (window or keys))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).to(v.dtype)
    return (weights.view(1, kv_heads, -1, keys) @ v).view(1, heads, queries, -1)
