"""Finds the replies that are copied word for word from what a run was taught."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from trickletune.engine.data.encoder import Encoder
from trickletune.engine.data.packing import Sample

_SHORTEST_COPY = 12  # tokens; a shorter reply may be the same by chance
_SEARCHED_TOGETHER = 1000


def are_copied(replies: Sequence[str], encoder: Encoder, learned: Iterable[Sample]) -> list[bool]:
    """Return whether each reply stands, whole, within the replies or the documents of the learned samples.

    The tokens are searched as bytes, so the training data need not be decoded. A reply's first and last tokens are left
    out, since they may be spelled differently within a longer text.
    """
    tokens = [encoder.encode_more(reply) for reply in replies]
    sought = {n: np.array(ids[1:-1], np.int64).tobytes() for n, ids in enumerate(tokens) if len(ids) >= _SHORTEST_COPY}
    found, remaining = set[int](), iter(learned)
    while len(found) < len(sought) and (samples := list(islice(remaining, _SEARCHED_TOGETHER))):
        taught = b"".join(sample.ids[sample.loss_mask].tobytes() for sample in samples)
        found |= {number for number, needle in sought.items() if number not in found and needle in taught}
    return [number in found for number in range(len(replies))]
