"""Leaves out the oldest exchanges of a conversation that has outgrown the model's context or the memory.

Leaving anything out moves every later token, so the whole KV cache is then computed again. That should be rare. So half
of the room is cleared at once, and later turns keep to the same cut for as long as they fit.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from trickletune.engine.data.examples import Message

Encode = Callable[[list[Message]], list[int]]


class Recent(NamedTuple):
    """The part of a conversation that the model sees."""

    ids: list[int]
    messages_left_out: int


@dataclass
class History:
    """Remembers where one conversation was last cut. The system prompt is not among its messages, and always stays."""

    _left_out: list[Message] = field(default_factory=list)

    def since_the_cut(self, messages: list[Message], encode: Encode) -> Recent:
        """Return the conversation without what was left out before, if it is still the same conversation."""
        count = len(self._left_out)
        if len(messages) <= count or messages[:count] != self._left_out:
            self._left_out, count = [], 0
        return Recent(encode(messages[count:]), count)

    def cut(self, messages: list[Message], encode: Encode, most_tokens: int) -> Recent:
        """Leave out exchanges until the rest has at most so many tokens, or is only the last question."""
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        first = bisect_left(questions[:-1], True, key=lambda index: len(encode(messages[index:])) <= most_tokens)
        self._left_out = messages[: questions[first]]
        return self.since_the_cut(messages, encode)
