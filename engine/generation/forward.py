"""One pass of generation: new tokens go through the blocks and into the KV cache, and the next logits come out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from trickletune.engine.generation.cached_attention import CachedAttention
from trickletune.engine.generation.kv_cache import Feed, KeyValueCache
from trickletune.engine.streaming.attention import Segments
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import BlockContext, ForwardContext
from trickletune.engine.streaming.micro_batch import MicroBatch
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.padding import pad, unpad
from trickletune.engine.streaming.passes import Pass


class Variant(NamedTuple):
    """What must be equal for sequences to share a micro-batch, or each other's keys and values."""

    context: ForwardContext
    long_rope: bool


def variant_of(model: StreamedModel, context: ForwardContext, length: int) -> Variant:
    return Variant(context, model.uses_long_rope(length))


@torch.no_grad()
def next_logits(backbone: Backbone, cache: KeyValueCache, feeds: Sequence[Feed]) -> Tensor:
    """Add the feeds to the cache, in their order, with one trip through the weights.

    Return the logits that follow each sequence, as (sequences, vocabulary), in the order of their rows.
    """
    model = backbone.model
    for feed in feeds:
        if feed.start == 0 or feed.copied_from is not None:
            cache.forget_recurrent_state(feed.row)
    model.master.refresh()
    with model.matmul.decoding():
        states, last_feeds = _last_hidden_states(backbone, cache, feeds)
        order = sorted(range(len(last_feeds)), key=lambda index: last_feeds[index].row)
        padded = order + order[-1:] * (model.device.traits.buckets.tokens(len(order)) - len(order))
        states = pad(states, len(padded))[torch.tensor(padded, device=states.device)]
        model.device.watch_memory()
        normed = model.forward.final_norm(states[None])[0]
        return unpad(model.head.logits(normed, [last_feeds[index].context for index in padded]), len(order))


def _last_hidden_states(backbone: Backbone, cache: KeyValueCache, feeds: Sequence[Feed]) -> tuple[Tensor, list[Feed]]:
    """Return the last block's output at the end of each sequence, and the feed that each of those rows comes from."""
    packed = list(_pack(backbone.model, feeds))
    batches = [_embed(backbone.model, cache, members) for members in packed]
    Pass(backbone.model, batches, backbone.on_block).forward()
    states = torch.cat([batch.hidden[0, batch.positions] for batch in batches])
    return states, [feed for members in packed for feed in members if feed.end == feed.length]


def _pack(model: StreamedModel, feeds: Sequence[Feed]) -> Iterator[list[Feed]]:
    """Fill micro-batches with the feeds of one variant each, keeping their order. A feed may span several."""
    by_variant: defaultdict[Variant, list[Feed]] = defaultdict(list)
    for feed in feeds:
        by_variant[variant_of(model, feed.context, feed.length)].append(feed)
    for alike in by_variant.values():
        members: list[Feed] = []
        room, remaining = model.layout.micro_tokens, alike[::-1]
        while remaining:
            feed = remaining.pop()
            if len(feed.ids) > room:
                feed, rest = feed.split(feed.start + room)
                remaining.append(rest)
            members.append(feed)
            room -= len(feed.ids)
            if not room or not remaining:
                yield members
                members, room = [], model.layout.micro_tokens


def _embed(model: StreamedModel, cache: KeyValueCache, feeds: Sequence[Feed]) -> MicroBatch:
    """Lay the feeds end to end, and run the model's forward up to its first block."""

    def on_device(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=model.device.torch)

    ids = [token for feed in feeds for token in feed.ids]
    positions = [position for feed in feeds for position in range(feed.start, feed.end)]
    is_last = [position == feed.length - 1 for feed in feeds for position in range(feed.start, feed.end)]
    # LongRoPE goes by the highest position in a call. So the first part of a long sequence needs a padding token at
    # the sequence's last position.
    length, buckets = max(feed.length for feed in feeds), model.device.traits.buckets
    needs_marker = model.uses_long_rope(length) != model.uses_long_rope(max(positions) + 1)
    padding = buckets.tokens(len(ids) + needs_marker) - len(ids)
    context = BlockContext(feeds[0].context, buckets=buckets)
    with model.active.use(context):
        inputs = model.forward.block_inputs(
            on_device(ids + ids[-1:] * padding), on_device(positions + [length - 1] * padding)
        )
    last_ones_first = sorted(range(len(ids) + padding), key=lambda index: index >= len(ids) or not is_last[index])
    sequences = sum(is_last)
    attention = CachedAttention(cache, feeds, model.device)
    return MicroBatch(
        segments=Segments([(0, [len(feed.ids) for feed in feeds])], model.device.attention, attention, buckets),
        inputs=inputs._replace(hidden=inputs.hidden.new_empty(0)),  # the embeddings need not outlive the first block
        context=context,
        hidden=inputs.hidden,
        positions=on_device(last_ones_first[:sequences]),
        targets=on_device([]),
        needed_rows=None if all(is_last) else on_device(last_ones_first[: buckets.tokens(sequences)]),
    )
