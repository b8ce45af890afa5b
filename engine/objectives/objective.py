"""The protocol that every training objective follows.

An update's stored samples, each with any partner, are shared out among the ranks. They then go through two steps:

1. `prepare` runs on each rank, without gradients. It makes the loss groups, and totals that are summed over the ranks.
2. `loss` is called for each pass, with the log-probabilities of whole groups and with those totals.

The update's loss is the sum over all passes and ranks, divided by `denominator`. So it does not depend on how the
update was split to fit the memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypedDict

from torch import Tensor
from trickletune.engine.data.packing import Sample
from trickletune.engine.events import RepliesCompared
from trickletune.engine.streaming.backbone import Backbone

Totals = Mapping[str, float]
"""Named numbers that can be summed over passes and ranks."""


class Figures(TypedDict, total=False):
    """The fields of `events.Judged`, which describes them."""

    accuracy: float
    reward: float
    reply_tokens: float
    equal_groups: float


def part_name(sample: int) -> str:
    """Return the name of the metric in which an evaluation may report what that sample adds to its score."""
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


def one_by_one(samples: Iterable[Sample]) -> list[LossGroup]:
    return [LossGroup([sample]) for sample in samples]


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
    metrics: Totals = MappingProxyType({})
    """Sums that are reported as those of `loss` are."""
    compared: RepliesCompared | None = None
    """The best and the worst reply to one prompt, if replies were generated."""


class PassLoss(NamedTuple):
    """The loss of one pass and any metrics, each summed and not yet divided by the denominator."""

    loss: Tensor
    metrics: Totals


class Objective(Protocol):
    """Says what an update trains on and what it minimises. It knows nothing of streaming, memory or ranks."""

    def prepare(self, backbone: Backbone, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        """Do what must precede the gradients: count tokens, make a pass without them, or generate replies.

        `update_key` differs from update to update, and seeds any sampling. It is None in an evaluation.
        """

    def denominator(self, totals: Totals) -> float:
        """Return what the summed loss and metrics are divided by."""

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        """Return the loss of the groups in one pass."""

    def figures(self, metrics: Totals) -> Figures:
        """Return what an update or an evaluation reports beside its loss, given the metrics over the denominator."""
        return {}

    def save(self, checkpoint: Path) -> None:
        """Write anything of its own that a resumed run needs."""
        return
