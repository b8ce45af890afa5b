"""Measures whether a run has lost what the model could do before: general knowledge, and an earlier run's task."""

import json
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from trickletune.assets import ASSETS
from trickletune.engine.inference.answers import Answer
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.inference.scoring.evidence import clearly_beats, gain_interval
from trickletune.engine.inference.scoring.grading import Graded
from trickletune.engine.runs.scorecard import Retention

QUIZ_REPLY_TOKENS = 32
_LEAST_LOSS = 0.15  # of what it could do before


class QuizItem(NamedTuple):
    question: str
    accepted: list[str]
    """A reply is right if it has any of these words."""


def _bundled(part: str) -> list[Any]:
    return list(json.loads((ASSETS / "general_questions.json").read_bytes())[part])


def quiz() -> list[QuizItem]:
    """Return the general questions that test for forgetting. They are model-written."""
    return [QuizItem(question, accepted) for question, *accepted in _bundled("quiz")]


def rehearsal_questions() -> list[str]:
    """Return the questions whose answers a run can mix in. None is in the quiz, which so stays a fair test."""
    return _bundled("rehearsal")


def general_prompt(prompter: Prompter, question: str) -> list[int]:
    """Return a general question's tokens, as chat would ask it or, of a model that only continues text, as a cue."""
    content = f"Question: {question}\nAnswer:" if prompter.continues else question
    return prompter.ids([{"role": "user", "content": content}])


def quiz_retention(base: Sequence[Answer], tuned: Sequence[Answer]) -> Retention:
    before, after = (list(map(_is_right, quiz(), answers)) for answers in (base, tuned))
    return _retention_of_accuracy(before, after)


def task_retention(before: Graded, after: Graded) -> Retention:
    """Compare two models on an earlier run's test."""
    if "accuracy" in before.metrics:
        return _retention_of_accuracy(before.are_right, after.are_right)
    old, new, gain = fmean(before.credits), fmean(after.credits), gain_interval(before.credits, after.credits)
    has_forgotten = gain is not None and gain[1] < 0 and new <= (1 - _LEAST_LOSS) * old
    examples = len(before.grades)
    return Retention(examples=examples, before=100 * old, after=100 * new, metric="chrf", has_forgotten=has_forgotten)


def _retention_of_accuracy(before: list[bool], after: list[bool]) -> Retention:
    has_forgotten = clearly_beats(before, after) and sum(after) <= (1 - _LEAST_LOSS) * sum(before)
    return Retention(examples=len(before), before=fmean(before), after=fmean(after), has_forgotten=has_forgotten)


def _is_right(item: QuizItem, answer: Answer) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", answer.text, re.IGNORECASE) for word in item.accepted)
