"""Generates any number of replies with continuous batching (Yu et al. 2022, "Orca", OSDI).

The KV cache has a fixed number of rows. Every pass over the weights adds a token to each reply that has a row. When a
reply ends, a waiting one takes its row, and its prompt is read in the same pass in which the others go on.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from trickletune.engine.generation.choosing import Search
from trickletune.engine.generation.forward import next_logits
from trickletune.engine.generation.kv_cache import KeyValueCache
from trickletune.engine.generation.options import GREEDY, Sampling
from trickletune.engine.generation.rows import Rows
from trickletune.engine.generation.sampling import Sampler
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import ForwardContext


@dataclass(eq=False)
class Reply:
    """A reply that is being generated."""

    prompt: list[int]
    context: ForwardContext
    """Says which variant of the model replies, without dropout. Replies of one pass may differ in this."""
    max_new_tokens: int
    sampling: Sampling = GREEDY
    """With a seed, the tokens are those that transformers samples on a CPU after `torch.manual_seed(seed)`."""
    ids: list[int] = field(default_factory=list)
    """The tokens so far, without the stop token."""
    stopped: bool = False
    """True if it met a stop token, or the caller ended it. A reply that only reached its limit has not stopped."""
    stop_id: int | None = None
    """The stop token that it met."""
    search: Search | None = None
    """If given, it finds the likeliest of some replies. `ids` is then the prefix that it is looking at."""

    @property
    def tokens_left(self) -> int:
        return 0 if self.stopped else self.max_new_tokens - len(self.ids)


class Advance(NamedTuple):
    """What one pass over the weights did."""

    replies: list[Reply]
    """The replies that got a token, or that stopped."""
    tokens: int
    """The number of tokens that went through the blocks, including those of prompts."""


class KeptCache(NamedTuple):
    """A KV cache, and the record of which tokens its rows hold, which outlive a call of `generate`."""

    cache: KeyValueCache
    rows: Rows


def generate(
    backbone: Backbone, replies: Sequence[Reply], stop_ids: Collection[int], kept: KeptCache | None = None
) -> Iterator[Advance]:
    """Grow the replies to their ends, yielding after each pass. The caller may then mark any of them as stopped.

    With a `kept` cache, whose rows must have room for the replies, this call goes on from what earlier ones computed.
    """
    waiting = deque(_in_order_of_admission(replies))
    if not waiting:
        return
    model, count = backbone.model, min(backbone.model.layout.rows, len(waiting))
    capacity = max(len(reply.prompt) + reply.max_new_tokens - 1 for reply in waiting)  # the last token is never fed
    cache, rows = kept or (KeyValueCache(model, count, capacity), Rows(model, count))
    rows.release_all()
    running: dict[int, Reply] = {}
    samplers: dict[Reply, Sampler] = {}
    while True:
        for row, reply in list(running.items()):
            if reply.tokens_left and rows.can_extend(row) and not (reply.search and reply.search.has_turned_back):
                rows.extend(row, reply.ids[-1], reply.context)
                continue
            rows.release(row)
            waiting.appendleft(running.pop(row))  # to be dropped if it has ended, and otherwise read again
        while waiting:
            reply = waiting[0]
            if not reply.tokens_left:
                samplers.pop(reply, None)
            elif (admitted := rows.admit(reply.prompt + reply.ids, reply.context)) is not None:
                running[admitted] = reply
                samplers[reply] = samplers.get(reply) or Sampler(reply.sampling)
            else:
                break
            waiting.popleft()
        if not running:
            return
        feeds, batch = rows.take_feeds(), [running[row] for row in sorted(running)]
        try:
            logits = next_logits(backbone, cache, feeds)
        except BaseException:
            rows.abandon(feeds)
            raise
        for index, (reply, token) in enumerate(zip(batch, _choose(logits, batch, samplers), strict=True)):
            if reply.search:
                reply.search.advance(logits[index])
                reply.ids, reply.stopped = list(reply.search.prefix or ()), reply.search.prefix is None
            elif token in stop_ids:
                reply.stopped, reply.stop_id = True, token
            else:
                reply.ids.append(token)
        del logits  # the next pass needs their memory
        yield Advance(batch, sum(len(feed.ids) for feed in feeds))


def _in_order_of_admission(replies: Sequence[Reply]) -> list[Reply]:
    """Sort the replies so that neighbouring rows are alike in context and length, and equal prompts come together."""
    contexts = list(dict.fromkeys(reply.context for reply in replies))
    return sorted(replies, key=lambda reply: (contexts.index(reply.context), -len(reply.prompt), reply.prompt))


def _choose(logits: Tensor, batch: list[Reply], samplers: dict[Reply, Sampler]) -> list[int]:
    """Return each reply's next token, given logits of (replies, vocabulary)."""
    tokens: list[int] = logits.argmax(1).tolist()
    for index, reply in enumerate(batch):
        if not samplers[reply].takes_the_likeliest:
            tokens[index] = samplers[reply].choose(logits[index], reply.prompt + reply.ids)
    return tokens
