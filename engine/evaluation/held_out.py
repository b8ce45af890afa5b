"""The objective's loss and metrics on the examples that training never sees."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from trickletune.engine.data.order import Indices
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore
from trickletune.engine.objectives.objective import Totals, add_up, part_name

_MOST_PARTS = 100
_READ_TOGETHER = 256  # samples, so that a large held-out set is never all in memory


class Sums(NamedTuple):
    """An objective's `loss` and metrics summed over some samples, and what they must be divided by."""

    values: Totals
    denominator: float

    def means(self) -> dict[str, float]:
        return {name: value / self.denominator for name, value in self.values.items()}


def in_parts(held_out: Indices) -> list[Indices]:
    return [held_out[first : first + _READ_TOGETHER] for first in range(0, len(held_out), _READ_TOGETHER)]


def held_out_metrics(store: TokenStore, held_out: Indices, evaluate: Callable[[Sequence[Sample]], Sums]) -> Totals:
    """Return the mean `loss` and metrics over all the held-out samples."""
    parts = [evaluate(store.read(indices)) for indices in in_parts(held_out)]
    return Sums(add_up(part.values for part in parts), sum(part.denominator for part in parts)).means()


def loss_by_family(store: TokenStore, held_out: Indices, metrics: Totals) -> list[float]:
    """Return what each family of near-twins adds to the held-out score. Beyond 100 families, several share a part."""
    losses = np.array([metrics.get(part_name(key), np.nan) for key in held_out.tolist()])
    if not np.isfinite(losses).all():
        return []
    _, family_of = np.unique(store.families[held_out], return_inverse=True)
    return [float(f"{part:.4g}") for part in np.bincount(family_of % _MOST_PARTS, losses)]
