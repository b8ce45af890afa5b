"""Has the model that is being trained write several replies to each prompt, with the engine's batched generation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from trickletune.engine.data.decoding import ReplyDecoder
from trickletune.engine.data.hashing import hash64
from trickletune.engine.data.packing import Sample
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.generation.options import Sampling
from trickletune.engine.streaming.backbone import Backbone


class Rollout(NamedTuple):
    sample: Sample
    """The prompt and the reply. The loss mask covers the reply, with the stop token if it came to one."""
    text: str

    @property
    def reply_ids(self) -> list[int]:
        return list(map(int, self.sample.ids[self.sample.prompt_length :]))


def roll_out(
    backbone: Backbone, prompts: Sequence[Sample], count: int, most_tokens: int, decoder: ReplyDecoder, seed: str
) -> list[list[Rollout]]:
    """Return `count` replies to each prompt, sampled at a temperature of 1.

    A reply's random numbers follow from the seed, its prompt's key and its place, and so not from its rank or batch.
    """
    model, replies = backbone.model, []
    for prompt in prompts:
        ids = prompt.ids[: prompt.prompt_length].tolist()
        limit = min(most_tokens, getattr(model.config, "max_position_embeddings", np.inf) - len(ids))
        for number in range(count):
            own_seed = hash64(f"{seed}/{prompt.key}/{number}".encode()) >> 1
            sampling = Sampling(temperature=1.0, seed=own_seed, draws_like_transformers=False)
            replies.append(Reply(ids, model.context(), int(limit), sampling))
    for advance in generate(backbone, replies, decoder.stop_ids):
        for reply in advance.replies:
            reply.stopped |= decoder.meets_a_stop_text(reply.ids)
    return [
        [_rollout(replies[place * count + number], prompt.key * count + number, decoder) for number in range(count)]
        for place, prompt in enumerate(prompts)
    ]


def _rollout(reply: Reply, key: int, decoder: ReplyDecoder) -> Rollout:
    ids = np.array([*reply.prompt, *reply.ids, *([] if reply.stop_id is None else [reply.stop_id])])
    return Rollout(Sample(ids, np.arange(len(ids)) >= len(reply.prompt), key), decoder.text(reply.ids))
