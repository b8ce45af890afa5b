"""Tokenised examples, and how an update's examples are grouped into passes and micro-batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence of tokens, as the model sees it."""

    ids: NDArray[np.int64]
    learned: NDArray[np.bool_]
    """Which tokens the loss covers. The first is never predicted."""
    key: int = 0
    """Its place in the data, which keys its dropout."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def supervised(self) -> int:
        return int(self.learned[1:].sum())


def pack(
    samples: Iterable[Sample], limit: int, kind: Callable[[Sample], object] = lambda sample: None
) -> list[list[Sample]]:
    """First fit, longest first, into groups of one `kind` and at most `limit` tokens. A longer sample goes alone."""
    groups: list[list[Sample]] = []
    sizes: list[int] = []
    for sample in sorted(samples, key=len, reverse=True):
        for index, group in enumerate(groups):
            if sizes[index] + len(sample) <= limit and kind(group[0]) == kind(sample):
                group.append(sample)
                sizes[index] += len(sample)
                break
        else:
            groups.append([sample])
            sizes.append(len(sample))
    return groups
