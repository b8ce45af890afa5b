"""Decides which column is the question and which the answer: as the user said, or by a guess from many rows.

A wrong guess would silently train the wrong thing. So a guess that is not an established shape is stated in a note, and
where two readings are equally likely the user is asked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trickletune.engine.data.cells import is_json, parsed
from trickletune.engine.data.fields import Fields
from trickletune.engine.data.formats.records import Record
from trickletune.engine.data.mapping import ColumnMapping, placeholders
from trickletune.engine.data.names import (
    BETTER,
    CHOSEN,
    CONTEXTS,
    CONVERSATIONS,
    LABELS,
    PASSAGES,
    PROMPTS,
    REJECTED,
    RESPONSES,
    TEXTS,
    has_a_part,
    kind_of_column,
    normalised_name,
)
from trickletune.engine.data.quiz import ANSWER_KEYS, detect_quiz, option_columns
from trickletune.engine.data.templated import LONGEST_OPENING, read_templated
from trickletune.engine.data.verdicts import find_verdicts
from trickletune.engine.settings import Source

# Where a file offers several answers, these pairings are the established ones.
_ESTABLISHED_PAIRS = {
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("problem", "solution"),
    ("query", "response"),
    ("input", "output"),
    ("q", "a"),
    *((text, label) for text in ("text", "sentence") for label in LABELS[:2]),
}
# These rank the kinds of mapping, from the most likely to the least.
_PREFERENCE_PAIR, _CONVERSATION, _ESTABLISHED_PAIR, _PLAUSIBLE_PAIR, _PLAIN_TEXT = range(5)
_QUIZ_STEMS = ("goal", "ctx", "stem", "question_stem")
_MOSTLY = 0.8
_BOOKKEEPING = re.compile(r"(.+_)?(id|index|idx|no|nr|number|date|time|timestamp|url|link|author|lang)")


@dataclass(frozen=True)
class DetectedColumns:
    """A file's columns, and how they will be read."""

    columns: dict[str, str]
    """Each column's name as it is written, by its normalised name, in the file's order."""
    mapping: ColumnMapping
    question: str = ""
    """What the user has to settle before the mapping can be used, if anything."""
    note: str = ""
    """What was guessed, in words for the report."""


class _Head:
    """The first records of a file, column by column."""

    def __init__(self, records: Sequence[Record], source: Source) -> None:
        self.rows = [Fields(record.fields, preferred=source.columns) for record in records]
        self.written = {normalised_name(name): name for record in records for name in record.fields}
        self.written |= {name: row.written(name) for row in self.rows for name in row}
        self.filled: dict[str, list[Any]] = {name: [] for name in self.written}
        """Each column's cells, without the empty ones."""
        for row in self.rows:
            for name in filter(row.__contains__, row):
                self.filled[name].append(row.peek(name))
        self.listing = f"Its columns are: {', '.join(list(self.written.values())[:30])}."

    def asking(self, question: str, mapping: ColumnMapping | None = None) -> DetectedColumns:
        return DetectedColumns(self.written, mapping or ColumnMapping(), f"{question} {self.listing}")


def detect_columns(records: Sequence[Record], source: Source, needs_answers: bool = True) -> DetectedColumns:
    """Work out how to read a file from its first records, as far as the source does not name the columns."""
    head = _Head(records, source)
    named = [*source.columns, *filter(None, [source.rejected_column]), *placeholders(source.prompt_template or "")]
    if missing := [name for name in named if normalised_name(name) not in head.written]:
        return head.asking(f"It has no column called {missing[0]!r}.", _chosen_mapping(source))
    if source.prompt_template and not placeholders(source.prompt_template):
        return head.asking("The question's template names no column. Put a column's name in it, as in {Question}.")
    detected = _checked(head, _chosen_mapping(source)) if source.has_columns else _guessed(head)
    if not needs_answers:
        detected = _prompts_alone(head, source, detected) or detected
    if detected.question:
        return detected
    mapping = replace(detected.mapping, rejected=source.rejected_column and normalised_name(source.rejected_column))
    if source.prompt_template and (mapping.response or not needs_answers):
        mapping = replace(mapping, prompt=None, contexts=(), template=source.prompt_template)
    elif source.prompt_template:
        return head.asking("A question's template needs a column for the answer. Choose one.")
    elif source.context_column:
        mapping = replace(mapping, contexts=_chosen_mapping(source).contexts)
    return replace(detected, mapping=_with_details(head, mapping))


def _prompts_alone(head: _Head, source: Source, detected: DetectedColumns) -> DetectedColumns | None:
    """Return the reading of a file that has questions and no answers, or None if it is not such a file."""
    whole = detected.mapping.whole
    if source.response_column or source.text_column or detected.mapping.response or whole in (*CONVERSATIONS, *CHOSEN):
        return None
    if source.prompt_column or source.prompt_template:
        return DetectedColumns(head.written, _chosen_mapping(source))
    name = next((name for name in PROMPTS if head.filled.get(name)), whole)
    if name is None or any(head.filled.get(answer) for answer in RESPONSES):  # then the user is asked which is meant
        return None
    contexts = tuple(each for each in (*CONTEXTS, *PASSAGES) if each in head.written and each != name)
    return DetectedColumns(head.written, ColumnMapping(name, contexts=contexts))


