"""Odds ratio preference optimisation (Hong et al. 2024, arXiv:2403.07691), which needs no reference model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid
from trickletune.engine.data.packing import Sample
from trickletune.engine.objectives.objective import LogProbs, LossGroup, PassLoss, Prepared, Totals
from trickletune.engine.objectives.preference import Preference, summed
from trickletune.engine.streaming.backbone import Backbone


class Orpo(Preference):
    """With p(reply) the geometric mean of its tokens' probabilities, and odds = p / (1 - p):

        loss = NLL + beta * mean over pairs of -log sigmoid(log odds(chosen) - log odds(rejected))

    As in TRL, NLL is the mean cross-entropy over all the tokens of the chosen conversations, prompts included.
    """

    def prepare(self, backbone: Backbone, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        groups = [_Pair([_wholly_supervised(each), *each.with_partner[1:]], each.loss_mask[1:]) for each in samples]
        return Prepared(groups, {"examples": len(samples), "tokens": sum(len(sample) - 1 for sample in samples)})

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        by_sample, margins, cross_entropies = log_probs.by_sample(), [], []
        for pair in groups:
            assert isinstance(pair, _Pair)
            whole_chosen, rejected = (by_sample[sample] for sample in pair.samples)
            margins.append(_log_odds(whole_chosen[torch.from_numpy(pair.is_reply)]) - _log_odds(rejected))
            cross_entropies.append(-whole_chosen.sum())
        # The sum is divided by the number of pairs later, and the cross-entropy is a mean over tokens.
        imitation = torch.stack(cross_entropies) * (totals["examples"] / totals["tokens"])
        losses = imitation - self.beta * logsigmoid(torch.stack(margins))
        return summed([pair.samples[0] for pair in groups], losses, torch.stack(margins))


@dataclass(frozen=True)
class _Pair(LossGroup):
    is_reply: NDArray[np.bool_]
    """Which of the chosen conversation's predicted tokens are its reply's."""


def _wholly_supervised(sample: Sample) -> Sample:
    return replace(sample, loss_mask=np.ones_like(sample.loss_mask))


def _log_odds(log_probs: Tensor) -> Tensor:
    """Return log(p / (1 - p)). A reply that is certain to fp32's precision would have infinite odds."""
    mean = log_probs.mean().clamp(max=-torch.finfo(torch.float32).eps)
    return mean - torch.log(-torch.expm1(mean))
