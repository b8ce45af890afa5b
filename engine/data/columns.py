"""Which column is the question and which the answer: as the user said, or guessed from many rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.data.formats.records import Record
from engine.data.names import CONTEXTS, CONVERSATIONS, LABELS, PROMPTS, RESPONSES, TEXTS, plain_name
from engine.settings import Source

# Where a file offers several answers, these pairings are the established ones.
_USUAL_PAIRS = {
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
}
_BOOKKEEPING = re.compile(r"(.+_)?(id|index|idx|no|nr|number|date|time|timestamp|url|link|source|author|lang)")


@dataclass(frozen=True)
class Mapping:
    """Columns by their plain names: a prompt and a response, or one that holds whole texts or conversations."""

    prompt: str | None = None
    context: str | None = None
    response: str | None = None
    whole: str | None = None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.prompt, self.context, self.response, self.whole) if name]


@dataclass(frozen=True)
class Understanding:
    columns: dict[str, str]
    """Plain name to the name as written, in the file's order."""
    mapping: Mapping
    question: str = ""
    """What the user has to settle before the mapping can be used."""
    note: str = ""


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != [] and value == value


def understand(records: Sequence[Record], source: Source) -> Understanding:
    written = {plain_name(name): name for record in records for name in record.fields}
    filled = Counter(plain_name(name) for record in records for name, v in record.fields.items() if is_filled(v))
    offer = f"Its columns are: {', '.join(list(written.values())[:30])}."
    given = (source.prompt_column, source.context_column, source.response_column, source.text_column)
    if any(given):
        mapping = Mapping(*(plain_name(name) if name else None for name in given))
        question = ""
        if missing := [name for name in given if name and plain_name(name) not in written]:
            question = f"It has no column called {missing[0]!r}. {offer}"
        elif not mapping.whole and not (mapping.prompt and mapping.response):
            question = f"Choose both the question column and the answer column. {offer}"
        elif not mapping.whole and mapping.prompt == mapping.response:
            question = f"The question and the answer are the same column. Choose two different ones. {offer}"
        return Understanding(written, mapping, question)

    names = [name for name in written if filled[name]] or list(written)
    options = known_mappings(list(written))
    coverage = {m: min(filled[name] for name in m.columns if name != m.context) for m in options}
    options = [m for m in options if coverage[m] >= max(coverage.values()) / 2]
    if options:
        best, *others = options
        rivals = [m for m in others if _rank(m) == _rank(best) and coverage[m] and _together(records, m, best)]
        if not rivals:
            note = "These are preference pairs: the chosen reply is learned, and the rejected one is not used."
            return Understanding(written, best, note=note if "chosen" in best.columns else "")
        either = " or ".join(" and ".join(repr(written[name]) for name in m.columns) for m in (best, rivals[0]))
        return Understanding(written, Mapping(), f"It could be read as {either}. Choose the columns to use. {offer}")

    names = _worded(names) or _substantial(names, records)
    if len(names) == 1 and names[0] in (*PROMPTS, *RESPONSES):
        question = f"It has {written[names[0]]!r} but no column to pair with it. Add one, or choose it as plain text."
        return Understanding(written, Mapping(), question)
    if len(names) == 1:
        return Understanding(written, Mapping(whole=names[0]), note=f"{written[names[0]]!r} is learned as plain text.")
    if len(names) == 2:
        note = f"{written[names[0]]!r} is taken as the question, and {written[names[1]]!r} as the answer."
        return Understanding(written, Mapping(prompt=names[0], response=names[1]), note=note)
    return Understanding(written, Mapping(), f"Choose which column is the question and which is the answer. {offer}")


def known_mappings(names: Sequence[str]) -> list[Mapping]:
    """Every established way to read these columns, the most telling first."""

    def among(known: Sequence[str]) -> list[str]:
        return [name for name in known if name in names]

    prompts, context = among(PROMPTS), next(iter(among(CONTEXTS)), None)
    responses = among(("chosen", *RESPONSES))
    options = [Mapping(prompt, context, response) for prompt in prompts for response in responses]
    if not prompts:
        asked = among(CONTEXTS) or among(TEXTS)
        options += [Mapping(name, None, response) for name in asked[:1] for response in responses or among(LABELS)[:1]]
    elif not responses:
        options += [Mapping(prompts[0], context, label) for label in among((*TEXTS, *LABELS[:2]))[:1]]
    options += [Mapping(whole=name) for name in among(CONVERSATIONS)[:1] + among(("chosen",)) + among(TEXTS)[:1]]
    # Beside text, a category or a summary is more often a detail about it than something to learn.
    if not prompts and not responses and len(names) > 3 and not among(LABELS[:2]):
        options = [mapping for mapping in options if mapping.whole]
    return sorted(options, key=_rank)


def _rank(mapping: Mapping) -> int:
    if mapping.response == "chosen":
        return 0
    if mapping.whole:
        return 4 if mapping.whole in TEXTS else 1
    return 2 if (mapping.prompt, mapping.response) in _USUAL_PAIRS else 3


def _together(records: Sequence[Record], one: Mapping, other: Mapping) -> bool:
    """Whether rows hold both, as opposed to a file that mixes rows of two shapes."""
    wanted = {*one.columns, *other.columns} - {one.context, other.context}
    return any(wanted <= {plain_name(n) for n, v in record.fields.items() if is_filled(v)} for record in records)


def _worded(names: list[str]) -> list[str]:
    """A question and an answer column under longer names, such as "Customer question", if there is one of each."""
    found = [
        [name for name in names if set(name.split("_")) & {word for word in words if len(word) > 1}]
        for words in (PROMPTS[:5], RESPONSES)
    ]
    return [found[0][0], found[1][0]] if len(found[0]) == len(found[1]) == 1 and found[0] != found[1] else []


def _substantial(names: list[str], records: Sequence[Record]) -> list[str]:
    """Without the columns that only keep count."""
    if len(names) <= 2:
        return [name for name in names if not _BOOKKEEPING.fullmatch(name)] or names
    wordy = {plain_name(n) for record in records for n, v in record.fields.items() if re.search(r"[^\W\d]", str(v))}
    return [name for name in names if name in wordy and not _BOOKKEEPING.fullmatch(name)]
