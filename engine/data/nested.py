"""Divides a record that holds many examples, such as an article of SQuAD or a text file of questions and answers."""

from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from typing import Any

from trickletune.engine.data.cells import is_filled, parsed
from trickletune.engine.data.fields import Fields
from trickletune.engine.data.formats.records import Record
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.names import (
    CONTENT_KEYS,
    CONVERSATIONS,
    HISTORIES,
    RESPONSES,
    ROLES,
    SPEAKER_KEYS,
    kind_of_column,
    normalised_name,
)
from trickletune.engine.data.quiz import with_plain_options
from trickletune.engine.data.templated import END_OF_TEXT, Turns, keeps_markers, read_templated

_NESTING = ("translation", "questions", "qas", "paragraphs", "answers", "options", "choices")
"""A table may spell these out in a cell."""
_TITLE = "text above the first turn"
_LONGEST_TITLE = 300


def flattened(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a record for each question in a nested list of questions and answers, with the values from around it."""
    for record in records:
        spelled = {name: parsed(record.fields[name]) for name in _NESTING if name in record.fields}
        if isinstance(spelled.get("answers"), dict):  # it nests no examples, and its column shows whether it is text
            del spelled["answers"]
        fields = record.fields | spelled
        if any(isinstance(value, list | dict) for value in fields.values()):
            yield from (Record(record.number, each) for each in _flatten(fields))
        else:
            yield record


def _flatten(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if isinstance(languages := fields.get("translation"), dict):
        fields = _merged(languages, {name: value for name, value in fields.items() if name != "translation"}, "outer")
    fields = with_plain_options(_with_columns_zipped(fields))
    if isinstance(question := fields.get("question"), dict) and "stem" in question:  # as ARC was first published
        rest = {name: value for name, value in question.items() if name != "stem"}
        fields = _merged(fields | {"question": question["stem"]}, rest, "question")
    nested = next((name for name, value in fields.items() if _lists_questions(name, value)), None)
    if nested is None or {"prompt", "response"} <= set(map(kind_of_column, fields.keys() - {nested})):
        yield fields
        return
    around = {name: value for name, value in fields.items() if name != nested}
    for item in fields[nested]:
        yield from _flatten(_merged(item, around, "outer"))


def _with_columns_zipped(fields: dict[str, Any]) -> dict[str, Any]:
    """Pair up lists of `questions`, `answers` and perhaps `options` that run side by side, as RACE has them."""
    questions = fields.get("questions")
    if not isinstance(questions, list) or not all(isinstance(question, str) for question in questions):
        return fields
    names = {"questions": "question", "answers": "answer", "options": "options"}
    lists = {name: fields[name] for name in names if isinstance(fields.get(name), list)}
    if "answers" not in lists or len(set(map(len, lists.values()))) > 1:
        return fields
    rows = [dict(zip(map(names.get, lists), row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return {name: value for name, value in fields.items() if name not in lists} | {"qas": rows}


def _merged(own: dict[str, Any], others: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return both objects' values. Where they share a name, the other's gets a prefix, so that neither is lost."""
    merged = dict(own)
    for name, value in others.items():
        while name in merged:
            name = f"{prefix} {name}"
        merged[name] = value
    return merged


def _lists_questions(name: str, value: Any) -> bool:
    """Return whether a value lists objects that have a question and an answer, or that list such objects in turn."""
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        return False
    if normalised_name(name) in (*CONVERSATIONS, *HISTORIES, *RESPONSES):
        return False
    has_both = {"prompt", "response"} <= set(map(kind_of_column, value[0]))
    return has_both or any(_lists_questions(*entry) for item in value for entry in item.items())


def named_speakers_list(record: Record) -> str | None:
    """Return the column in which a record lists messages by people's names, and not by roles such as "user"."""
    for name, value in record.fields.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            turns = list(map(Fields, value))
            speakers = {str(turn.peek(turn.first((*SPEAKER_KEYS, "name")))).lower() for turn in turns}
            has_words = all(isinstance(turn.peek(turn.first(CONTENT_KEYS)), str) for turn in turns)
            has_names = "none" not in speakers and speakers.isdisjoint(ROLES.keys() - {"system"})
            if normalised_name(name) in CONVERSATIONS and has_words and has_names:
                return name
    return None


def one_message_a_row(records: Iterable[Record]) -> Iterator[Record]:
    """Spread such lists out as a table of speaker and message, which is read as a chat log."""
    for record in records:
        if name := named_speakers_list(record):
            around = {key: value for key, value in record.fields.items() if key != name}
            for message in record.fields[name]:
                yield Record(record.number, _merged({"conversation id": record.number} | message, around, "outer"))
        else:
            yield Record(record.number, {}, record.problem or "it has no list of messages by named speakers")


def divided_documents(records: Iterable[Record], ledger: Ledger) -> Iterator[Record]:
    """Yield a document as the conversations that it spells out, or as the texts between its end-of-text tokens."""
    number = 0
    for record in records:
        if record.fields.keys() != {"text"}:  # a text file that holds a table or JSON
            yield record
            continue
        for text in filter(is_filled, END_OF_TEXT.split(record.fields["text"])):
            for fields in _examples_in(text, ledger):
                number += 1
                yield Record(number, fields)


def one_question_a_line(records: Iterable[Record]) -> Iterator[Record]:
    """Yield each line of a document as a prompt, for an objective that has no use for plain text."""
    numbers = count(1)
    for record in records:
        if record.fields.keys() == {"text"}:
            lines = zip(record.fields["text"].splitlines(), numbers, strict=False)
            yield from (Record(number, {"prompt": line.strip()}) for line, number in lines if line.strip())
        else:
            yield record


def _examples_in(text: str, ledger: Ledger) -> Iterator[dict[str, Any]]:
    found = read_templated(text, most_above=max(_LONGEST_TITLE, len(text) // 10))
    is_quoted = bool(found and found.above) and ("```" in text or len(found.turns if found else ()) < 4)
    if found is None or is_quoted or keeps_markers(ledger):
        yield {"text": text}
        return
    if found.above and ledger.admits("part", _TITLE):
        yield {"text": found.above}
    for turns in _conversations(found.turns, found.are_separate_questions):
        yield {"messages": [{"role": role, "content": content} for role, content in turns]}


def _conversations(turns: Turns, are_separate_questions: bool) -> Iterator[Turns]:
    """Divide turns before each system turn and, in a list of questions and answers, after each answer."""
    start = 0
    for index, ((before, _), (role, _)) in enumerate(pairwise(turns), 1):
        if role == "system" or (are_separate_questions and before == "assistant"):
            yield turns[start:index]
            start = index
    yield turns[start:]
