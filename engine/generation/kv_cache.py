"""The KV cache: a fixed number of rows, each of which holds the keys and values of one sequence."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn
from transformers import DynamicCache
from trickletune.engine.streaming.context import ForwardContext
from trickletune.engine.streaming.model import StreamedModel


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Consecutive tokens of one sequence, which a pass adds to that sequence's row of the cache."""

    row: int
    start: int
    """The position of the first of the tokens."""
    ids: list[int]
    length: int
    """The length of the whole sequence after the pass. The feed that reaches it gets logits."""
    context: ForwardContext
    copied_from: int | None = None
    """Another row, whose first `start` tokens are this sequence's too. Without one, the row itself holds them."""

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    def split(self, position: int) -> tuple[Self, Self]:
        """Return the tokens before a position, and those from it on, as two feeds."""
        count = position - self.start
        rest = replace(self, start=position, ids=self.ids[count:], copied_from=None)
        return replace(self, ids=self.ids[:count]), rest


class KeyValueCache:
    """Keeps each attention layer's keys and values as two tensors of (rows, kv_heads, capacity, head_dim).

    They are allocated whole when the layer first runs, which shows their shape, and are only written in place after
    that. A layer of linear attention has a state of a fixed size for each row instead, in transformers' own cache.
    """

    def __init__(self, model: StreamedModel, rows: int, capacity: int) -> None:
        """`capacity` is the most tokens that one row will be fed."""
        self.rows, self._capacity = rows, model.device.traits.buckets.attention(capacity)
        self._config = model.config
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._recurrent_states: dict[int, Any] = {}

    def keys_and_values(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's two tensors. `key` and `value` are some of its own, (1, kv_heads, tokens, head_dim)."""
        if layer not in self._layers:
            # They start as zeros, because a masked position still meets a weight of zero, and zero times NaN is NaN.
            sizes = self.rows, key.shape[1], self._capacity
            self._layers[layer] = key.new_zeros(*sizes, key.shape[3]), value.new_zeros(*sizes, value.shape[3])
        return self._layers[layer]

    def recurrent_state(self, layer: nn.Module, feed: Feed) -> Any:
        """Return transformers' cache for the feed's row, with this layer's state as it is just before the feed."""
        if feed.row not in self._recurrent_states:
            self._recurrent_states[feed.row] = DynamicCache(config=self._config)
        state = self._recurrent_states[feed.row]
        if feed.copied_from is not None:
            source = self._recurrent_states[feed.copied_from]
            state.layers[layer.layer_idx] = copy.deepcopy(source.layers[layer.layer_idx])
        return state

    def forget_recurrent_state(self, row: int) -> None:
        """Free a row's states before it takes a new sequence. Old keys and values need only be overwritten."""
        self._recurrent_states.pop(row, None)
