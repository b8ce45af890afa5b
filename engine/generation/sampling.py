"""Chooses a reply's next token, through transformers' own logits processors and in the order that it applies them.

Each reply has a random generator of its own, on the CPU. So its tokens do not depend on which replies share its batch,
and a seed draws the same numbers on every device.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from trickletune.engine.generation.options import Sampling


class Sampler:
    """Chooses the tokens of one reply."""

    def __init__(self, options: Sampling) -> None:
        self._options, self._generator = options, torch.Generator()
        if options.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(options.seed)
        self._processors: list[Any] = []
        if options.repetition_penalty != 1:
            self._processors.append(RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty)))
        if not options.is_greedy and options.temperature:
            self._processors.append(TemperatureLogitsWarper(float(options.temperature)))
        if not options.is_greedy and options.top_k:
            self._processors.append(TopKLogitsWarper(options.top_k))

    @property
    def takes_the_likeliest(self) -> bool:
        """Whether the choice is the plain argmax, which the caller can find for a whole batch on its device."""
        return self._options.is_greedy and not self._processors

    def choose(self, logits: Tensor, ids: list[int]) -> int:
        """Return the token that follows `ids`, given its logits of (vocabulary,)."""
        scores, seen = logits.cpu()[None], torch.tensor([ids])
        for processor in self._processors:
            scores = processor(seen, scores)
        if self._options.is_greedy:
            return int(scores.argmax())
        if (top_p := self._options.top_p) and top_p < 1:
            scores = _nucleus(seen, scores, top_p)
        if not self._options.draws_like_transformers:
            cumulative = scores[0].softmax(-1).cumsum(0, dtype=torch.float64)
            drawn = torch.rand((), dtype=torch.float64, generator=self._generator) * cumulative[-1]
            return min(int(torch.searchsorted(cumulative, drawn, right=True)), len(cumulative) - 1)  # which NaN is past
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))


def _nucleus(seen: Tensor, scores: Tensor, top_p: float) -> Tensor:
    """Apply transformers' top-p to the few tokens that could pass it, which spares sorting the whole vocabulary.

    The tokens below (1 - top_p) / vocabulary add up to less than 1 - top_p, so top-p would remove them all.
    """
    probabilities = scores[0].softmax(-1)
    candidates = (probabilities >= (1 - top_p) / len(probabilities) / 2).nonzero()[:, 0]
    warper: Any = TopPLogitsWarper(min(1.0, top_p / float(probabilities[candidates].sum())))
    return torch.full_like(scores, -torch.inf).index_copy_(1, candidates, warper(seen, scores[:, candidates]))
