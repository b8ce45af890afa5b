"""Compares many plans, to say what a computer can train and what more memory would buy."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from trickletune.engine.hardware.target import Target
from trickletune.engine.methods import LORA, QLORA
from trickletune.engine.planning.catalogue import CatalogueModel, catalogue, size_label
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.units import GIB, duration_text

EXAMPLES, LENGTH = 1000, 256
"""Computers are compared by a standard job: one epoch of this many examples, of this many tokens each."""
_COMFORTABLE_S, _OVERNIGHT_S = 3600, 10 * 3600
# A computer's tier goes by the parameters of the largest model that it trains overnight.
_TIERS = ((25e9, "Workstation"), (7e9, "Strong"), (1e9, "Everyday"), (0, "Modest"))
_ALSO_COMPARED = ("Qwen/Qwen2.5-72B-Instruct",)  # compared for their size, though not recommended
_BUDGETS_COMPARED = 8


def quickest_plan(model: CatalogueModel, target: Target, length: int = LENGTH) -> Plan | None:
    """Return the faster of the LoRA and QLoRA plans for the standard job at this length, or None if neither fits."""
    if length > model.shape.context:
        return None
    settings = Settings(model=model.id, seq_len=length, epochs=1, holdout=0)
    planners = (
        Planner(replace(settings, method=method.name), model.shape, target, np.full(EXAMPLES, length))
        for method in (LORA, QLORA)
    )
    plans = [plan for plan in map(Planner.plan, planners) if plan.fits]
    return max(plans, key=lambda plan: plan.tokens_per_s or 0, default=None)


def job_seconds(plan: Plan) -> float:
    """Return the middle of a plan's range of times, or infinity if it has none."""
    return statistics.geometric_mean(plan.seconds) if plan.seconds else math.inf


def _one_of_each_size() -> list[CatalogueModel]:
    """Return one good model of each size, the smallest first."""
    return [model for model in catalogue().values() if model.recommended or model.id in _ALSO_COMPARED]


@dataclass(frozen=True)
class Outlook:
    """What a computer can train, as the Hardware tab shows it."""

    tier: str
    comfortable: str | None
    """The largest model that does the standard job within an hour."""
    overnight: str | None
    """The largest model that does it within ten hours."""
    recommended: str
    lines: list[str]


def outlook(target: Target) -> Outlook:
    """Time the standard job for a model of each size, on a target whose rates are known."""
    timed = [(model, job_seconds(plan)) for model in _one_of_each_size() if (plan := quickest_plan(model, target))]
    comfortable, overnight = (
        next((pair for pair in reversed(timed) if pair[1] <= most), None) for most in (_COMFORTABLE_S, _OVERNIGHT_S)
    )
    lines = [
        f"{label}: models of up to {size_label(pair[0].shape.parameters)} weights, such as {pair[0].id} "
        f"(about {duration_text(pair[1])})."
        for label, pair in (("Comfortably", comfortable), ("Overnight", overnight))
        if pair and (label == "Comfortably" or pair != comfortable)
    ]
    lines = lines or ["Even the smallest model needs more than a night for that, so use fewer or shorter examples."]
    size = overnight[0].shape.parameters if overnight else 0
    recommendable = [model.id for model, seconds in timed if model.recommended and seconds <= _COMFORTABLE_S]
    return Outlook(
        tier=next(name for least, name in _TIERS if size >= least),
        comfortable=comfortable[0].id if comfortable else None,
        overnight=overnight[0].id if overnight else None,
        recommended=recommendable[-1] if recommendable else _one_of_each_size()[0].id,
        lines=[*lines, f"Times are for {EXAMPLES:,} examples of {LENGTH} tokens, each seen once."],
    )


def by_size_and_length(target: Target, lengths: Sequence[int]) -> Iterator[tuple[CatalogueModel, list[Plan | None]]]:
    """Yield a model of each size, with its quickest plan at each length."""
    return ((model, [quickest_plan(model, target, length) for length in lengths]) for model in _one_of_each_size())


def by_budget(planner: Planner) -> list[Plan]:
    """Return plans for a series of budgets, from the least that fits to all that is free or that the run can use."""
    settings = planner.fitter().settings

    def within(gib: float) -> Plan:
        return replace(planner, settings=replace(settings, memory_gib=gib)).plan()

    least, free = within(0.01).peak_gib + 0.005, planner.target.free_bytes / GIB
    if least > free:
        return []
    most = min(free, max(least * 1.2, within(free).peak_gib * 1.15))
    return [plan for plan in map(within, np.geomspace(least, most, _BUDGETS_COMPARED).tolist()) if plan.fits]
