"""Judges a run on facts by how many of the replies that it was taught it gives back.

One forward pass is enough. Greedy decoding gives a reply word for word exactly when each of the reply's tokens is the
likeliest one after the tokens before it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from trickletune.engine.data.order import Indices
from trickletune.engine.data.packing import Sample, pack
from trickletune.engine.data.split import NO_FACT
from trickletune.engine.data.store import TokenStore
from trickletune.engine.streaming.backbone import Backbone

_FEWEST_ASKED, _MOST_ASKED = 12, 100
_SEEN_PER_ASKED = 8  # so that asking takes a small part of a short run


class Recall(NamedTuple):
    replies: int
    """The number of replies that are given back word for word."""
    token_share: float
    """The share of all the replies' tokens that are the likeliest."""


def facts_to_ask(store: TokenStore, learned: Indices, were_repeated: bool, seen: int) -> Indices:
    """Return an even spread of the facts that a run is judged by, once it has trained on `seen` samples.

    Those are the facts that it repeated and, if none of its own examples is held out, all of its own.
    """
    is_own = ~store.replayed
    is_tested = is_own[learned].sum() < is_own.sum()
    is_asked = store.repeatable & were_repeated
    if not is_tested:
        is_asked = store.repeatable | (is_own & (store.facts != NO_FACT))
    facts = learned[is_asked[learned]]
    facts = facts[np.sort(np.unique(store.groups[facts], return_index=True)[1])]
    count = min(len(facts), _MOST_ASKED, max(_FEWEST_ASKED, seen // _SEEN_PER_ASKED))
    return np.take(facts, np.linspace(0, len(facts) - 1, count, dtype=np.int64))


@torch.no_grad()
def measure_recall(backbone: Backbone, samples: Sequence[Sample]) -> Recall:
    model, context = backbone.model, backbone.model.context()
    hits = []
    for members in pack(backbone.share_prefixes(samples, context), model.layout.pass_tokens):
        states = backbone.hidden_states(members, context)
        is_likeliest = model.head.is_likeliest(states.values, states.targets, context).cpu()
        hits += is_likeliest.split([sample.supervised for sample in states.samples])
    return Recall(sum(bool(reply.all()) for reply in hits), float(torch.cat(hits).float().mean()))
