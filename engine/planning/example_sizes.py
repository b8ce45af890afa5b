"""Counts the tokens of examples as an objective sees them: as single samples, as pairs, or as bare prompts."""

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.order import Indices
from trickletune.engine.data.store import TokenStore
from trickletune.engine.planning.shapes import ModelShape
from trickletune.engine.settings import Settings


def example_lengths(
    settings: Settings, shape: ModelShape, store: TokenStore | None, sample_lengths: NDArray[np.int64] | None
) -> NDArray[np.int64]:
    """Return the tokens that each example puts into a pass, under the length limit of completed settings."""
    assert settings.seq_len and settings.batch
    reads = settings.objective_traits.reads
    samples = 2 if reads == "pairs" else 1
    most = samples * settings.seq_len
    if store:
        shares_prompts = not (settings.dropout or shape.is_recurrent or shape.family.may_have_long_rope)
        return np.minimum(store.example_lengths(reads, shares_prompts), most)
    if sample_lengths is None:
        return np.full(settings.batch, most)
    return np.minimum(samples * sample_lengths, most)


def supervised_share_of_pairs(settings: Settings, store: TokenStore, pairs: Indices) -> float:
    """Return the share of these pairs' tokens that the loss covers."""
    if settings.objective_traits.learns_prompts:
        return 1.0
    replies = sum(each.supervised for sample in store.read(pairs) for each in sample.with_partner)
    return float(replies / store.example_lengths("pairs")[pairs].sum())
