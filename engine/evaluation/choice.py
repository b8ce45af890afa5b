"""Chooses the update whose checkpoint is a run's result: the last one, unless an earlier one is clearly better.

The lowest of a few noisy held-out losses is nearly always some early one. So an earlier checkpoint must beat the latest
evaluation by a margin that matters, and by more than chance in a paired test over the held-out examples.
"""

import math
import statistics
from collections.abc import Collection, Sequence

from trickletune.engine.events import Evaluated

_FEWEST_EXAMPLES = 10
_STANDARD_ERRORS = 3  # more than the usual 2, because the best of up to 20 evaluations is being tested
_LEAST_SHARE, _LEAST_NATS = 0.05, 0.02  # how much lower the loss must be, both relatively and absolutely


def better_step(evaluations: Sequence[Evaluated], saved: Collection[int]) -> int | None:
    """Return the update, among those that are saved, that is clearly better than the latest evaluated one, if any."""
    earlier = [each for each in evaluations[:-1] if each.step in saved and each.score is not None]
    if not earlier:
        return None
    best, latest = min(earlier, key=lambda each: each.score or 0), evaluations[-1]
    if latest.score is None:  # it was not finite, so the model has broken down
        return best.step
    if len(best.parts) < _FEWEST_EXAMPLES or len(best.parts) != len(latest.parts):
        return None
    rises = [after - before for before, after in zip(best.parts, latest.parts, strict=True)]
    rise, standard_error = sum(rises), statistics.stdev(rises) * math.sqrt(len(rises))
    is_clear = rise > max(_LEAST_NATS, _LEAST_SHARE * abs(sum(best.parts)), _STANDARD_ERRORS * standard_error)
    return best.step if is_clear else None
