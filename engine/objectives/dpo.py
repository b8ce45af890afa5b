"""Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290)."""

from collections.abc import Sequence

import torch
from torch.nn.functional import logsigmoid
from trickletune.engine.data.packing import Sample
from trickletune.engine.objectives.objective import LogProbs, LossGroup, PassLoss, Prepared, Totals
from trickletune.engine.objectives.preference import Preference, log_ratio, summed
from trickletune.engine.streaming.backbone import Backbone


class Dpo(Preference):
    """TRL's default, sigmoid loss. With r(reply) = log p(reply | prompt) - log p_reference(reply | prompt):

    loss = mean over pairs of -log sigmoid(beta * (r(chosen) - r(rejected)))
    """

    def prepare(self, backbone: Backbone, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        return Prepared([LossGroup(sample.with_partner) for sample in samples], {"examples": len(samples)})

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        ratios = {sample: log_ratio(sample, values) for sample, values in log_probs.by_sample().items()}
        margins = torch.stack([ratios[chosen] - ratios[rejected] for chosen, rejected in (g.samples for g in groups)])
        return summed([group.samples[0] for group in groups], -logsigmoid(self.beta * margins), margins)
