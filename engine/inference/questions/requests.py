"""Makes the requests about a passage, and reads what a writer replies to them."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trickletune.engine.data.content_words import content_words
from trickletune.engine.data.examples import Message
from trickletune.engine.data.passages import Passage, is_a_table_row
from trickletune.engine.data.reply_parsing import objects_in
from trickletune.engine.inference.questions.prompts import LONG, SHORT, Kind, message

_BACKGROUND_SENTENCES = 2
_SHORT_SENTENCE_BYTES = 90
_SENTENCES_PER_GAP = 6
_MOST_FACTS, _MOST_WORDINGS = 6, 5
_IS_ENGLISH = re.compile(r"\b(the|of|and|are|has|by|with|from|for|at)\b|\b(is|was) \w+ed\b", re.IGNORECASE)
_POINTS_BACK = re.compile(r"^(\S+ ){0,2}(his|her|its|their|this|these)\b|\b(he|him|she|it|they|them)\b", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<(\|[^<>]*|\w+_of_turn|\w+\|)>")


class Draft(NamedTuple):
    """One fact of a reply, before it has been checked."""

    questions: list[str]
    answer: str


@dataclass(frozen=True)
class Request:
    """One thing to ask the writer about a sentence."""

    passage: Passage
    sentence: str
    background: tuple[str, ...] = ()
    """The sentences before it or, for a table's row, the table's header."""
    wants_gap: bool = False
    """Whether one of its questions is also made into one that the documents do not answer."""

    @property
    def kind(self) -> Kind:
        return SHORT if len(self.sentence.encode()) <= _SHORT_SENTENCE_BYTES else LONG

    @cached_property
    def id(self) -> str:
        """A hash of what the writer is shown of the document, which therefore outlasts an edit elsewhere."""
        shown = message(self.passage.title, " ".join(self.background), self.sentence)
        return hashlib.sha256(shown.encode()).hexdigest()[:16]

    @property
    def is_english(self) -> bool:
        return bool(_IS_ENGLISH.search(self.sentence))

    @property
    def needed_background(self) -> tuple[str, ...]:
        """The least that makes the sentence clear. Only in English can it be told to need nothing."""
        needs_none = self.is_english and not (_POINTS_BACK.search(self.sentence) or is_a_table_row(self.sentence))
        return () if needs_none else self.background[-1:]

    def conversation(self, for_small_model: bool) -> list[Message]:
        """Return the messages to send. A small model strays into the background, so it gets only what it needs."""
        background = self.needed_background if for_small_model else self.background
        text = message(self.passage.title, " ".join(background), self.sentence)
        harmless = _SPECIAL_TOKEN.sub(r"< \1>", text)  # a server would take these for the real tokens
        return [*self.kind.opening, {"role": "user", "content": harmless}]


def requests_for(passage: Passage) -> Iterator[Request]:
    """Yield a request for each sentence that could state a fact."""
    sentences = passage.sentences
    for place, (sentence, header) in enumerate(zip(sentences, passage.headers, strict=True)):
        before = sentences[max(0, place - _BACKGROUND_SENTENCES) : place]
        background = [header] if header and header != sentence else before
        if len(content_words(sentence)) > 1:
            yield Request(passage, sentence, tuple(background), wants_gap=place % _SENTENCES_PER_GAP == 0)


def drafts_in(reply: str) -> list[Draft]:
    """Return what can be used of a reply. Of JSON that is cut short or broken, that is each whole fact."""
    return [draft for outermost in objects_in(reply) for draft in _drafts_within(outermost)][:_MOST_FACTS]


def _drafts_within(value: Any) -> Iterator[Draft]:
    match value:
        case {"question": str(question), "answer": str() | int() | float() as answer} if question.strip():
            rewordings = value["rewordings"] if isinstance(value.get("rewordings"), list) else []
            questions = [_one_line(each) for each in (question, *rewordings) if isinstance(each, str) and each.strip()]
            yield Draft(questions[:_MOST_WORDINGS], _one_line(str(answer)))
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _drafts_within(inner)


def _one_line(text: str) -> str:
    """Return a text on one line. Half an emoji, which JSON can spell and a file cannot hold, becomes a ?."""
    return " ".join(text.encode(errors="replace").decode().split())
