"""Turns an example into the samples that the model trains on.

In a conversation, the loss covers only the replies and their stop tokens. In plain text it covers every token.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from trickletune.engine.data.chat_format import CannotFormat, Chat, ChatFormat
from trickletune.engine.data.encoder import TokenEscaper, unescaped
from trickletune.engine.data.examples import Example, Message
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.reasoning import split_reasoning

_MOST_REPLIES_KEPT_WHOLE = 100
_REPLIES_IN_A_PIECE = 25
"""Each reply is rendered after all the turns before it, so the work grows with the square of a piece's replies."""


@dataclass
class Piece:
    """A text, a conversation, or one of the parts into which a long conversation is divided."""

    samples: list[Sample] = field(default_factory=list)
    full_length: int = 0
    """The number of tokens that its longest sample would have had if nothing had been cut off."""
    answers: list[str] = field(default_factory=list)
    """For a conversation, the text of the last reply in each sample."""
    turns: list[Message] = field(default_factory=list)
    """Its messages up to its last reply, as the chat format has adapted them."""
    replies: int = 0

    def add(self, prompt: list[int], reply: list[int], turns: list[Message]) -> None:
        """Add a reply to the last sample if its prompt extends that, and otherwise as a sample of its own."""
        mask = np.arange(len(prompt) + len(reply)) >= len(prompt)
        if self.samples and prompt[: len(self.samples[-1])] == self.samples[-1].ids.tolist():
            earlier = self.samples.pop()
            mask[: len(earlier)] = earlier.loss_mask
            self.answers.pop()
        self.samples.append(Sample(np.array(prompt + reply), mask))
        self.answers.append(unescaped(split_reasoning(turns[-1])[1]))
        self.turns, self.replies = turns, self.replies + 1


@dataclass
class Tokenised:
    """What one example gave, and what the report should say about it."""

    pieces: list[Piece] = field(default_factory=list)
    problem: str = ""
    """Why the example was shortened or, if there are no samples, skipped."""
    changes: list[str] = field(default_factory=list)
    """How it was reshaped to suit the chat format."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for piece in self.pieces for sample in piece.samples]

    @property
    def full_length(self) -> int:
        return max((piece.full_length for piece in self.pieces), default=0)


class Tokeniser:
    """Tokenises examples in one chat format, within a length limit for conversations and one for plain text."""

    def __init__(self, chat_format: ChatFormat, limit: int, text_limit: int | None = None) -> None:
        self._format, self._limit, self._text_limit = chat_format, limit, text_limit or limit
        self._escape = TokenEscaper(chat_format.encoder.special)

    def __call__(self, example: Example) -> Tokenised:
        if "text" in example:
            return self._text(example["text"])
        try:
            return self._conversation(self._format.adapt(example["messages"], example.get("tools")))
        except CannotFormat as error:
            return Tokenised(problem=f"the model's chat template refuses it ({error})")

    def _text(self, text: str) -> Tokenised:
        """Cut a text into windows, so that each of its tokens is predicted exactly once.

        A window opens with BOS or, if the tokenizer has none, with the previous window's last token.
        """
        encoder = self._format.encoder
        end = encoder.tokenizer.eos_token_id
        ids = [*encoder.encode(self._escape(text)), self._format.stop_id if end is None else end]
        context_tokens = max(1, len(encoder.start_ids))
        step = self._text_limit - context_tokens
        samples = []
        for first in range(0 if encoder.start_ids else 1, len(ids), step):
            window = (encoder.start_ids or [ids[first - 1]]) + ids[first : first + step]
            samples.append(Sample(np.array(window), np.arange(len(window)) >= context_tokens))
        return Tokenised([Piece(samples, max(map(len, samples), default=0))], "" if samples else "it has no tokens")

    def _conversation(self, chat: Chat) -> Tokenised:
        """Make samples in which each reply follows exactly the prompt that it would get in chat.

        Replies share a sample for as long as each prompt extends the tokens so far. Where a template rewrites earlier
        turns, as Qwen3's does when it drops their reasoning, a reply starts a sample of its own.

        A reply that does not fit starts a new piece. That has the system prompt and, if there is room, the exchange
        before it, which is not learned again.
        """
        messages, result = chat.messages, Tokenised([Piece()], changes=chat.changes)
        replies = [
            n for n, turn in enumerate(messages) if n and turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        most_replies = _REPLIES_IN_A_PIECE if len(replies) > _MOST_REPLIES_KEPT_WHOLE else len(replies)
        questions = question_starts(messages)
        start, overflowed = 0, -1
        skipped = range(0)  # the early steps of a very long answer to one question, which a later piece goes without
        for number, index in enumerate(replies):
            piece, asked = result.pieces[-1], bisect_right(questions, index) - 1
            if asked == overflowed:  # a later step in answering the same question would be longer still
                continue
            later_starts = [each for each in questions[max(0, asked - 1) : asked + 1] if each > start]
            is_full = piece.replies >= most_replies
            if is_full and not later_starts:
                result.pieces.append(piece := Piece())
                skipped, is_full = range(replies[bisect_right(replies, start)], replies[number - 1]), False
            for first in later_starts if is_full else [start, *later_starts]:
                history = chat.turns_between(first, index)
                if skipped and first < skipped.start:
                    history = chat.turns_between(first, skipped.start) + messages[skipped.stop : index]
                prompt, reply = self._format.exchange_ids(history, messages[index], chat.tools)
                if len(prompt) + len(reply) <= self._limit:
                    break
            if first > start:
                result.pieces.append(piece := Piece())
                start = first
            piece.full_length = max(piece.full_length, len(prompt) + len(reply))
            if len(prompt) + len(reply) > self._limit:
                overflowed = asked
                result.problem, reply = self._cut(prompt, reply, result)
            if reply:
                piece.add(prompt, reply, [*history, messages[index]])
        if not replies:
            result.problem = "it has no reply to learn"
        return result

    def _cut(self, prompt: list[int], reply: list[int], so_far: Tokenised) -> tuple[str, list[int]]:
        """Return the words for a reply that fits in no piece, and what to learn of it: a part, if it is the first."""
        if any(piece.samples for piece in so_far.pieces):
            return so_far.problem or "one of its later replies is past the length limit", []
        if len(prompt) >= self._limit:
            return "its prompt alone is longer than the length limit", []
        return "its reply is cut off at the length limit", reply[: self._limit - len(prompt)]


def question_starts(messages: list[Message]) -> list[int]:
    """Return the places where a piece may begin: at the start, and wherever the user speaks after a reply.

    A format without tools has the user give their results, and those are no questions.
    """
    follow_a_reply = (n for n, (before, _) in enumerate(pairwise(messages), 1) if before["role"] == "assistant")
    asking = (n for n in follow_a_reply if messages[n]["role"] == "user")
    return [0, *(n for n in asking if not unescaped(messages[n]["content"]).startswith("<tool_response>"))]
