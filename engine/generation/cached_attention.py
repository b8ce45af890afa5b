"""Attention for one micro-batch of generation, which writes to the KV cache and then reads it in place.

Rows that are decoding have one new token each. Neighbouring ones attend in one batched call over a slice of the cache,
with a mask that hides what lies beyond each row's length. The tokens of a prompt attend a chunk at a time.

Query heads that share a key head are laid along the query dimension, so no key is ever repeated or copied.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from trickletune.engine.generation.kv_cache import Feed, KeyValueCache
from trickletune.engine.planning.layout import ATTENTION_CHUNK
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.padding import pad, unpad

_KEYS_WORTH_A_CALL = 256  # on a CPU, one more call takes about as long as attending to this many masked keys


@dataclass(frozen=True)
class _RowBatch:
    """Decoding rows that attend in one call. Any other rows between them are computed too, and dropped."""

    rows: slice
    tokens: slice | Tensor
    """For each of those rows, the index of its query in the micro-batch."""
    wanted: slice | Tensor
    """Which of those rows are really decoding."""
    positions: list[int]
    masks: dict[int | None, tuple[slice, Tensor]] = field(default_factory=dict)
    """The keys to read and their mask, for each sliding window. All the layers with that window share them."""


class CachedAttention:
    """Implements `AttentionCache` for the feeds of one micro-batch, which take effect in their order."""

    def __init__(self, cache: KeyValueCache, feeds: Sequence[Feed], device: Device) -> None:
        self._cache, self._feeds, self._device, self._buckets = cache, feeds, device, device.traits.buckets
        self._steps = _leading_steps(feeds)
        self._step_rows = self._tensor([feed.row for feed in self._steps])
        self._step_positions = self._tensor([feed.start for feed in self._steps])
        self._row_batches = [self._row_batch(tokens) for tokens in self._neighbouring_steps()]

    def recurrent_state(self, layer: nn.Module, example: int) -> Any:
        return self._cache.recurrent_state(layer, self._feeds[example])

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
        keys, values = self._cache.keys_and_values(layer, key, value)
        kv_heads, first, outputs = key.shape[1], len(self._steps), []

        def attend_to(q: Tensor, rows: slice, seen: slice, mask: Tensor) -> Tensor:
            k, v = keys[rows, :, seen], values[rows, :, seen]
            if softcap or self._device.attention == "eager":
                return _eager_attention(q, k, v, mask, scale, softcap)
            return scaled_dot_product_attention(q, k, v, mask, scale=scale)

        if self._steps:
            for stored, new in ((keys, key), (values, value)):
                stored[self._step_rows, :, self._step_positions] = new[0, :, :first].transpose(0, 1)
        for batch in self._row_batches:
            if window not in batch.masks:
                seen, mask = self._visible(batch.positions, window, query.dtype)
                batch.masks[window] = seen, mask[:, None, None]
            q = query[0].transpose(0, 1)[batch.tokens].unflatten(1, (kv_heads, -1))  # (rows, kv_heads, group, head_dim)
            outputs.append(attend_to(q, batch.rows, *batch.masks[window]).flatten(1, 2)[batch.wanted])

        for feed in self._feeds[len(self._steps) :]:
            tokens = slice(first, first := first + len(feed.ids))
            for stored, new in ((keys, key), (values, value)):
                if feed.copied_from is not None:
                    stored[feed.row, :, : feed.start] = stored[feed.copied_from, :, : feed.start]
                stored[feed.row, :, feed.start : feed.end] = new[0, :, tokens]
            for number, chunk in enumerate(query[:, :, tokens].split(ATTENTION_CHUNK, dim=2)):
                start, (_, heads, count, head_dim) = feed.start + number * ATTENTION_CHUNK, chunk.shape
                padded = self._buckets.attention(count)
                positions = [start + min(index, count - 1) for index in range(padded)]
                seen, mask = self._visible(positions, window, query.dtype)
                q = pad(chunk, padded, dim=2).reshape(1, kv_heads, -1, head_dim)
                out = attend_to(q, slice(feed.row, feed.row + 1), seen, mask.repeat(1, 1, heads // kv_heads, 1))
                outputs.append(unpad(out.reshape(heads, padded, -1), count, dim=1).transpose(0, 1))
        return torch.cat(outputs)[None]

    def _visible(self, positions: list[int], window: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """Return the keys that queries at these positions can see, and an additive mask of (queries, keys)."""
        first, end = max(0, min(positions) - window + 1) if window else 0, max(positions) + 1
        seen = _widened(first, end, self._buckets.attention(end - first))
        distance = self._tensor(positions)[:, None] - torch.arange(seen.start, seen.stop, device=self._device.torch)
        is_masked = (distance < 0) | (distance >= window) if window else distance < 0
        return seen, torch.zeros_like(distance, dtype=dtype).masked_fill_(is_masked, -torch.inf)

    def _neighbouring_steps(self) -> Iterator[range]:
        """Divide the decoding rows into calls. A CPU avoids attending to many masked keys, and a GPU makes one call."""
        steps, first, longest, real_keys = self._steps, 0, 0, 0
        for index, step in enumerate(steps):
            longest, real_keys = max(longest, step.end), real_keys + step.end
            masked_keys = (step.row - steps[first].row + 1) * longest - real_keys
            if self._device.traits.is_cpu and masked_keys > _KEYS_WORTH_A_CALL:
                yield range(first, index)
                first, longest, real_keys = index, step.end, step.end
        if steps:
            yield range(first, len(steps))

    def _row_batch(self, tokens: range) -> _RowBatch:
        token_of_row = {self._steps[token].row: token for token in tokens}
        first, end = min(token_of_row), max(token_of_row) + 1
        rows = _widened(first, end, min(self._cache.rows, self._buckets.tokens(end - first)))
        queries = [token_of_row.get(row, tokens.start) for row in range(rows.start, rows.stop)]
        positions = [self._steps[token].start for token in queries]
        if len(queries) == len(tokens):
            return _RowBatch(rows, slice(tokens.start, tokens.stop), slice(None), positions)
        wanted = [row - rows.start for row in token_of_row]
        return _RowBatch(rows, self._tensor(queries), self._tensor(wanted), positions)

    def _tensor(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices, dtype=torch.long, device=self._device.torch)


def _leading_steps(feeds: Sequence[Feed]) -> list[Feed]:
    """Return the first feeds, for as long as each adds one token to a later row. None of those depends on another."""
    steps: list[Feed] = []
    for feed in feeds:
        if len(feed.ids) > 1 or feed.copied_from is not None or (steps and feed.row <= steps[-1].row):
            break
        steps.append(feed)
    return steps


def _widened(first: int, end: int, length: int) -> slice:
    """Return a slice of that length which holds `first` to `end`. It grows towards zero, so it stays in the cache."""
    start = min(first, max(0, end - length))
    return slice(start, start + length)


def _eager_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Compute attention with plain matmuls. The scores are in fp32, since Qwen2's are too large for 16 bits."""
    scores = (q.float() * scale) @ k.float().mT
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    return scores.add_(mask).softmax(-1).to(v.dtype) @ v
