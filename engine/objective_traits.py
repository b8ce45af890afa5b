"""Describes the training objectives without torch: what data each one reads, and what work it adds to an update.

No other module compares an objective's name. The losses themselves are in `objectives/`.
"""

from dataclasses import dataclass
from typing import Literal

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


SFT = ObjectiveTraits(name="sft", reads="examples")
DPO = ObjectiveTraits(name="dpo", reads="pairs", beta=0.1, lr_factor=0.25, needs_reference_log_probs=True)
ORPO = ObjectiveTraits(name="orpo", reads="pairs", beta=0.1, learns_prompts=True)
KTO = ObjectiveTraits(name="kto", reads="verdicts", beta=0.1, lr_factor=0.25, needs_reference_log_probs=True)
GRPO = ObjectiveTraits(name="grpo", reads="prompts", beta=0.0, lr_factor=0.4)

OBJECTIVES = {traits.name: traits for traits in (SFT, DPO, ORPO, KTO, GRPO)}
