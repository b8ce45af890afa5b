"""Keeps track of which requests are done, and makes the pairs from their replies.

A request is done if the earlier file has pairs from it, which are kept as the user left them, or if the writer's log
has its reply. A reply joins that log as it ends, unless nothing in it can be read.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from trickletune.engine.cache import cache_folder
from trickletune.engine.data.content_words import content_words
from trickletune.engine.data.formats.records import excerpt
from trickletune.engine.data.library import Library
from trickletune.engine.data.passages import Passage
from trickletune.engine.data.twins import plain_words
from trickletune.engine.data.written import DONT_KNOW, Origin, Pair, PairsFile
from trickletune.engine.inference.answers import AnswerLog
from trickletune.engine.inference.questions import support
from trickletune.engine.inference.questions.prompts import GAPS, Request, requests_for
from trickletune.engine.inference.questions.writers import Writer

_MOST_PASSAGES_NAMED = 20


def log_file(writer: Writer) -> Path:
    return cache_folder("questions", writer.identity) / "replies.jsonl"


@dataclass(frozen=True, kw_only=True)
class Written:
    """What a file of written pairs has come to. Every field but `content` is public."""

    content: PairsFile
    pairs: int
    passages: int
    empty: list[Passage]
    """The passages that have no pair."""
    dropped: dict[str, int]
    """The number of drafted pairs that were not kept, by reason."""
    unanswered: int
    """The number of requests that have no usable reply yet."""
    notes: list[str]

    @property
    def sentence(self) -> str:
        covered = f"{self.passages - len(self.empty):,} of {self.passages:,} passages"
        return f"{self.pairs:,} model-written questions are kept, on {covered}."

    def lines(self) -> list[str]:
        """Return the rest of the report, as sentences for the user."""
        gaps = sum(pair.origin.fact is None for pair in self.content.pairs)
        lines = [f"Questions that the documents do not answer, with the reply {DONT_KNOW!r}: {gaps:,}."] * bool(gaps)
        lines += [f"{count:,} dropped: {reason}." for reason, count in self.dropped.items()]
        if self.unanswered:
            lines.append(f"Requests without a usable reply: {self.unanswered:,}. Writing again tries only those.")
        for passage in self.empty[:_MOST_PASSAGES_NAMED]:
            lines.append(f"No question on {passage.place}: {excerpt(passage.text)!r}")
        if (more := len(self.empty) - _MOST_PASSAGES_NAMED) > 0:
            lines.append(f"{more:,} more passages have no question.")
        return lines + self.notes


class Workbook:
    """The work of one writer on some documents. It builds on an earlier file of pairs, which may be empty."""

    def __init__(self, library: Library, writer: Writer, earlier: PairsFile) -> None:
        self.library, self.writer, self._earlier = library, writer, earlier
        self.passages = library.passages
        self._requests = [request for passage in self.passages for request in requests_for(passage)]
        self._kept: dict[str, list[Pair]] = {}
        for pair in earlier.pairs:
            self._kept.setdefault(pair.origin.request, []).append(pair)

    def to_do(self) -> list[Request]:
        """Return the requests that are not done, each once, in the documents' order."""
        done = self._kept.keys() | AnswerLog(log_file(self.writer)).answers.keys()
        return list({request.id: request for request in self._requests if request.id not in done}.values())

    def written(self) -> Written:
        """Return the pairs as far as the work has come."""
        replies, dropped = AnswerLog(log_file(self.writer)).answers, Counter[str]()
        current = {request.id: request for request in self._requests}
        of_other_documents = [
            pair
            for pair in self._earlier.pairs
            if pair.origin.request not in current and not self.library.has_document(pair.origin.document)
        ]
        still_kept = [pair for request in current for pair in self._kept.get(request, ())]
        asked, pairs = {plain_words(pair.question) for pair in (*still_kept, *of_other_documents)}, []
        for request in current.values():
            if request.id in self._kept:
                pairs += self._carried_over(request)
                continue
            for pair, flaw in self._drafted(request, replies[request.id].text) if request.id in replies else ():
                if flaw := flaw or (support.DUPLICATE if plain_words(pair.question) in asked else None):
                    dropped[flaw] += 1
                else:
                    pairs.append(pair)
                    asked.add(plain_words(pair.question))
        answered = {pair.origin.request for pair in pairs if pair.origin.fact is not None}
        covered = {request.passage for request in self._requests if request.id in answered}
        pairs = [pair for pair in pairs if pair.origin.source in covered]  # "I don't know" must not be all that it has
        return Written(
            content=PairsFile(pairs + of_other_documents, self._earlier.other_lines),
            pairs=len(pairs),
            passages=len(self.passages),
            empty=[passage for passage in self.passages if passage not in covered],
            dropped=dict(dropped.most_common()),
            unanswered=len(current.keys() - self._kept.keys() - replies.keys()),
            notes=[
                *self._notes(len(self._earlier.pairs) - len(still_kept), of_other_documents),
                *self.library.passed_over,
            ],
        )

    @cached_property
    def _vocabulary(self) -> set[str]:
        return set().union(*(content_words(passage.with_title) for passage in self.passages))

    def _carried_over(self, request: Request) -> Iterator[Pair]:
        """Yield the earlier pairs of a request, beside the passage as it is now. An edit may have filled a gap."""
        passage = request.passage
        for pair in self._kept[request.id]:
            if (
                request.kind is not GAPS
                or pair.origin.edited
                or not support.flaw_of_gap(pair.question, self._vocabulary)
            ):
                origin = replace(pair.origin, document=passage.document, title=passage.title, passage=passage.text)
                yield replace(pair, origin=origin)

    def _drafted(self, request: Request, reply: str) -> Iterator[tuple[Pair, str | None]]:
        """Yield each pair of a reply, with the reason to drop it if there is one."""
        passage, is_gap = request.passage, request.kind is GAPS
        for number, draft in enumerate(request.drafts_in(reply)):
            origin = Origin(
                document=passage.document,
                title=passage.title,
                passage=passage.text,
                request=request.id,
                fact=None if is_gap else number,
                writer=self.writer.name,
            )
            if is_gap:
                flaw = support.flaw_of_gap(draft.questions[0], self._vocabulary)
            else:
                flaw = support.flaw_of_fact(draft, request)
            for question in draft.questions:
                yield (
                    Pair(question, draft.answer, origin),
                    flaw or support.flaw_of_question(question, draft.answer, passage),
                )

    @staticmethod
    def _notes(not_current: int, of_other_documents: list[Pair]) -> Iterator[str]:
        if outdated := not_current - len(of_other_documents):
            yield f"{outdated:,} earlier questions have gone, since the text that they were written from has changed."
        for name, count in Counter(pair.origin.document for pair in of_other_documents).items():
            yield f"{count:,} earlier questions on {name} stay, although it is not among these documents."
