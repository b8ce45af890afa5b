"""Which samples are held out, and which make up each update. All of it follows from the seed."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

from engine.errors import UserError

Indices = NDArray[np.int64]


def split(groups: NDArray[np.uint64], share: float, seed: int) -> tuple[Indices, Indices]:
    """Training and held-out samples. Groups are shuffled, since files are often sorted, and are never divided."""
    if not share:
        return np.arange(len(groups)), np.arange(0)
    _, member_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise UserError("There is only one distinct example, so none can be held out. Add more, or set holdout to 0.")
    order = np.random.default_rng([seed, 0]).permutation(len(sizes))
    taken = np.searchsorted(np.cumsum(sizes[order]), max(1, round(share * len(groups))), side="right")
    held = np.isin(member_of, order[: np.clip(taken, 1, len(sizes) - 1)])
    return np.flatnonzero(~held), np.flatnonzero(held)


def total_updates(samples: int, batch: int, epochs: float | None, steps: int | None) -> int:
    """Whichever limit comes first."""
    by_epochs = None if epochs is None else math.ceil(round(epochs * math.ceil(samples / batch), 6))
    return max(1, min(limit for limit in (by_epochs, steps) if limit is not None))


def updates(training: Indices, batch: int, seed: int) -> Iterator[Indices]:
    """Epoch after epoch, each in its own order. An epoch's last update may be smaller."""
    for epoch in count(1):
        order = np.random.default_rng([seed, epoch]).permutation(training)
        yield from (order[first : first + batch] for first in range(0, len(order), batch))
