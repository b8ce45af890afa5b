"""Notices a run on rewards in which no reply ever does better than another, and says why it learns nothing."""

import math

WARN_AFTER, GIVE_UP_AFTER = 5, 30
"""Numbers of updates from the start, in which every group's rewards were equal."""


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
