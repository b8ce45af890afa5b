"""Lets later estimates learn from real updates."""

from collections.abc import Sequence

from engine.hardware.records import record_run
from engine.hardware.target import Target
from engine.planning.planner import Plan
from engine.runs.events import Event

_SHORTEST_S = 10  # less than this says more about Python than about the device


def calibrate(target: Target, plan: Plan, library_bytes: int, steps: Sequence[Event]) -> None:
    """`steps` each have `tokens` and `seconds`."""
    tokens, seconds = (sum(step[key] for step in steps) for key in ("tokens", "seconds"))
    ratio = None
    if target.rates and plan.tokens_per_s and seconds >= _SHORTEST_S:
        ratio = target.rates.correction * plan.tokens_per_s * seconds / tokens
    record_run(target.name, library_bytes, ratio)
