"""Finds the run that a new run continues, and picks those of its examples to replay, so that they are not forgotten.

The examples come from that run's own token store, so its source files need not exist any more.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.adapting import Tools
from trickletune.engine.data.chat_format import ChatFormat
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.report import hash64
from trickletune.engine.data.split import family_ranks
from trickletune.engine.data.store import Details, NewSample, StoredExample, TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.data.twins import plain_words, words_key
from trickletune.engine.files import read_json_object
from trickletune.engine.settings import Settings

# Replay takes at most so many tokens for each new one, so that a small addition to a large run stays a short run.
_REPLAYED_PER_NEW_TOKEN = 4
_LEAST_REPLAYED_TOKENS = 20_000
_MOST_ANSWERS_CORRECTED = 2  # a prompt with more answers than this, such as "Write a poem", has no right one


def run_that_made(result: Path) -> Path | None:
    """Return the folder of the run that this is the adapter, the model or a checkpoint of, if there is one."""
    result = result.resolve()
    run = result.parent.parent if result.parent.name == "checkpoints" else result.parent
    is_a_result = result.name in ("adapter", "model") or result.parent.name == "checkpoints"
    return run if is_a_result and (run / "run.json").is_file() else None


def continued_run(settings: Settings) -> Path | None:
    """Return the folder of the run that these settings continue, if it is ours and they ask to replay its examples."""
    starts = (Path(path) for path in (settings.from_adapter, settings.model) if path and settings.replay)
    return next(filter(None, map(run_that_made, starts)), None)


def prompt_keys(sample: Sample, details: Details) -> set[int]:
    """Return hashes of a conversation's prompt: of its tokens, and of its words if the store has kept those."""
    keys = {hash64(sample.ids[: int(sample.loss_mask.argmax())].tobytes())}
    return keys if details.prompt is None else keys | {words_key(plain_words(details.prompt))}


def opening_tokens(chat_format: ChatFormat, system: str | None, tools: Tools | None) -> list[int]:
    """Return the tokens with which every conversation that has this system prompt and these tools begins."""
    standing = [{"role": "system", "content": system}] if system else []
    chats = (chat_format.adapt([*standing, {"role": "user", "content": text}], tools) for text in ("Qq", "Zz"))
    one, other = (chat_format.prompt_ids(chat.messages, chat.tools) for chat in chats)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def with_opening(sample: Sample, old: list[int], new: list[int]) -> Sample:
    """Return a conversation with `new` in place of `old`, if it begins with those tokens."""
    if old == new or sample.is_plain_text or sample.ids[: len(old)].tolist() != old:
        return sample
    ids = np.append(np.array(new, np.int64), sample.ids[len(old) :])
    return Sample(ids, np.append(np.zeros(len(new), bool), sample.loss_mask[len(old) :]))


class Replay(NamedTuple):
    indices: NDArray[np.int64]
    """The samples to replay, as their places in the earlier run's store."""
    replaced: int
    """The number that are left out because the new data answers their prompts anew."""


@dataclass(frozen=True)
class EarlierRun:
    """The examples and the prompt format of the run that is being continued."""

    folder: Path

    @cached_property
    def store(self) -> TokenStore:
        return TokenStore(self.folder / "data")

    @cached_property
    def summary(self) -> Summary:
        return Summary.open(self.folder / "data")

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_json(read_json_object(self.folder / "run.json").get("settings") or {})

    @property
    def system_prompt(self) -> str | None:
        return self.summary.system_prompt(self.settings) if self.summary.has_conversations else None

    @property
    def tools(self) -> Tools | None:
        return (self.summary.shared or {}).get("tools")

    def examples(self) -> Iterator[StoredExample]:
        return self.store.examples(self.settings.holdout or 0, self.settings.seed)

    @cached_property
    def is_held_out(self) -> NDArray[np.bool_]:
        _, held_out = self.store.split(self.settings.holdout or 0, self.settings.seed)
        return np.isin(np.arange(len(self.store)), held_out)

    def to_replay(self, new: "NewExamples", limits: tuple[int, int], takes_corrections: bool) -> "Replay":
        """Choose the samples to take over: all the held-out ones, and as many others as is affordable.

        `limits` are the longest conversation and the longest text to take. A sample is left out if the new data has it
        too or, with `takes_corrections`, answers its prompt anew.
        """
        store = self.store
        wanted = ~np.isin(store.groups, np.array(list(new.groups), np.uint64))
        answered_anew: set[tuple[int, int]] = set()
        for index, example in enumerate(self.examples()):
            is_text = example.sample.is_plain_text
            wanted[index] &= len(example.sample) <= limits[is_text]
            if takes_corrections and not is_text:
                keys = prompt_keys(example.sample, example.details) & new.prompts
                answered_anew |= {(key, int(store.families[index])) for key in keys}
        answers = Counter(key for key, _ in answered_anew)
        corrected = [family for key, family in answered_anew if answers[key] <= _MOST_ANSWERS_CORRECTED]
        is_replaced = wanted & np.isin(store.families, np.array(corrected, np.uint64))
        wanted &= ~is_replaced

        learned = np.flatnonzero(wanted & ~self.is_held_out)
        learned = learned[np.lexsort((family_ranks(store.families[learned], 1 << 32), -store.facts[learned]))]
        affordable = max(_LEAST_REPLAYED_TOKENS, _REPLAYED_PER_NEW_TOKEN * new.tokens)
        learned = learned[np.cumsum(store.lengths[learned]) <= affordable]  # facts first, and then a random draw
        return Replay(np.union1d(learned, np.flatnonzero(wanted & self.is_held_out)), int(is_replaced.sum()))

    def samples(self, indices: Iterable[int], source: int) -> Iterator[NewSample]:
        """Yield these samples, in ascending order, for writing into another store."""
        chosen = set(indices)
        for index, example in enumerate(self.examples()):
            if index in chosen:
                yield NewSample(example.sample, example.group, source, example.details)


class NewExamples:
    """What the choice of examples to replay needs to know of the new run's own."""

    def __init__(self) -> None:
        self.tokens = 0
        self.groups: set[int] = set()
        self.prompts: set[int] = set()

    def add(self, new: NewSample) -> None:
        self.tokens += len(new.sample)
        self.groups.add(new.group)
        if new.details.prompt is not None:
            self.prompts |= prompt_keys(new.sample, new.details)
