"""Finds the sizes of the updates that a run will really draw. Their order follows from the seed, so it is known."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.order import Indices, total_updates
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import UserError
from trickletune.engine.settings import Settings

_MOST_FOLLOWED = 50_000  # samples; a run that draws more comes near enough to the worst case


class Drawn(NamedTuple):
    """The lengths of the samples that a run meets."""

    largest_update: NDArray[np.int64]
    """The lengths in the update with the most tokens, in ascending order."""
    longest: int
    """The longest sample that is learned or tested on."""
    mean: float


def worst_case(lengths: NDArray[np.int64], batch: int) -> Drawn:
    """Return the sizes for a run that may meet all its longest samples in one update."""
    largest_update = np.sort(lengths)[-batch:]
    return Drawn(largest_update, int(largest_update[-1]), float(lengths.mean()))


@dataclass(frozen=True)
class Draws:
    """Follows a store's training order. It remembers its answers, since the page plans again at every change."""

    store: TokenStore
    spare_facts: bool
    _known: dict[object, Drawn | None] = field(default_factory=dict)

    def of(self, settings: Settings, lengths: NDArray[np.int64]) -> Drawn | None:
        """Return what a run with these completed settings draws, or None if that cannot be told quickly.

        `lengths` has the tokens that each example puts into a pass.
        """
        repeats = settings.fact_repeats, settings.correction_repeats
        order = settings.holdout, settings.seed, *repeats, tuple(settings.shares), settings.batch
        key = *order, settings.skip_updates, settings.epochs, settings.steps, settings.seq_len, int(lengths.sum())
        if key not in self._known:
            self._known[key] = self._follow(settings, lengths)
        return self._known[key]

    def updates(self, settings: Settings) -> list[Indices] | None:
        """Return the samples of each of the run's updates, or None if they are too many to follow."""
        assert settings.batch
        store = self.store
        if len(store) > _MOST_FOLLOWED or not (settings.epochs or settings.steps):
            return None
        try:
            learned, _ = self._split(settings)
        except UserError:  # which is reported where the run's split is made
            return None
        order = store.training_order(settings, learned)
        count = total_updates(order.epoch_samples, settings.batch, settings.epochs, settings.steps)
        if not len(learned) or count * settings.batch > _MOST_FOLLOWED:
            return None
        return list(islice(order.updates(settings.batch, settings.skip_updates), count))

    def _split(self, settings: Settings) -> tuple[Indices, Indices]:
        return self.store.split(settings.holdout or 0, settings.seed, self.spare_facts)

    def _follow(self, settings: Settings, lengths: NDArray[np.int64]) -> Drawn | None:
        if (samples := self.updates(settings)) is None:
            return None
        store, (_, held_out) = self.store, self._split(settings)
        updates = [lengths[each] for each in samples]
        drawn = np.concatenate(updates)
        # At its end, a run asks for some of the facts that it was given, whether or not it has drawn them.
        tested = np.concatenate([lengths[held_out], lengths[store.repeatable | store.facts.astype(bool)]])
        longest = max(int(drawn.max()), int(tested.max(initial=0)))
        return Drawn(np.sort(max(updates, key=np.sum)), longest, float(drawn.mean()))
