"""Tokenises pairs, verdicts and prompts, and writes the parts of a token store that only they have.

Such an example is one sample of the store, whose loss mask covers only the judged reply. So the split, the order and
the shares treat a pair as they treat any example, and never divide it.
"""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from trickletune.engine.data.chat_format import CannotFormat, Chat, ChatFormat
from trickletune.engine.data.decoding import write_decoder
from trickletune.engine.data.examples import Example
from trickletune.engine.data.feedback import prompt_and_reply, rejected_side, verdicts_in
from trickletune.engine.data.packing import Sample, common_prefix_length
from trickletune.engine.data.split import family_ranks
from trickletune.engine.data.store import FEEDBACK, FEEDBACK_FILE, PARTNERS_FOLDER, TokenStore, write_store
from trickletune.engine.data.tokenise import Piece, Tokenised, question_starts
from trickletune.engine.objective_traits import Reads


class FeedbackTokeniser:
    """Tokenises examples within a length limit. A prompt that is too long loses its earliest exchanges."""

    def __init__(self, chat_format: ChatFormat, limit: int, reads: Reads) -> None:
        self._format, self._limit, self._reads = chat_format, limit, reads

    def __call__(self, example: Example) -> Tokenised:
        try:
            if self._reads == "pairs":
                return self._pair(example)
            return self._verdicts(example) if self._reads == "verdicts" else self._prompt(example)
        except CannotFormat as error:
            return Tokenised(problem=f"the model's chat template refuses it ({error})")

    def _pair(self, example: Example) -> Tokenised:
        result = self._replies_to_one_prompt([example, rejected_side(example)])
        if not result.pieces[0].samples:
            return result
        [chosen], [rejected] = (piece.samples for piece in result.pieces)
        piece = replace(result.pieces[0], full_length=result.full_length, samples=[replace(chosen, partner=rejected)])
        if np.array_equal(chosen.ids, rejected.ids):
            where = " up to the length limit" if result.problem else " to the model"
            return Tokenised([Piece(full_length=result.full_length)], f"its two replies are the same{where}")
        return replace(result, pieces=[piece])

    def _verdicts(self, example: Example) -> Tokenised:
        """Return one piece, so that the good and the bad reply of a pair are never held out apart."""
        sides = verdicts_in(example)
        result = self._replies_to_one_prompt(sides)
        if not result.pieces[0].samples:
            return result
        samples = [replace(sample, is_good=side["label"]) for sample, side in zip(result.samples, sides, strict=True)]
        answers = [piece.answers[0] for piece in result.pieces]
        return replace(result, pieces=[Piece(samples, result.full_length, answers)])

    def _prompt(self, example: Example) -> Tokenised:
        """Return the prompt and, for the scorecard, as much of any expected reply as fits."""
        if prompt_and_reply(example["messages"])[1]:
            result = self._replies_to_one_prompt([example])
            return replace(result, problem="") if result.samples else result
        chat = self._format.adapt(example["messages"], example.get("tools"))
        for first in question_starts(chat.messages):
            ids = self._format.prompt_ids(chat.turns_between(first, len(chat.messages)), chat.tools)
            if len(ids) < self._limit:
                sample = Sample(np.array(ids), np.zeros(len(ids), bool))
                return Tokenised([Piece([sample], len(ids) + 1, [""])], _if_shortened(first), chat.changes)
        return Tokenised([Piece(full_length=len(ids) + 1)], _PROMPT_TOO_LONG)

    def _replies_to_one_prompt(self, sides: list[Example]) -> Tokenised:
        """Return a piece with one sample for each side, all with the same part of the prompt; or else no sample."""
        chats = [self._format.adapt(side["messages"], side.get("tools")) for side in sides]
        prompt, reply = prompt_and_reply(chats[0].messages)
        if not reply or any(prompt_and_reply(chat.messages)[0] != prompt for chat in chats):
            raise CannotFormat("it joins the reply to the one before")
        for first in question_starts(prompt):
            pieces = [self._piece(chat, first, len(prompt)) for chat in chats]
            if max(piece.full_length for piece in pieces) <= self._limit:
                break
        result = Tokenised(pieces, _if_shortened(first), chats[0].changes)
        if any(len(piece.samples) > 1 for piece in pieces):
            raise CannotFormat("it rewrites the earlier steps of a reply that has several")
        if any(sample.prompt_length >= self._limit for sample in result.samples):
            return Tokenised([Piece(full_length=result.full_length)], _PROMPT_TOO_LONG)
        if result.full_length > self._limit:
            result.problem = "its reply is cut off at the length limit"
            for piece in pieces:
                piece.samples = [_cut(sample, self._limit) for sample in piece.samples]
        return result

    def _piece(self, chat: Chat, first: int, start: int) -> Piece:
        """Tokenise the replies from `start` on, in a conversation that begins at `first`."""
        piece = Piece()
        for index, turn in enumerate(chat.messages[start:], start):
            if turn["role"] == "assistant":
                history = chat.turns_between(first, index)
                piece.add(*self._format.exchange_ids(history, turn, chat.tools), [*history, turn])
        piece.full_length = max(map(len, piece.samples))
        return piece


_PROMPT_TOO_LONG = "its prompt alone is longer than the length limit"


def _if_shortened(first: int) -> str:
    return "its earliest exchanges are left out, to fit the length limit" if first else ""


def _cut(sample: Sample, limit: int) -> Sample:
    return Sample(sample.ids[:limit], sample.loss_mask[:limit])


class FeedbackWriter:
    """Notes each sample on its way into a store, and then adds the files that hold the feedback."""

    def __init__(self, spool: IO[bytes]) -> None:
        """The rejected samples wait in `spool`, a temporary file, so that they are never all in memory."""
        self._spool = spool
        self._entries: list[tuple[int, bool]] = []

    def note(self, sample: Sample) -> None:
        prompts = [each.ids[: each.prompt_length] for each in sample.with_partner]
        self._entries.append((common_prefix_length(prompts[0], prompts[-1]), sample.is_good))
        if sample.partner is not None:
            pickle.dump(sample.partner, self._spool)

    def finish(self, folder: Path, reads: Reads, chat_format: ChatFormat, limit: int) -> None:
        np.array(self._entries, FEEDBACK).tofile(folder / FEEDBACK_FILE)
        if reads == "prompts":
            write_decoder(folder, chat_format)
            return
        self._spool.seek(0)
        rejected = (pickle.load(self._spool) for _ in self._entries)
        partners = rejected if reads == "pairs" else _mismatched(TokenStore(folder), limit)
        (folder / PARTNERS_FOLDER).mkdir()
        write_store(folder / PARTNERS_FOLDER, ((sample, 0, 0) for sample in partners))


def _mismatched(store: TokenStore, limit: int) -> Iterator[Sample]:
    """Yield each sample's prompt with the reply of another, from which KTO estimates how far the model has moved.

    The samples take each other's replies in a ring of random order, since neighbouring rows often share a prompt.
    """
    ring = family_ranks(np.arange(len(store), dtype=np.uint64), seed=0).argsort()
    for index, lender in enumerate(np.roll(ring, 1)[ring.argsort()]):
        own, other = store.read([index, lender])
        prompt, reply = slice(own.prompt_length), slice(other.prompt_length, None)
        ids, mask = (
            np.append(own.ids[prompt], other.ids[reply]),
            np.append(own.loss_mask[prompt], other.loss_mask[reply]),
        )
        yield _cut(Sample(ids, mask), limit)