def _chosen_mapping(source: Source) -> ColumnMapping:
    names = (source.prompt_column, source.response_column, source.text_column)
    prompt, response, whole = (normalised_name(name) if name else None for name in names)
    contexts = tuple(map(normalised_name, source.context_column or ()))
    if whole:
        return ColumnMapping(whole=whole, contexts=contexts)
    return ColumnMapping(prompt, response, contexts=contexts, template=source.prompt_template)


def _checked(head: _Head, mapping: ColumnMapping) -> DetectedColumns:
    """Accept the user's own choice of columns, unless it cannot make an example."""
    if not mapping.whole and not ((mapping.prompt or mapping.template) and mapping.response):
        return head.asking("Choose both the question column and the answer column.", mapping)
    if not mapping.whole and not mapping.template and mapping.prompt == mapping.response:
        return head.asking("The question and the answer are the same column. Choose two different ones.", mapping)
    return DetectedColumns(head.written, mapping)


def _guessed(head: _Head) -> DetectedColumns:
    """Guess the columns by their names or, if no name is a known one, by their order."""
    written, counts = head.written, {name: len(cells) for name, cells in head.filled.items()}
    undecided = head.asking("Choose which column is the question and which is the answer.")
    if {"role", "content"} <= written.keys() or {"from", "value"} <= written.keys():
        return head.asking("It has one turn a row. Put each question and its answer side by side in one row.")
    names = _content_columns([name for name in written if counts[name]] or list(written), head)
    options = known_mappings([name for name in written if name not in CONVERSATIONS or _holds_turns(head, name)])
    # A mapping's coverage is the number of rows that fill its columns. One that covers far fewer is no rival.
    coverage = {m: min(counts[name] for name in m.required) for m in options}
    options = [m for m in options if coverage[m] >= max(coverage.values()) / 2]
    if options:
        best, *others = options
        if rivals := [m for m in others if _rank(m) == _rank(best) and coverage[m] and _occur_together(head, m, best)]:
            either = " or ".join(" and ".join(repr(written[name]) for name in m.required) for m in (best, rivals[0]))
            return head.asking(f"It could be read as {either}. Choose the columns to use.")
        best, rows = _with_passage(head, best), coverage[best]
        detailed = _with_details(head, best)
        placed = detailed.columns
        unused = [n for n in names if n not in placed and not has_a_part(n) and counts[n] >= rows / 2]
        if _rank(best) == _PLAUSIBLE_PAIR and unused and not detailed.quiz:
            return undecided
        return DetectedColumns(written, best, note=_note(best, written, unused))

    plain = [name for name in names if not has_a_part(name)]
    names = plain if len(plain) > 1 or len(names) > 2 else names
    names = _pair_by_words(names) or sorted(names, key=lambda name: kind_of_column(name) == "response")
    if len(names) == 1 and names[0] in (*PROMPTS, *RESPONSES):
        return head.asking(
            f"It has {written[names[0]]!r} but no column to pair with it. Add one, or choose it as plain text."
        )
    if len(names) not in (1, 2):
        return undecided
    passages = tuple(name for name in PASSAGES if name in written and name not in names)
    guess = ColumnMapping(whole=names[0]) if len(names) == 1 else ColumnMapping(names[0], names[1], contexts=passages)
    return DetectedColumns(written, guess, note=_note(guess, written, []))


def _holds_turns(head: _Head, name: str) -> bool:
    """Return whether a column with a name such as `dialogue` has conversations, and not prose to summarise."""
    cells = head.filled[name]
    return not cells or any(
        not isinstance(parsed(cell), str) or read_templated(cell, LONGEST_OPENING) for cell in cells
    )


def _with_passage(head: _Head, mapping: ColumnMapping) -> ColumnMapping:
    """Add a column such as `text` to a question, unless it only repeats the question, as Alpaca's `text` does."""
    name = next((name for name in TEXTS if head.filled.get(name) and name not in mapping.columns), None)
    if name is None or mapping.prompt not in PROMPTS or mapping.contexts:
        return mapping
    repeats = sum(str(row.peek(mapping.prompt)) in str(row.peek(name)) for row in head.rows if name in row)
    return mapping if 2 * repeats > len(head.filled[name]) else replace(mapping, contexts=(name,))


def _with_details(head: _Head, mapping: ColumnMapping) -> ColumnMapping:
    """Add what only the cells can show: a quiz's options, verdicts on the replies, and lists that are spelled out."""
    spelled = frozenset(name for name in mapping.columns if _spells_structure(head, name, name == mapping.response))
    free = [name for name in head.written if head.filled[name] and name not in mapping.required]
    quiz = None
    if mapping.response and (columns := option_columns(free)):
        quiz = detect_quiz(head.rows, columns, mapping.response)
    verdicts = None
    if not quiz and (mapping.whole in CONVERSATIONS or mapping.response in RESPONSES):
        verdicts = find_verdicts({name: head.filled[name] for name in free if name not in mapping.columns})
    return replace(mapping, quiz=quiz, verdicts=verdicts, spelled=spelled)


