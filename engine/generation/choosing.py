"""Finds the likeliest of a list of replies, such as a classifier's labels, when the model may give nothing else.

The replies' tokens form a tree. At each fork, the softmax is taken over the tokens that lead on, as in constrained
decoding, and a reply's probability is the product over its forks. Tokens that leave no choice cost nothing, so a long
label is not marked down for its length, nor a base model for wanting to say more after it.

The search always extends the likeliest open fork, and ends once none can hide a likelier reply (uniform-cost search).
Labels that differ in their first token need a single pass.
"""

import heapq
from collections.abc import Sequence

from torch import Tensor

_Prefix = tuple[int, ...]


class Choices:
    """The tree of some replies' tokens. Each reply ends in its stop token, so none is the start of another."""

    def __init__(self, replies: Sequence[Sequence[int]]) -> None:
        self.index_of = {tuple(ids): index for index, ids in reversed(list(enumerate(replies)))}
        self.longest = max(map(len, replies))
        self.next_tokens: dict[_Prefix, list[int]] = {}
        for prefix in dict.fromkeys(ids[: length + 1] for ids in self.index_of for length in range(len(ids))):
            self.next_tokens.setdefault(prefix[:-1], []).append(prefix[-1])

    def next_fork(self, prefix: _Prefix) -> _Prefix:
        """Extend a prefix for as long as it leaves no choice: to a fork, or to a whole reply."""
        while len(tokens := self.next_tokens.get(prefix, [])) == 1:
            prefix = (*prefix, tokens[0])
        return prefix


class Search:
    """The search for the likeliest of the choices after one prompt."""

    def __init__(self, choices: Choices) -> None:
        self._choices, self._probability = choices, 1.0
        self._open: list[tuple[float, _Prefix]] = []  # a heap of forks, by their negated probabilities
        self._found: dict[int, float] = {}
        self.prefix: _Prefix | None = ()
        """The tokens after which it needs the logits next, or None when it has ended."""
        self.has_turned_back = False
        """Whether `prefix` is other than the last one with one token added."""

    def advance(self, logits: Tensor) -> None:
        """Take in the logits of (vocabulary,) that follow `prefix`, and move on."""
        extended = self.prefix
        assert extended is not None
        tokens = self._choices.next_tokens[extended]
        for token, share in zip(tokens, logits.cpu()[tokens].float().nan_to_num().softmax(0).tolist(), strict=True):
            longer = self._choices.next_fork((*extended, token))
            if longer in self._choices.index_of:
                self._found[self._choices.index_of[longer]] = self._probability * share
            else:
                heapq.heappush(self._open, (-self._probability * share, longer))
        if not self._open or (self._found and -self._open[0][0] <= max(self._found.values())):
            self.prefix = None
            return
        negated, self.prefix = heapq.heappop(self._open)
        self._probability, self.has_turned_back = -negated, self.prefix[:-1] != extended

    @property
    def best(self) -> tuple[int, float]:
        """The index of the likeliest choice, and its probability."""
        return max(self._found.items(), key=lambda found: found[1])
