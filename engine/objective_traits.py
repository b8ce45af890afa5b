"""Describes the training objectives without torch: what data each one reads, and what work it adds to an update.

No other module compares an objective's name. The losses themselves are in `objectives/`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trickletune.engine.errors import UserError
from trickletune.engine.methods import Method

Reads = Literal["examples", "pairs", "verdicts", "prompts"]
"""What a row gives: text to imitate, a chosen and a rejected reply, one reply that is good or bad, or a prompt."""

REWARD_NAMES = ("number", "label", "json", "pattern", "length")
PYTHON_REWARD = "python:"
"""The start of the name under which a run records a reward function that a Python program gave it."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveTraits:
    """The properties of an objective that reading the data, the planner and the trainer depend on."""

    name: str
    """The value of the `objective` setting."""
    reads: Reads
    beta: float | None = None
    """The default of the `beta` setting, which is TRL's."""
    lr_factor: float = 1.0
    """Scales the method's default learning rate."""
    needs_reference_log_probs: bool = False
    """True if the loss compares each reply's log-probability with the one that it had before the first update."""
    learns_prompts: bool = False
    """True if the loss covers the prompt's tokens too."""

    @property
    def imitates(self) -> bool:
        """Whether it only learns to write its examples, so that their loss and their recall say how well it did."""
        return self.reads == "examples"

    @property
    def generates(self) -> bool:
        """Whether each update first has the model write replies of its own."""
        return self.reads == "prompts"

    def check(self, beta: float | None, dtype: str, method: Method) -> None:
        """Refuse settings that contradict this objective."""
        if beta == 0 and self.beta:
            raise UserError(f"With a beta of 0, {self.name} learns no preference. Leave beta empty, or try 0.1.")
        if self.generates and dtype == "int8":
            raise UserError(
                f"Faster arithmetic (int8) does not write replies, and {self.name} must learn in the arithmetic "
                "that wrote them. Turn it off (dtype auto)."
            )
        if self.generates and beta and method.trains_base_weights:
            raise UserError(
                f"With a beta, {self.name} keeps a copy of what it trains, and for the method {method.name} that "
                "is a second model. Leave beta empty, or choose the method lora."
            )


SFT = ObjectiveTraits(name="sft", reads="examples")
DPO = ObjectiveTraits(name="dpo", reads="pairs", beta=0.1, lr_factor=0.25, needs_reference_log_probs=True)
ORPO = ObjectiveTraits(name="orpo", reads="pairs", beta=0.1, learns_prompts=True)
KTO = ObjectiveTraits(name="kto", reads="verdicts", beta=0.1, lr_factor=0.25, needs_reference_log_probs=True)
GRPO = ObjectiveTraits(name="grpo", reads="prompts", beta=0.0, lr_factor=0.4)

OBJECTIVES = {traits.name: traits for traits in (SFT, DPO, ORPO, KTO, GRPO)}


def joined_reward_names(rewards: Sequence[object]) -> str | None:
    """Return a list of rewards as the `reward` setting holds it."""
    if any(map(callable, rewards)):
        raise UserError("Settings hold no code. Give reward functions as TrainingJob(settings, reward_funcs=[...]).")
    return ",".join(map(str, rewards)) or None


def check_rewards(names: Sequence[str], pattern: str | None) -> None:
    """Refuse a reward that does not exist, and a pattern that is no regular expression."""
    for name in names:
        if name not in REWARD_NAMES and not name.startswith(PYTHON_REWARD):
            raise UserError(f"There is no reward {name!r}. Choose from {', '.join(REWARD_NAMES)}.")
    try:
        re.compile(pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(
            f"The setting reward-pattern is not a regular expression ({error}). To look for a bracket or another "
            "sign itself, put a backslash before it."
        ) from None
