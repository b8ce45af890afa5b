"""Defines a tokenised sample, and groups an update's samples into passes and micro-batches.

Samples are packed end to end with no padding, and attention stays within each. Samples that start alike, as with a
common system prompt, form a `PrefixGroup`, whose prefix is computed only once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.balancing import balanced_ranks

_MIN_SHARED_PREFIX = 8  # tokens; a shorter prefix is not worth sharing
_MAX_BRANCHINGS = 8

Item = TypeVar("Item", bound=Sized)


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence of tokens, as the model sees it."""

    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    """True for each token that the loss covers. The first token is never predicted."""
    key: int = 0
    """Its index in the token store. This seeds its dropout masks, so they do not depend on how it is packed."""
    partner: "Sample | None" = None
    """The same prompt with another reply: a pair's rejected one, or for KTO another example's. Its key is `~key`."""
    is_good: bool = True
    """False if its reply is marked as a bad one."""
    reference: float | None = None
    """Its reply's log-probability before the run's first update, for an objective that compares with that."""
    is_open_ended: bool = False
    """True if the hidden state of its last token is wanted too, although no known token follows it."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def with_partner(self) -> list["Sample"]:
        return [self] if self.partner is None else [self, self.partner]

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first that the loss covers. A bare prompt has no others."""
        return int(np.append(self.loss_mask, True).argmax())

    @property
    def supervised(self) -> int:
        """The number of tokens that the loss covers."""
        return int(self.loss_mask[1:].sum())

    @property
    def wanted_states(self) -> NDArray[np.bool_]:
        """True for each position whose hidden state is needed: those before a supervised token, and an open end."""
        return np.append(self.loss_mask[1:], self.is_open_ended)

    @property
    def is_plain_text(self) -> bool:
        """Whether it is a window of a document, which has no prompt."""
        return bool(self.loss_mask[2:].all())


@dataclass(frozen=True)
class PrefixGroup:
    """Samples that start with the same `shared` tokens, laid out as those tokens once and then the rest of each."""

    samples: Sequence[Sample]
    shared: int = 0

    def __len__(self) -> int:
        return self.shared + sum(self.lengths)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens that each sample has after the shared prefix."""
        return [len(sample) - self.shared for sample in self.samples]

    def lay_out(self, column: Callable[[Sample], NDArray[np.generic]]) -> NDArray[np.generic]:
        """Concatenate a per-token array of each sample, such as its ids, with the shared prefix only once."""
        first, *others = map(column, self.samples)
        return np.concatenate([first, *(values[self.shared :] for values in others)])


def pack(
    items: Iterable[Item], limit: int, kind: Callable[[Item], object] = lambda item: None, shared: int = 0
) -> list[list[Item]]:
    """Pack items into groups of one `kind` and at most `limit` tokens, by first-fit decreasing.

    An item that is longer than the limit goes alone. The first `shared` tokens of the items count once in a group.
    """
    groups: list[list[Item]] = []
    sizes: list[int] = []
    for item in sorted(items, key=len, reverse=True):
        for index, group in enumerate(groups):
            if sizes[index] + len(item) - shared <= limit and kind(group[0]) == kind(item):
                group.append(item)
                sizes[index] += len(item) - shared
                break
        else:
            groups.append([item])
            sizes.append(len(item))
    return groups


def shard_by_tokens(items: Iterable[Item], count: int) -> list[list[Item]]:
    """Divide items among `count` ranks so that each gets about as many tokens, and return the smallest shard first.

    With too few items, some shards are empty.
    """
    shards: list[list[Item]] = [[] for _ in range(count)]
    ordered = sorted(items, key=len, reverse=True)
    for item, rank in zip(ordered, balanced_ranks(list(map(len, ordered)), count), strict=True):
        shards[rank].append(item)
    return sorted(shards, key=lambda shard: sum(map(len, shard)))


def group_by_prefix(
    samples: Sequence[Sample], limit: int, kind: Callable[[Sample], object] = lambda sample: None
) -> list[PrefixGroup]:
    """Put samples into groups of one `kind` and at most `limit` tokens, so that shared prefixes save the most.

    Sorting puts samples with a common prefix next to each other, as the leaves of a trie are.
    """
    kinds: defaultdict[object, list[Sample]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: _unsupervised_start(sample).tobytes()):
        kinds[kind(sample)].append(sample)
    return [
        PrefixGroup(group, whole.shared if len(group) > 1 else 0)
        for alike in kinds.values()
        for whole in _best_prefix_groups(
            alike, [_common_prefix_length(*pair) for pair in pairwise(alike)], _MAX_BRANCHINGS
        )
        for group in pack(whole.samples, limit, shared=whole.shared)
    ]


def sharing_their_prompt(samples: Sequence[Sample]) -> list[PrefixGroup]:
    """Lay out replies to one prompt so that it is computed once. The loss may cover the prompt in the first of them."""
    first, *others = samples
    shared = min(common_prefix_length(first.ids[:-1], _unsupervised_start(other)) for other in others)
    return [PrefixGroup(samples, shared)] if shared else [PrefixGroup([sample]) for sample in samples]


def prefix_of_all(samples: Sequence[Sample]) -> int:
    """Return the number of tokens that any of these samples share when they are grouped."""
    common = min(_common_prefix_length(samples[0], other) for other in samples)
    return common if common >= _MIN_SHARED_PREFIX else 0


def _unsupervised_start(sample: Sample) -> NDArray[np.int64]:
    """Return the tokens that may be shared: those before the first position whose prediction the loss covers."""
    return sample.ids[: int(np.append(sample.loss_mask[1:], True).argmax())]


def _common_prefix_length(one: Sample, other: Sample) -> int:
    """Return the number of tokens that two samples could share."""
    return common_prefix_length(_unsupervised_start(one), _unsupervised_start(other))


def common_prefix_length(first: NDArray[np.int64] | list[int], second: NDArray[np.int64] | list[int]) -> int:
    """Return how many first tokens two sequences have in common."""
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())


def _best_prefix_groups(samples: Sequence[Sample], common: list[int], branchings: int) -> list[PrefixGroup]:
    """Group sorted samples so that they have the fewest tokens, given each one's common prefix with the next.

    A group has a single prefix. So either all the samples share what they all have in common, or they are split where
    they first differ, and each branch shares a longer prefix. Splitting goes at most `branchings` levels deep.
    """
    if max(common, default=0) < _MIN_SHARED_PREFIX:
        return [PrefixGroup([sample]) for sample in samples]
    least = max(min(common), _MIN_SHARED_PREFIX - 1)
    options = [[PrefixGroup(samples, least)]] if least >= _MIN_SHARED_PREFIX else []
    if branchings:
        cuts = [0, *(index for index, length in enumerate(common, 1) if length <= least), len(samples)]
        parts = (_best_prefix_groups(samples[a:b], common[a : b - 1], branchings - 1) for a, b in pairwise(cuts))
        options.append([found for part in parts for found in part])
    return min(options, key=lambda groups: sum(map(len, groups)))
