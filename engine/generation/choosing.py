"""Finds the likeliest of a list of replies, such as a classifier's labels, without computing each of them in full.

The replies' tokens form a tree. A prefix is at least as likely as any reply that starts with it, so the search always
extends the likeliest open prefix, and ends once the open ones cannot matter (uniform-cost search). The result is that
of scoring every reply. A tuned model is sure of itself, and needs little more than the tokens of one label.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

_NEGLIGIBLE = math.log(1e-3)  # the most that the open prefixes may hold, as a share of the replies found

_Prefix = tuple[int, ...]


class Choices:
    """The tree of some replies' tokens. Each reply ends in its stop token, so none is the start of another."""

    def __init__(self, replies: Sequence[Sequence[int]]) -> None:
        self.index_of = {tuple(ids): index for index, ids in reversed(list(enumerate(replies)))}
        self.longest = max(map(len, replies))
        self.next_tokens: dict[_Prefix, list[int]] = {}
        for prefix in dict.fromkeys(ids[: length + 1] for ids in self.index_of for length in range(len(ids))):
            self.next_tokens.setdefault(prefix[:-1], []).append(prefix[-1])


class Search:
    """The search for the likeliest of the choices after one prompt."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._open: list[tuple[float, _Prefix]] = []  # a heap of negative log-probabilities
        self._found: dict[int, float] = {}
        self._log_probability = 0.0
        self.prefix: _Prefix | None = ()
        """The tokens after which it needs the logits next, or None when it has ended."""
        self.has_turned_back = False
        """Whether `prefix` is other than the last one with a token added."""

    def advance(self, logits: Tensor) -> None:
        """Take in the logits of (vocabulary,) that follow `prefix`, and move on."""
        extended = self.prefix
        assert extended is not None
        tokens, log_probabilities = self._choices.next_tokens[extended], logits.cpu().float().log_softmax(0)
        for token, step in zip(tokens, log_probabilities[tokens].nan_to_num(-1e30).tolist(), strict=True):
            longer, log_probability = (*extended, token), self._log_probability + step
            if longer in self._choices.index_of:
                self._found[self._choices.index_of[longer]] = log_probability
            else:
                heapq.heappush(self._open, (-log_probability, longer))
        if _log_sum([-cost for cost, _ in self._open]) <= _log_sum(list(self._found.values())) + _NEGLIGIBLE:
            self.prefix = None
            return
        cost, self.prefix = heapq.heappop(self._open)
        self._log_probability, self.has_turned_back = -cost, self.prefix[:-1] != extended

    @property
    def best(self) -> tuple[int, float]:
        """The index of the likeliest choice, and its probability among the choices, to within 0.001."""
        index = max(self._found, key=self._found.__getitem__)
        return index, math.exp(self._found[index] - _log_sum(list(self._found.values())))


def _log_sum(log_probabilities: list[float]) -> float:
    return float(np.logaddexp.reduce(log_probabilities))
