"""Adds to the time model what an objective does without gradients: its reference, its KL estimate and its rollouts."""

from trickletune.engine.hardware.rates import Rates
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.generation_speed import generation_seconds, whole_job
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.speed import update_seconds
from trickletune.engine.planning.update import describe_update
from trickletune.engine.planning.workload import Workload
from trickletune.engine.settings import Settings


def forward_share(work: Workload, layout: Layout, target: Target) -> float:
    """Return the share of an update's time that one trip forward through its samples takes."""
    update = describe_update(work, layout, target)
    return 1 / (update.forward_trips + update.backward_share)


def whole_update_seconds(settings: Settings, work: Workload, layout: Layout, target: Target, rates: Rates) -> float:
    """Return the time of a typical update, with whatever its objective does before the gradients."""
    seconds = update_seconds(work, layout, target, rates)
    if settings.objective_traits.reads == "verdicts" or (work.rollouts and settings.beta):
        seconds *= 1 + forward_share(work, layout, target)
    if work.rollouts:
        seconds += generation_seconds(work.rollouts, layout, target, rates, whole_job(work.rollouts, layout))
    return seconds


def reference_seconds(
    settings: Settings, work: Workload, layout: Layout, target: Target, rates: Rates, updates: int
) -> float:
    """Return the time that measuring the reference takes, which is done once for each example that the run meets."""
    if not settings.objective_traits.needs_reference_log_probs:
        return 0
    assert settings.batch
    trips = 2 if settings.objective_traits.reads == "verdicts" else 1
    one_trip = update_seconds(work, layout, target, rates) * forward_share(work, layout, target)
    return trips * one_trip * min(updates, work.examples / settings.batch)
