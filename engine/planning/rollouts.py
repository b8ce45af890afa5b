"""Plans a run on rewards, each of whose updates first generates a group of replies to each prompt, and then trains."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.labels import could_be_a_label
from trickletune.engine.data.reply_parsing import final_number
from trickletune.engine.data.store import TokenStore
from trickletune.engine.objective_traits import REWARD_NAMES
from trickletune.engine.planning.workload import TypicalUpdate, Workload
from trickletune.engine.settings import Settings

TESTED_REPLIES = 4
"""The number of replies to each held-out prompt in an evaluation."""
_USUAL_REPLY_TOKENS = 96
_REPLY_TOKENS_BY_REWARD = {"label": 16, "number": 256}  # a sum needs room for its working
_TOKENS_PER_WANTED_WORD = 3  # so that a reply of twice the length still ends, and is told apart from a longer one
_EXPECTED: dict[str, Callable[[str], bool]] = {
    "number": lambda text: final_number(text) is not None,
    "label": could_be_a_label,
}


def reward_obstacle(settings: Settings, store: TokenStore | None) -> str | None:
    """Say why a run on rewards cannot start: it has none, or lacks what one of them needs."""
    if not settings.objective_traits.generates:
        return None
    if not settings.rewards:
        return f"No reward is chosen, and it learns only from rewards. Choose one or more of {', '.join(REWARD_NAMES)}."
    if "pattern" in settings.rewards and not settings.reward_pattern:
        return "The reward pattern needs a pattern to look for (reward-pattern). Give one."
    if "length" in settings.rewards and not settings.reward_words:
        return "The reward length needs a number of words (reward-words). Give one."
    for name, can_be_compared in _EXPECTED.items():
        if (
            store
            and name in settings.rewards
            and not any(can_be_compared(each.answer or "") for each in store.details())
        ):
            return (
                f"The reward {name} compares each reply with the right {name}, and no example has one. Add a column "
                "of answers, or choose another reward."
            )
    return None


def default_reply_tokens(settings: Settings) -> int:
    """Return a limit that leaves room for a reply which earns all of the run's rewards."""
    needs = _REPLY_TOKENS_BY_REWARD | {"length": max(32, _TOKENS_PER_WANTED_WORD * (settings.reward_words or 0))}
    return max((needs.get(name, _USUAL_REPLY_TOKENS) for name in settings.rewards), default=_USUAL_REPLY_TOKENS)


def with_rollouts(prompts: Workload, settings: Settings, most_prompts: int) -> Workload:
    """Turn the workload of some prompts into that of generating replies to them, and of training on those.

    `most_prompts` is the most that one process gets in an update. Every reply is taken to go on to its limit.
    """
    typical, group, reply = prompts.typical, settings.group_size, settings.reply_tokens
    assert typical and reply
    repeated = typical.length * (group - 1) / group
    generating = replace(
        prompts,
        examples=most_prompts * group,
        reply_tokens=reply,
        dropout=False,
        typical=replace(typical, shared_prefix=repeated),
    )
    length = min(typical.length + reply, prompts.shape.context)
    return replace(
        prompts,
        rollouts=generating,
        longest=generating.longest_sequence,
        update_tokens=group * (prompts.update_tokens + most_prompts * reply),
        lengths_vary=True,
        keeps_reference_adapter=bool(settings.beta and settings.from_adapter),
        typical=TypicalUpdate(
            examples=typical.examples * group,
            length=length,
            shared_prefix=repeated,
            supervised_share=1 - typical.length / length,
        ),
    )


def update_tokens(lengths: NDArray[np.int64], reply_tokens: float | None, group_size: int) -> int:
    """Return an update's tokens: its examples', and those of any replies that it wrote, given their mean length."""
    return int(lengths.sum()) + round((reply_tokens or 0) * group_size * len(lengths))
