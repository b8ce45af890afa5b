"""Chooses the length limit for conversations, unless the user has: as long as the model and the memory allow.

A reply that is cut at the limit is learned without its stop token. If most were, the model would never learn to stop.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# Limits come from a fixed series, so that a small change in free memory seldom makes the data be tokenised again.
_STEPS = [step << power for power in range(5, 24) for step in (2, 3)]
_NEARLY_ALL = 0.99


def cuts_most(whole_lengths: NDArray[np.int64], limit: int) -> bool:
    """Return whether most conversations of these lengths would be cut short at that limit."""
    return 2 * int((whole_lengths > limit).sum()) > len(whole_lengths)


def limit_for_nearly_all(whole_lengths: NDArray[np.int64]) -> int:
    """Return the lowest limit in the series that holds 99% of the conversations whole."""
    needed = np.quantile(whole_lengths, _NEARLY_ALL, method="higher")
    return next((step for step in _STEPS if step >= needed), int(needed))


def automatic_limit(whole_lengths: NDArray[np.int64], longest: int, context: int, fits: Callable[[int], bool]) -> int:
    """Return the model's context if that fits, or else the highest limit that fits and leaves most conversations whole.

    If there is none, return the limit that the data needs. The plan then does not fit, and says what would.
    `longest` is the length of the longest sample of any kind.
    """
    if not len(whole_lengths) or fits(context):
        return context
    lower = [step for step in reversed(_STEPS) if step < longest and not cuts_most(whole_lengths, step)]
    needed = limit_for_nearly_all(whole_lengths)
    return next(filter(fits, lower), needed if needed < longest else context)


def cut_text(whole_lengths: NDArray[np.int64], limit: int) -> str:
    """Say how many conversations the limit cuts short, or return nothing if it cuts none."""
    cut = int((whole_lengths > limit).sum())
    if not cut:
        return ""
    text = (
        f"{cut:,} of {len(whole_lengths):,} examples are longer than the limit of {limit:,} tokens, and are cut short"
    )
    return f"{text}, so the model will not learn where to stop." if cuts_most(whole_lengths, limit) else f"{text}."
