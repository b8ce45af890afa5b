"""Holds what has been said in the Try tab's chat, and gives each model its own view of that."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from trickletune.engine.data.examples import Message
from trickletune.engine.inference.turns import ChatOptions, ReplySoFar, Side

_numbers = itertools.count()


def _new_key() -> str:
    return str(next(_numbers))


@dataclass(eq=False)
class Reply:
    """One model's reply to a question, and what it was generated from."""

    side: Side
    messages: list[Message]
    options: ChatOptions
    so_far: ReplySoFar = field(default_factory=ReplySoFar)
    mark: str = ""
    """What the user has taught with it, in words."""
    key: str = field(default_factory=_new_key)
    """What the page's buttons call it. It changes when the reply is taught, which closes the page's editor."""

    @property
    def text(self) -> str:
        return self.so_far.text

    def note_taught(self, mark: str) -> None:
        self.mark, self.key = mark, _new_key()


@dataclass(eq=False)
class Turn:
    """A question and its replies: the base model's if it was asked, and the tuned model's last two tries."""

    question: str
    base: Reply | None = None
    tries: list[Reply] = field(default_factory=list)
    preferred: Reply | None = None
    """The reply that the user has corrected or marked as better."""

    @property
    def replies(self) -> list[Reply]:
        return [*filter(None, [self.base]), *self.tries]

    def text_for(self, side: Side) -> str:
        """Return the reply that a model remembers: its own or, for the tuned one, that which the user preferred."""
        first_choice = self.base if side == "base" else self.preferred
        return next((reply.text for reply in (first_choice, *reversed(self.tries)) if reply and reply.text), "")

    def rival_of(self, reply: Reply) -> Reply | None:
        """Return the reply that a click on "This is better" sets this one above: the latest that differs from it."""
        others = (other for other in reversed(self.replies) if other.text.strip() not in ("", reply.text.strip()))
        return next(others, None)


def conversation(earlier: Sequence[Turn], question: str, side: Side) -> list[Message]:
    """Return the chat as one model sees it, ending with the question. A turn that got no reply is left out."""
    exchanges = [(("user", turn.question), ("assistant", text)) for turn in earlier if (text := turn.text_for(side))]
    pairs = [*itertools.chain.from_iterable(exchanges), ("user", question)]
    return [{"role": role, "content": content} for role, content in pairs]
