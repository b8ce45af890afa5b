"""Chooses the samples that make up each update, which follow from the seed."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def total_updates(samples: int, batch: int, epochs: float | None, steps: int | None) -> int:
    """Return the number of updates until the `epochs` or the `steps` limit, whichever comes first."""
    by_epochs = None if epochs is None else math.ceil(round(epochs * math.ceil(samples / batch), 6))
    return max(1, min(limit for limit in (by_epochs, steps) if limit is not None))


def repeats(sources: NDArray[np.int32], shares: Sequence[float | None]) -> NDArray[np.float64]:
    """Return how often each source's samples come up in an epoch, so that the shares hold and every sample is seen.

    `sources` gives each sample's source. Sources without a share divide what is left in proportion to their sizes.
    Samples that are replayed from an earlier run have a source one past the last, and come up once.
    """
    sizes, replayed = np.split(np.bincount(sources, minlength=len(shares)).astype(float), [len(shares)])
    wanted = np.array([share or 0.0 for share in shares])
    unset = np.where(wanted == 0, sizes, 0)
    wanted += (1 - wanted.sum()) * unset / max(1, unset.sum())
    times: NDArray[np.float64] = np.divide(wanted, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    return np.append(times / times[sizes > 0].min() if sizes.any() else times, np.ones_like(replayed))


def oversampling_factor(sources: NDArray[np.int32], shares: Sequence[float | None]) -> float:
    """Return an epoch's length divided by the number of samples. It is above 1 if a source is repeated."""
    return float(repeats(sources, shares)[sources].mean()) if len(sources) and any(shares) else 1.0


class Order:
    """The order of the training samples, which is shuffled anew for each epoch."""

    def __init__(
        self, training: Indices, sources: NDArray[np.int32], shares: Sequence[float | None], seed: int
    ) -> None:
        self._seed = seed
        times = repeats(sources[training], shares)
        self._members = [training[sources[training] == source] for source in range(len(times))]
        self._counts = [round(len(members) * each) for members, each in zip(self._members, times, strict=True)]
        self.epoch_samples = sum(self._counts)

    def updates(self, batch: int, skipped: int = 0) -> Iterator[Indices]:
        """Yield each update's sample indices without end, after `skipped` updates. An epoch's last may be smaller."""
        whole_epochs, within = divmod(skipped, math.ceil(self.epoch_samples / batch))
        return islice(self._updates(batch, 1 + whole_epochs), within, None)

    def _updates(self, batch: int, first_epoch: int) -> Iterator[Indices]:
        for epoch in count(first_epoch):
            random = np.random.default_rng([self._seed, epoch])
            drawn = [np.resize(random.permutation(m), n) for m, n in zip(self._members, self._counts, strict=True)]
            order = random.permutation(np.concatenate(drawn))
            yield from (order[first : first + batch] for first in range(0, len(order), batch))
