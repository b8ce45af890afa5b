"""A conversation with a run's model, which stays loaded between its turns."""

import logging
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Self, TypedDict

from trickletune.engine.data.examples import Message
from trickletune.engine.errors import UserError
from trickletune.engine.export.needs import wants_single_questions
from trickletune.engine.generation.options import Sampling
from trickletune.engine.inference.tasks import answer_once
from trickletune.engine.inference.turns import ChatOptions, ReplySoFar, Side, forgetting_note
from trickletune.engine.runs.folder import Run
from trickletune.engine.tasks import run_task
from trickletune.engine.workers.chat_client import ChatClient, OnNote, verified_weights

_log = logging.getLogger("trickletune")


class ChatKeywords(TypedDict, total=False):
    """The keywords of `run.chat` and `run.conversation`. `ChatOptions` and `Sampling` describe most of them."""

    base: bool
    system: str | None
    step: int | None
    strength: float
    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float
    seed: int | None
    device: str | None
    memory_gib: float | None


def read_keywords(keywords: ChatKeywords) -> tuple[bool, ChatOptions, dict[str, Any]]:
    """Return whether the base model is meant, the options of its replies, and the settings that are overridden."""
    if unknown := keywords.keys() - ChatKeywords.__annotations__.keys():
        raise TypeError(
            f"There is no option {min(unknown)!r}. The options are {', '.join(ChatKeywords.__annotations__)}."
        )
    given: dict[str, Any] = dict(keywords)
    sampling = Sampling(**{name: given.pop(name) for name in Sampling.__dataclass_fields__ if name in given})
    changes = {name: value for name in ("device", "memory_gib") if (value := given.pop(name, None)) is not None}
    return bool(given.pop("base", False)), ChatOptions(sampling=sampling, **given), changes


def reply_once(run: Run, prompt: str, keywords: ChatKeywords) -> str:
    """Return one reply, from a process that ends with it."""
    base, options, changes = read_keywords(keywords)
    messages = [{"role": "user", "content": prompt}]
    return run_task(answer_once, run.folder, verified_weights(run, options, base), messages, options, changes)


class Conversation:
    """Keeps the messages, and a process that holds the model. Close it, or use it in `with`, to free the memory.

    The process also ends when it has been idle for ten minutes, or when other work needs the device. The next message
    then opens the model again, and the conversation goes on.
    """

    def __init__(
        self, run: Run, keywords: ChatKeywords, remember: bool | None = None, on_note: OnNote = _log.warning
    ) -> None:
        base, self._options, changes = read_keywords(keywords)
        self.tuned_weights = verified_weights(run, self._options, base, on_note)
        self.messages: list[Message] = []
        """The conversation so far, without the system prompt. It may be changed between turns."""
        self.remembers = not wants_single_questions(run) if remember is None else remember
        """Whether the model sees the earlier messages. They make a classifier worse, so by default it does not."""
        self._side: Side = "base" if base else "tuned"
        self._client, self._on_note = ChatClient(run, on_note, **changes), on_note
        self._retries = self._left_out = 0
        self._turns: weakref.WeakSet[Generator[str, None, None]] = weakref.WeakSet()  # one that is dropped stops

    def send(self, message: str) -> str:
        """Return the reply to a message. Both join `messages`."""
        return self._whole(self.stream(message))

    def stream(self, message: str) -> Iterator[str]:
        """Yield the reply in pieces. If the loop is left early, the reply stops, and what has come of it is kept."""
        if not isinstance(message, str):
            raise UserError(f"The message is {message!r}. Give it as text.")
        self._stop()
        self._turns.add(turn := self._take_turn([*self.messages, {"role": "user", "content": message}], self._options))
        return turn

    def retry(self) -> str:
        """Replace the last reply with another, and return that. It is sampled, even in a greedy conversation."""
        return self._whole(self.stream_retry())

    def stream_retry(self) -> Iterator[str]:
        """Do as `retry` does, and yield the reply in pieces."""
        self._stop()
        if len(self.messages) < 2:
            raise UserError("There is no reply to try again. Send a message first.")
        self._retries += 1
        self._turns.add(turn := self._take_turn(self.messages[:-1], self._options.for_retry(self._retries)))
        return turn

    def close(self) -> None:
        """Free the model's memory. The messages stay."""
        self._stop()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _whole(self, pieces: Iterator[str]) -> str:
        deque(pieces, maxlen=0)
        return str(self.messages[-1]["content"])

    def _stop(self) -> None:
        for turn in list(self._turns):
            turn.close()

    def _take_turn(self, messages: list[Message], options: ChatOptions) -> Generator[str, None, None]:
        """Yield the reply's new text. `messages` are unchanged unless some of it comes."""
        sent, seen = "", messages if self.remembers else messages[-1:]
        with closing(self._client.ask({self._side: seen}, options)) as turn:
            for progress in turn:
                if (reply := progress.replies.get(self._side)) is None:
                    continue
                self._mention_forgetting(reply)
                self.messages[:] = [*messages, {"role": "assistant", "content": reply.text}]
                if piece := reply.text[len(sent) :]:
                    sent = reply.text
                    yield piece

    def _mention_forgetting(self, reply: ReplySoFar) -> None:
        if reply.messages_left_out > self._left_out:
            self._on_note(forgetting_note(reply.messages_left_out))
        self._left_out = reply.messages_left_out
