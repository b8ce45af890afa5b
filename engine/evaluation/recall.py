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
from trickletune.engine.data.split import BRIEF_FACT, NO_FACT
from trickletune.engine.data.store import TokenStore
from trickletune.engine.streaming.backbone import Backbone

_FEWEST_ASKED, _MOST_ASKED = 12, 100
_SEEN_PER_ASKED = 8  # so that asking takes a small part of a short run


class Recall(NamedTuple):
    replies: int
    """The number of replies that are given back word for word."""
    token_share: float
    """The share of all the replies' tokens that are the likeliest."""


def facts_to_ask(store: TokenStore, learned: Indices, seen: int) -> Indices:
    """Return an even spread of the run's own facts, for a run that has trained on `seen` samples.

    Where held-out examples judge the rest, only brief facts are asked: nobody expects a long reply back word for word.
    """
    own = learned[~store.replayed[learned]]
    is_tested = len(own) < np.count_nonzero(~store.replayed)
    facts = own[store.facts[own] == BRIEF_FACT] if is_tested else own[store.facts[own] != NO_FACT]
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
