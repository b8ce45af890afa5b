"""Says what a turn of a chat asks for, and how far its replies have come. This module needs no torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from trickletune.engine.data.examples import Message
from trickletune.engine.errors import UserError
from trickletune.engine.generation.options import GREEDY, Sampling
from trickletune.engine.runs.strength import AS_TRAINED

Side = Literal["base", "tuned"]
"""Which of a run's two models replies."""
Phase = Literal["waiting", "opening", "reading", "replying", "done"]

RETRY_TEMPERATURE = 0.8


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """All that a reply depends on, apart from the run and the messages."""

    system: str | None = None
    """The system prompt. None is the one that the run was trained with, if any."""
    step: int | None = None
    """The update whose checkpoint replies. None is the run's result."""
    strength: float = AS_TRAINED
    max_new_tokens: int = 256
    sampling: Sampling = GREEDY

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise UserError("max_new_tokens must be a whole number of 1 or more.")
        if not isinstance(self.system, str | None):
            raise UserError(f"The system prompt is {self.system!r}. Give it as text.")

    def for_retry(self, number: int) -> Self:
        """Return the options for another try at a message. Greedy decoding or the same seed would repeat the reply."""
        sampling = replace(self.sampling, temperature=RETRY_TEMPERATURE) if self.sampling.is_greedy else self.sampling
        seed = None if sampling.seed is None else (sampling.seed + number) % 2**63
        return replace(self, sampling=replace(sampling, seed=seed))


@dataclass(frozen=True)
class TurnRequest:
    """Asks one model or both for a reply."""

    conversations: dict[Side, list[Message]]
    """The whole conversation of each model that is to reply, which ends with the user's message."""
    options: ChatOptions
    tuned_weights: Path | None
    """The folder that `options.step` stands for. Without one, only the base model can reply."""


@dataclass(frozen=True)
class ReplySoFar:
    text: str = ""
    """Until the reply has ended, this leaves out any end that later tokens may change."""
    ending: Literal["finished", "at its limit"] | None = None
    messages_left_out: int = 0
    """How many of the oldest messages the model does not see, for lack of room."""


@dataclass(frozen=True)
class TurnProgress:
    phase: Phase
    """Waiting is for another borrower of the device, and reading is the prefill."""
    replies: dict[Side, ReplySoFar] = field(default_factory=dict)
    computed_tokens: int = 0
    """The tokens that have gone through the model in this turn. Those that the cache held are not among them."""
    seconds_left: float = 0
    """The most time that the open model's replies can still take, or 0 while the pace is unknown."""


def forgetting_note(messages_left_out: int) -> str:
    return f"The chat has outgrown the model's room, so it no longer sees the first {messages_left_out:,} messages."
