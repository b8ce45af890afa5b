"""Says how far a few examples can be trusted: intervals, and tests of whether a difference is more than chance."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)
_CHANCE = 0.05
_STUDENTS_T = (12.706, 4.303, 3.182, 2.776)  # the 97.5% quantile, for 1 to 4 degrees of freedom


def share_interval(right: float, examples: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of a share (Wilson 1927). Unlike the usual one, it holds for few examples."""
    centre = (right + _Z**2 / 2) / (examples + _Z**2)
    margin = _Z * math.sqrt(right * (examples - right) / examples + _Z**2 / 4) / (examples + _Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def gain_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% interval of the mean gain from paired scores, or None if there is only one pair."""
    gains = [new - old for old, new in zip(before, after, strict=True)]
    if len(gains) < 2:
        return None
    margin = _students_t(len(gains) - 1) * stdev(gains) / math.sqrt(len(gains))
    return fmean(gains) - margin, fmean(gains) + margin


def clearly_beats(one: Sequence[bool], other: Sequence[bool]) -> bool:
    """Return whether one is right more often than the other, by the one-sided exact McNemar test at 5%.

    Only the examples on which they differ count. By chance alone, each of those would be the toss of a coin.
    """
    pairs = list(zip(one, other, strict=True))
    wins, losses = pairs.count((True, False)), pairs.count((False, True))
    as_lopsided = sum(math.comb(wins + losses, count) for count in range(losses + 1))
    return bool(as_lopsided / 2 ** (wins + losses) < _CHANCE)


def _students_t(freedom: int) -> float:
    """Return the 97.5% quantile: from a table, or by the series 26.7.5 of Abramowitz and Stegun."""
    if freedom <= len(_STUDENTS_T):
        return _STUDENTS_T[freedom - 1]
    first = (_Z**3 + _Z) / 4
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / freedom + second / freedom**2 + third / freedom**3
