"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024, arXiv:2402.01306), for single replies marked good or bad."""

from collections.abc import Sequence

import torch
from trickletune.engine.data.packing import Sample
from trickletune.engine.objectives.accumulation import token_log_probs
from trickletune.engine.objectives.objective import LogProbs, LossGroup, PassLoss, Prepared, Totals, one_by_one
from trickletune.engine.objectives.preference import Preference, log_ratio, summed
from trickletune.engine.streaming.backbone import Backbone


class Kto(Preference):
    """With r(reply) = log p(reply | prompt) - log p_reference(reply | prompt):

        loss = mean over examples of 1 - sigmoid(beta * (r - z)) if it is good, and 1 - sigmoid(beta * (z - r)) if bad

    z estimates the KL divergence from the reference. It is the update's mean r of mismatched replies, or 0 if that is
    negative, and has no gradient.
    """

    def prepare(self, backbone: Backbone, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        mismatched = one_by_one(sample.partner for sample in samples if sample.partner is not None)
        log_probs = token_log_probs(backbone, mismatched, backbone.model.context())
        divergence = sum(float(log_ratio(sample, values)) for sample, values in log_probs.items())
        return Prepared(one_by_one(samples), {"examples": len(samples), "divergence": divergence})

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        ratios = torch.stack([log_ratio(sample, values) for sample, values in log_probs.by_sample().items()])
        signs = torch.tensor([1.0 if sample.is_good else -1.0 for sample in log_probs.samples])
        margins = signs * (ratios - max(0.0, totals["divergence"] / totals["examples"]))
        return summed(log_probs.samples, torch.sigmoid(-self.beta * margins), margins)
