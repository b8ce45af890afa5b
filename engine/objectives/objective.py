"""The protocol that every training objective follows.

An update goes through an objective in three steps:

1. `group` says which of the stored samples belong together. The groups are then shared out among the ranks.
2. `prepare` runs on each rank, without gradients. Its totals are summed over the ranks.
3. `loss` is called for each pass, with the log-probabilities of whole groups and with those totals.

The update's loss is the sum over all passes and ranks, divided by `denominator`. So it does not depend on how the
update was split to fit the memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor
from trickletune.engine.data.packing import Sample
from trickletune.engine.streaming.backbone import Backbone

Totals = Mapping[str, float]
"""Named numbers that can be summed over passes and ranks."""


def part_name(sample: int) -> str:
    """Return the name of the metric in which an evaluation may report the loss of the sample with that key."""
    return f"loss of {sample}"


def add_up(parts: Iterable[Totals]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for part in parts:
        for name, value in part.items():
            sums[name] = sums.get(name, 0.0) + value
    return sums


@dataclass(frozen=True)
class LossGroup:
    """Samples whose loss is computed together, so that they must share a pass and a rank, such as a preference pair."""

    samples: Sequence[Sample]

    def __len__(self) -> int:
        """Return the number of tokens, which is what packing and sharding go by."""
        return sum(map(len, self.samples))


class LogProbs(NamedTuple):
    """The log-probability of each supervised token of a pass."""

    values: Tensor
    """(tokens,), in fp32."""
    samples: Sequence[Sample]
    """The samples in the order of their values."""

    def by_sample(self) -> dict[Sample, Tensor]:
        return dict(zip(self.samples, self.values.split([sample.supervised for sample in self.samples]), strict=True))


class Prepared(NamedTuple):
    """One rank's share of an update, ready for the passes with gradients."""

    groups: Sequence[LossGroup]
    totals: Totals


class PassLoss(NamedTuple):
    """The loss of one pass and any metrics, each summed and not yet divided by the denominator."""

    loss: Tensor
    metrics: Totals


class Objective(Protocol):
    """Says what an update trains on and what it minimises. It knows nothing of streaming, memory or ranks."""

    def group(self, samples: Sequence[Sample]) -> list[LossGroup]:
        """Return the stored samples of an update in groups. A rank calls it again on its own share."""

    def prepare(self, backbone: Backbone, groups: Sequence[LossGroup]) -> Prepared:
        """Do what must precede the gradients: count tokens, run a reference model, or generate replies to prompts."""

    def denominator(self, totals: Totals) -> float:
        """Return what the summed loss and metrics are divided by."""

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        """Return the loss of the groups in one pass."""

    def score(self, metrics: Totals) -> float:
        """Return the number that picks the best checkpoint, from the held-out `loss` and metrics. Lower is better."""
