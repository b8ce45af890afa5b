"""What DPO, ORPO and KTO have in common: a mean loss over examples, and the share of them that are ranked right."""

from collections.abc import Sequence

import torch
from torch import Tensor
from trickletune.engine.data.packing import Sample
from trickletune.engine.objectives.objective import Figures, Objective, PassLoss, Totals, part_name


class Preference(Objective):
    """Its `prepare` must count the `examples`."""

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def denominator(self, totals: Totals) -> float:
        return totals["examples"]

    def figures(self, metrics: Totals) -> Figures:
        return {"accuracy": metrics["accuracy"]}


def log_ratio(sample: Sample, log_probs: Tensor) -> Tensor:
    """Return how much the log-probability of a sample's reply has risen since the first update.

    A sample without a reference is taken to be at that update, as it is in the checks that come before training.
    """
    total = log_probs.sum()
    return total - (total.detach() if sample.reference is None else sample.reference)


def summed(examples: Sequence[Sample], losses: Tensor, margins: Tensor) -> PassLoss:
    """Sum the examples' losses, and count those whose margin is positive. A tie, as before training, counts half."""
    accuracy = float(((torch.sign(margins.detach()) + 1) / 2).sum())
    keys = [] if losses.requires_grad else [sample.key for sample in examples]
    parts = {part_name(key): loss for key, loss in zip(keys, losses.tolist(), strict=False)}
    return PassLoss(losses.sum(), {"accuracy": accuracy, **parts})
