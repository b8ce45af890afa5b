"""The rewards that GRPO can learn from. Each built-in one gives a reply from 0 to 1, and a reply gets their sum.

Some give half marks for coming near, since a group teaches nothing until one of its replies does better than another.
This module needs no torch.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import regex
from trickletune.engine.data.reply_parsing import final_number, objects_in, without_reasoning, written_label
from trickletune.engine.data.store import Details
from trickletune.engine.errors import UserError
from trickletune.engine.objective_traits import PYTHON_REWARD
from trickletune.engine.objectives.reward_functions import call_reward_functions
from trickletune.engine.settings import Settings, comma_separated

_LONGEST_SEARCH_S = 2


@dataclass(frozen=True)
class Attempt:
    """A generated reply, and what is stored of the example that it replies to."""

    text: str
    ids: list[int]
    example: Details


def number_reward(reply: str, expected: str) -> float:
    """Give 1 if the reply's final number is the expected reply's."""
    number = final_number(reply)
    return float(number is not None and number == final_number(expected))


def label_reward(reply: str, expected: str) -> float:
    """Give 1 for the expected label alone, and a half if the reply begins with it and goes on."""
    if not expected:
        return 0.0
    if written_label(reply, [expected]):
        return 1.0
    return 0.5 if regex.match(rf"\W*{regex.escape(expected)}(?!\w)", reply, regex.IGNORECASE) else 0.0


def json_reward(reply: str, expected: str, keys: Sequence[str]) -> float:
    """Give a share for being a JSON object, and one for each key. An object within other text gets half of that."""
    found = next(objects_in(reply), None)
    if found is None:
        return 0.0
    credit = (1 + sum(key in found for key in keys)) / (1 + len(keys))
    try:
        return credit if isinstance(json.loads(reply), dict) else credit / 2
    except (ValueError, RecursionError):
        return credit / 2


def pattern_reward(reply: str, pattern: str) -> float:
    """Give 1 if the regular expression is found in the reply."""
    try:
        return float(bool(regex.search(pattern, reply, timeout=_LONGEST_SEARCH_S)))
    except TimeoutError:
        raise UserError(
            "Looking for the reward's pattern in one reply took too long. Start a new run with a simpler pattern, "
            "such as one that does not repeat a repetition."
        ) from None


def length_reward(reply: str, expected: str, words: int) -> float:
    """Give 1 for exactly so many words, and a half for twice or half as many."""
    count = len(reply.split())
    return min(count, words) / max(count, words)


class Rewards:
    """Scores replies by a run's `reward` setting."""

    def __init__(self, settings: Settings) -> None:
        graders: dict[str, Callable[[str, str], float]] = {
            "number": number_reward,
            "label": label_reward,
            "json": partial(json_reward, keys=comma_separated(settings.reward_keys)),
            "length": partial(length_reward, words=settings.reward_words or 1),
        }
        self._graders = [graders[name] for name in settings.rewards if name in graders]
        self._pattern = settings.reward_pattern if "pattern" in settings.rewards else None
        self._has_functions = any(name.startswith(PYTHON_REWARD) for name in settings.rewards)

    def __call__(self, attempts: Sequence[Attempt]) -> list[float]:
        """Return each reply's reward, or NaN if every reward function has declined to judge it."""
        scores: list[list[float | None]] = [self._built_in(attempt) for attempt in attempts]
        if self._has_functions and attempts:
            texts, ids = [attempt.text for attempt in attempts], [attempt.ids for attempt in attempts]
            for rewards in call_reward_functions(texts, ids, [attempt.example.columns for attempt in attempts]):
                for own, reward in zip(scores, rewards, strict=True):
                    own.append(reward)
        given = [[score for score in own if score is not None] for own in scores]
        return [sum(own) if own else math.nan for own in given]

    def _built_in(self, attempt: Attempt) -> list[float | None]:
        """Score the answer that follows any reasoning. A pattern sees the reasoning too, and may ask for some."""
        reply, expected = without_reasoning(attempt.text), (attempt.example.answer or "").strip()
        scores: list[float | None] = [grader(reply, expected) for grader in self._graders]
        return [*scores, pattern_reward(attempt.text.strip(), self._pattern)] if self._pattern else scores
