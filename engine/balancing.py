"""Shares out things of different sizes evenly: an update's samples, or the trained tensors."""

from collections.abc import Sequence


def balanced_ranks(sizes: Sequence[int], ranks: int) -> list[int]:
    """Return the rank that gets each thing. From the largest down, each goes to the rank that has the least so far."""
    owners, loads = [0] * len(sizes), [0] * ranks
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners
