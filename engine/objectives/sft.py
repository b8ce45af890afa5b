"""Supervised fine-tuning: next-token prediction on the tokens that the loss mask covers."""

from collections.abc import Sequence

from trickletune.engine.data.packing import Sample
from trickletune.engine.objectives.objective import (
    LogProbs,
    LossGroup,
    Objective,
    PassLoss,
    Prepared,
    Totals,
    one_by_one,
    part_name,
)
from trickletune.engine.streaming.backbone import Backbone


class Sft(Objective):
    """The mean cross-entropy over all the supervised tokens of an update:

        loss = -(1 / N) * sum over supervised tokens t of log p(token t | the tokens before it)

    N counts the tokens of the whole update. A mean for each micro-batch would give short replies too much weight.
    """

    def prepare(self, backbone: Backbone, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        return Prepared(one_by_one(samples), {"tokens": sum(sample.supervised for sample in samples)})

    def denominator(self, totals: Totals) -> float:
        return totals["tokens"]

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        by_sample = {} if log_probs.values.requires_grad else log_probs.by_sample()
        parts = {part_name(sample.key): -float(values.sum()) for sample, values in by_sample.items()}
        return PassLoss(-log_probs.values.sum(), parts)