def _spells_structure(head: _Head, name: str, is_answer: bool) -> bool:
    """Return whether a column's texts are lists or objects that were written out when the table was saved.

    Answers that are valid JSON are taken as they are typed, since a format is often what is being taught. An
    empty object holds nothing to take apart, so it counts as text.
    """
    texts = [cell for cell in head.filled[name] if isinstance(cell, str)]
    spelled = [text for text in texts if parsed(text) not in (text, {})]
    if len(spelled) <= _MOSTLY * len(texts):
        return False
    is_plural = head.written[name].lower() != name
    return is_plural or not all(map(is_json, spelled)) or (not is_answer and name in ("context", *PASSAGES))


def _note(mapping: ColumnMapping, written: dict[str, str], unused: list[str]) -> str:
    """Return a sentence that states the mapping, unless it is an established shape that needs no comment."""
    first, last = (repr(written[name]) for name in (mapping.required[0], mapping.required[-1]))
    if mapping.required[-1] in CHOSEN:
        return ""
    if mapping.whole and mapping.whole not in CONVERSATIONS and (unused or mapping.whole not in TEXTS):
        return f"Only {first} is learned."
    return f"{first} is taken as the question, and {last} as the answer." if _rank(mapping) == _PLAUSIBLE_PAIR else ""


def known_mappings(names: Sequence[str]) -> list[ColumnMapping]:
    """Return every known way to read columns of these names, the most likely first."""

    def among(known: Sequence[str]) -> list[str]:
        return [name for name in known if name in names]

    def pair(prompt: str, response: str) -> ColumnMapping:
        contexts = tuple(name for name in among((*CONTEXTS, *PASSAGES)) if name not in (prompt, response))
        return ColumnMapping(prompt, response, contexts=contexts)

    prompts, quiz = among(PROMPTS), option_columns(names)
    asked = prompts or (among(CONTEXTS) or among(TEXTS))[:1]
    if quiz and (stems := asked or among(_QUIZ_STEMS)) and (keys := among(ANSWER_KEYS)):
        return [pair(stems[0], keys[0])]
    chosen = [name for name in among(CHOSEN) if name not in BETTER or among(REJECTED)]
    responses = [name for name in (*chosen, *among(RESPONSES)) if name not in quiz]
    if not prompts:
        options = [pair(name, response) for name in asked for response in responses or among(LABELS)[:1]]
    elif responses:
        options = [pair(prompt, response) for prompt in prompts for response in responses]
    elif prompts[0] in ("user", "human"):  # beside a text, a user is its author
        options = []
    else:
        options = [pair(prompts[0], label) for label in among((*TEXTS, *LABELS[:2]))[:1]]
    wholes = among(CONVERSATIONS)[:1] or chosen[:1]
    options += [ColumnMapping(whole=name) for name in wholes + among(TEXTS)[:1]]
    # Beside text, a category or a summary is more often a detail about it than something to learn.
    if not prompts and not responses and len(names) > 3 and not among(LABELS[:2]):
        options = [mapping for mapping in options if mapping.whole]
    return sorted(options, key=_rank)


def _rank(mapping: ColumnMapping) -> int:
    """Return how likely a mapping is to be the intended one. A lower rank is more likely."""
    if mapping.response in CHOSEN:
        return _PREFERENCE_PAIR
    if mapping.whole:
        return _PLAIN_TEXT if mapping.whole in TEXTS else _CONVERSATION
    return _ESTABLISHED_PAIR if (mapping.prompt, mapping.response) in _ESTABLISHED_PAIRS else _PLAUSIBLE_PAIR


def _occur_together(head: _Head, one: ColumnMapping, other: ColumnMapping) -> bool:
    """Return whether some row fills the columns of both mappings. If none does, the file mixes two shapes."""
    return any(all(name in row for name in (*one.required, *other.required)) for row in head.rows)


def _pair_by_words(names: list[str]) -> list[str]:
    """Find a question and an answer column under longer names, such as "Customer question", if there is one of each."""
    found = [
        [name for name in names if kind_of_column(name) == kind and len(name) > 1] for kind in ("prompt", "response")
    ]
    return [found[0][0], found[1][0]] if len(found[0]) == len(found[1]) == 1 else []


def _content_columns(names: list[str], head: _Head) -> list[str]:
    """Return the columns that hold content, leaving out ids, dates, row numbers and the like."""

    def is_numbering(name: str) -> bool:
        cells = list(map(str, head.filled[name]))
        if len(names) > 2:
            return name != "label" and not any(re.search(r"[^\W\d]", cell) for cell in cells)
        return len(cells) > 1 and cells in ([str(n) for n in range(first, first + len(cells))] for first in (0, 1))

    return [name for name in names if not _BOOKKEEPING.fullmatch(name) and not is_numbering(name)] or names
