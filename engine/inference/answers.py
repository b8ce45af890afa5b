"""What a batch of prompts asks and gets, and the journal in which answers outlive an interruption."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trickletune.engine.generation.options import GREEDY, Sampling


@dataclass(frozen=True)
class Question:
    """A prompt for a run's model."""

    ids: list[int]
    base: bool
    """True if the base model should reply, and False if the tuned model should."""
    max_new_tokens: int = 0
    labels: tuple[str, ...] = ()
    """If given, nothing is written, and the likeliest of these is chosen instead."""
    strength: float = 1.0
    """How strongly the tuned model's adapter applies."""
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Answer:
    text: str = ""
    stopped: bool = True
    """Whether the reply ended by itself, and not at its limit."""
    label: str | None = None
    confidence: float | None = None
    """The label's probability among the labels."""


class AnswerLog:
    """Answers by their keys, in a file of JSON Lines that only grows. A line that was cut short is asked again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.answers: dict[str, Answer] = {}
        with suppress(OSError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    key, fields = json.loads(line)
                    self.answers[key] = Answer(**fields)

    def add(self, new: dict[str, Answer]) -> None:
        self.answers |= new
        with self._path.open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(f"\n{json.dumps([key, asdict(answer)])}" for key, answer in new.items())


class Journal:
    """A run's answers by their questions, kept in an `AnswerLog`."""

    def __init__(self, path: Path, base_key: str, tuned_key: str) -> None:
        """The keys name the two models' weights, so that no answer passes for another checkpoint's."""
        self._log, self._keys = AnswerLog(path), {True: base_key, False: tuned_key}

    def __contains__(self, question: Question) -> bool:
        return self.key_of(question) in self._log.answers

    def __getitem__(self, question: Question) -> Answer:
        return self._log.answers[self.key_of(question)]

    def key_of(self, question: Question) -> str:
        asked = [self._keys[question.base], vars(question) | {"sampling": vars(question.sampling)}]
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:24]

    def add(self, answered: Iterable[tuple[Question, Answer]]) -> None:
        if new := {self.key_of(question): answer for question, answer in answered}:
            with suppress(OSError):  # a run on a read-only drive can still be scored
                self._log.add(new)
