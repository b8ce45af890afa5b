"""Notices a run on rewards in which no reply ever does better than another, and says why it learns nothing."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trickletune.engine.events import Note, RepliesCompared
from trickletune.engine.observer import Observer
from trickletune.engine.training.checkpoints import State

WARN_AFTER, GIVE_UP_AFTER = 5, 30
"""Numbers of updates from the start, in which every group's rewards were equal."""


def follow_rewards(
    state: State, figures: Mapping[str, Any], compared: RepliesCompared | None, total: int, observer: Observer
) -> int:
    """Show the best and the worst reply of the update after `state`, and return the run's length from now on.

    If no reply has ever beaten another, say so, and at last give up.
    """
    step = state.step + 1
    if compared:
        observer.emit(replace(compared, step=step))
    state.has_compared |= figures["equal_groups"] < 1
    if state.has_compared:
        return total
    if step >= GIVE_UP_AFTER:
        total = step
    if step in (WARN_AFTER, total):
        observer.emit(Note(message=no_signal_text(figures["reward"])))
    return total


def no_signal_text(reward: float | None) -> str:
    """Explain that nothing is being learned, given the mean reward that the replies get."""
    cause = "all the replies to each prompt got the same reward, and it learns only from replies that beat others."
    if reward is None or math.isnan(reward):
        return f"Nothing has been learned: {cause} No reward function gave a number. Check them."
    if reward <= 0:
        return (
            f"Nothing has been learned: {cause} None earned anything. Say in the system prompt what you want, allow "
            "longer replies (reply-tokens), or first train it on examples and then start from that run's result."
        )
    return (
        f"Nothing has been learned: {cause} They earn {reward:.2f} on average, so this may be too easy, or the reward "
        "may not depend on the reply. Choose harder prompts or another reward."
    )
