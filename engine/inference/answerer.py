"""The protocol for anything that replies to conversations."""

from collections.abc import Sequence
from typing import Protocol

from trickletune.engine.data.examples import Message
from trickletune.engine.generation.options import GREEDY, Sampling


class Answerer(Protocol):
    """Replies to a list of prompts. The caller does not know where the model runs, or in what format."""

    def answer(
        self, conversations: Sequence[list[Message]], max_new_tokens: int, sampling: Sampling = GREEDY
    ) -> list[str]:
        """Return a reply to each conversation, in order. Each conversation ends with the user's message.

        A conversation that is given several times is sampled anew each time.
        """
