"""Finds the column in which people or a program have marked each reply as good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_SAYING_GOOD = (
    *("label", "kto_tag", "thumbs", "thumb", "thumbs_up", "feedback", "rating", "vote", "quality", "verdict"),
    *("good", "is_good", "correct", "is_correct", "liked", "helpful", "approved", "accepted", "desirable"),
)
_SAYING_BAD = ("bad", "is_bad", "thumbs_down", "disliked", "flagged")
_MOST_GRADES = 5
_YES, _NO = {"true", "yes", "1", "1.0", "+1"}, {"false", "no", "0", "0.0", "-1", "-1.0"}
_GOOD = {"good", "up", "thumbs up", "like", "liked", "correct", "accepted", "desirable", "\N{THUMBS UP SIGN}"}
_BAD = {
    *("bad", "down", "thumbs down", "dislike", "disliked", "incorrect", "wrong", "rejected", "undesirable"),
    "\N{THUMBS DOWN SIGN}",
}


def _word(value: Any, column: str) -> str:
    """Return a cell in lower case. Feedback that is positive is good, whereas a label that is positive is a class."""
    word = str(value).strip().lower().replace("_", " ")
    return word if column == "label" else {"positive": "good", "negative": "bad"}.get(word, word)


@dataclass(frozen=True)
class Verdicts:
    """A column that judges each row's reply."""

    column: str

    def is_good(self, value: Any) -> bool:
        """Return whether a cell approves of the reply. One such as "unsure" is neither good nor bad."""
        word = _word(value, self.column)
        return word in _GOOD or word in (_NO if self.column in _SAYING_BAD else _YES)

    def is_bad(self, value: Any) -> bool:
        word = _word(value, self.column)
        return word in _BAD or word in (_YES if self.column in _SAYING_BAD else _NO)


def find_verdicts(values: Mapping[str, Sequence[Any]]) -> Verdicts | None:
    """Return the column of verdicts, given the filled cells of the columns that have no other use.

    A rating of 1 to 5 is no verdict, and neither is a label that is 0 throughout, which may be any class.
    """
    for name in (*_SAYING_GOOD, *_SAYING_BAD, "score"):
        words = {_word(value, name) for value in values.get(name, ())}
        is_yes_or_no = words <= _YES | _NO | _GOOD | _BAD and not (name == "label" and words == {"0"})
        has_both_words = bool(words & _GOOD and words & _BAD) and len(words) <= _MOST_GRADES  # and perhaps "unsure"
        if words == {"1", "-1"} or (name != "score" and words and (is_yes_or_no or has_both_words)):
            return Verdicts(name)
    return None
