"""Finds near-twins: examples that differ only in case, punctuation, a greeting, a few added words or a misspelling.

A model that has learned one twin passes a test on the other, so twins form a *family*, which the split never divides.
A family is named by a hash of its first member's words. So adding rows to a file renames no family.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.hashing import hash64
from trickletune.engine.data.store import Details

Words = tuple[str, ...]

_WORD = re.compile(r"\w+")
_COURTESIES = frozenset(("hi", "hey", "hello", "please", "thanks", "ok", "okay", "so", "well"))
_MOST_ADDED_WORDS = 4
_MISSPELT_SIMILARITY = 0.75
_FAMILIES_COMPARED = 32  # the latest so many; thousands of rows may share one reply if it is a label


def plain_words(text: str) -> Words:
    """Return a text's words in lower case, without greetings. A text with no other words is one word, as it stands."""
    return tuple(word for word in _WORD.findall(text.casefold()) if word not in _COURTESIES) or (text.casefold(),)


def words_key(words: Words) -> int:
    return hash64(" ".join(words).encode())


def are_twins(one: Words, other: Words) -> bool:
    """Return whether two texts differ only by a few added words and by misspellings, and never by another word."""
    allowed = min(_MOST_ADDED_WORDS, len(one), len(other))
    if len(set(one) ^ set(other)) > max(2, allowed):  # a quick test, which settles nearly every pair
        return False
    for change, start, end, other_start, other_end in SequenceMatcher(None, one, other, False).get_opcodes():
        old, new = "".join(one[start:end]), "".join(other[other_start:other_end])
        if change == "replace" and SequenceMatcher(None, old, new).ratio() < _MISSPELT_SIMILARITY:
            return False
        if change in ("insert", "delete"):
            allowed -= end - start + other_end - other_start
    return allowed >= 0


def find_families(groups: NDArray[np.uint64], read_details: Callable[[], Iterable[Details]]) -> NDArray[np.uint64]:
    """Return each sample's family. Two examples are twins if they share one side, and their other sides are twins.

    The details are read twice, so that only the texts of rows that share a side with another are held in memory.
    """
    families, buckets = groups.copy(), np.zeros((len(groups), 2), np.uint64)
    for index, details in enumerate(read_details()):
        if details.prompt is not None:  # plain text has none, and is a family of its own
            prompt, replies = plain_words(details.prompt), plain_words(details.replies)
            families[index] = words_key((*prompt, "\n", *replies))
            buckets[index] = _bucket(prompt, replies, "prompt"), _bucket(replies, prompt, "replies")
    _, bucket_of, sizes = np.unique(buckets, return_inverse=True, return_counts=True)
    is_shared = (sizes[bucket_of].reshape(buckets.shape) > 1) & (buckets > 0)

    first_members: defaultdict[int, deque[tuple[Words, int]]] = defaultdict(lambda: deque(maxlen=_FAMILIES_COMPARED))
    renamed: dict[int, int] = {}
    for index, details in enumerate(read_details() if is_shared.any() else ()):
        if not is_shared[index].any():
            continue
        own = int(families[index])
        if own not in renamed:
            differing = (plain_words(details.replies), plain_words(details.prompt or ""))
            sides = [(first_members[int(buckets[index, n])], differing[n]) for n in np.flatnonzero(is_shared[index])]
            twins = (family for firsts, words in sides for first, family in firsts if are_twins(first, words))
            renamed[own] = next(twins, own)
            for firsts, words in sides if renamed[own] == own else ():
                firsts.append((words, own))
        families[index] = renamed[own]

    _, first_of_group, group_of = np.unique(groups, return_index=True, return_inverse=True)
    return families[first_of_group][group_of]


def _bucket(shared: Words, differing: Words, side: str) -> int:
    """Hash what two twins must have in common: one whole side, and the numbers on the other."""
    return words_key((side, *shared, "\n", *(word for word in differing if word.isdecimal())))
