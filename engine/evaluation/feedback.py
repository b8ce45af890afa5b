"""Sums up, in figures and in words, how a run on preferences or rewards is doing. This module needs no torch."""

from collections.abc import Sequence
from statistics import fmean

from trickletune.engine.events import Evaluated, Judged, Step
from trickletune.engine.objective_traits import ObjectiveTraits

_RECENT_UPDATES = 10


def figure_of(event: Judged) -> float | None:
    """Return the one figure that says how well it does: the mean reward, or the share that it ranks right."""
    return event.accuracy if event.reward is None else event.reward


def recent_figure(steps: Sequence[Step]) -> float | None:
    figures = [figure for step in steps[-_RECENT_UPDATES:] if (figure := figure_of(step)) is not None]
    return fmean(figures) if figures else None


def figure_text(traits: ObjectiveTraits, figure: float) -> str:
    """Return words that complete "It ..."."""
    if traits.generates:
        return f"earns a reward of {figure:.2f} on average"
    deed = "prefers the better answer" if traits.reads == "pairs" else "tells good replies from bad"
    return f"{deed} {figure:.0%} of the time"


def held_out_text(traits: ObjectiveTraits, evaluations: Sequence[Evaluated]) -> str:
    """Say what the latest evaluation found, and what the first had, or return nothing if none has a figure."""
    before, latest = (figure_of(evaluations[place]) if evaluations else None for place in (0, -1))
    if latest is None:
        return ""
    noun = {"pairs": "pairs", "verdicts": "replies"}.get(traits.reads, "prompts")
    text = f"on {evaluations[-1].examples or 0:,} {noun} that it never saw, it {figure_text(traits, latest)}"
    if before is None or len(evaluations) == 1:
        return text
    if traits.needs_reference_log_probs:  # at first every reply ties with its reference
        return f"{text}, where guessing gives 50%"
    return f"{text}, against {before:{'.2f' if traits.generates else '.0%'}} before"


def brief_text(first: Evaluated, latest: Evaluated) -> str:
    """Sum up two evaluations that have a figure in a few words, for a list of runs."""
    if latest.reward is None:
        return f"ranks {latest.accuracy:.0%} right"
    return f"reward {first.reward:.2f} to {latest.reward:.2f}"


def equal_groups_text(steps: Sequence[Step]) -> str:
    """Say for how many prompts nothing could be learned, in a run on rewards."""
    shares = [step.equal_groups for step in steps if step.equal_groups is not None]
    if not any(shares):
        return ""
    return f"For {fmean(shares):.0%} of the prompts, every reply earned the same, so those were skipped."
