"""Records how a real run compared with its plan, so that later estimates are corrected by it."""

from trickletune.engine.hardware.records import record_run
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.plan import Plan

_SHORTEST_S = 10  # a shorter run says more about Python than about the device


def calibrate(target: Target, plan: Plan, library_bytes: int, tokens: float, seconds: float) -> None:
    """Record the memory that a worker's libraries took, and how its real speed compared with the plan's."""
    ratio = None  # the real time over the time model's, before any correction
    if target.rates and plan.tokens_per_s and seconds >= _SHORTEST_S:
        planned_seconds = tokens / plan.tokens_per_s
        ratio = target.rates.correction_for(plan.kind_of_work) * seconds / planned_seconds
    record_run(target.name, library_bytes, ratio, plan.kind_of_work)
