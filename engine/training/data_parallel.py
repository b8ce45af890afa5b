"""Data parallelism: several replicas each take a shard of an update's samples.

Only rank 0 has the optimizer, the checkpoints and the clock. With each command it broadcasts the trained weights, and
it gets the sum of the gradients back. So the other ranks keep nothing between commands, cannot drift apart, and may
differ in number after a resume.

After every stretch of work that can fail, the ranks exchange a `Report`. A rank that has failed sends its error as its
next report. If it fails while tensors are being exchanged, it ends instead, which rank 0 notices.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trickletune.engine.data.packing import Sample, shard_by_tokens
from trickletune.engine.errors import UserError
from trickletune.engine.evaluation.held_out import Sums
from trickletune.engine.objectives.objective import LossGroup, Totals, add_up
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.training.process_group import LostContact, ProcessGroup
from trickletune.engine.training.replica import Replica

Shards = list[list[Sample]]
"""Each rank's samples."""


@dataclass(frozen=True)
class Accumulate:
    shards: Shards
    dropout_key: str
    loss_scale: float


@dataclass(frozen=True)
class Evaluate:
    shards: Shards


@dataclass(frozen=True)
class MeasureReplies:
    shards: Shards
    as_in_training: bool


@dataclass(frozen=True)
class EnterStage:
    stage: int
    finished_blocks: Sequence[Path]


@dataclass(frozen=True)
class UseInt8:
    exact_layers: Collection[str] | None


@dataclass(frozen=True)
class Finish:
    """Tells the other ranks that the run has ended."""


@dataclass(frozen=True)
class Report:
    """What one rank tells the others."""

    totals: Totals = field(default_factory=dict)
    peak_bytes: int = 0
    flop: int = 0
    error: str | None = None


@dataclass
class MainReplica(Replica):
    """Rank 0, which the trainer drives as if it were alone."""

    group: ProcessGroup

    def __post_init__(self) -> None:
        """Wait until the other ranks have opened the model."""
        super().__post_init__()
        self._reports: list[Report] = []
        self._sum_over_ranks({})

    def accumulate(self, samples: Sequence[Sample], dropout_key: str, loss_scale: float) -> Totals:
        shards = self._shard(samples)
        self._command(Accumulate(shards, dropout_key, loss_scale))
        metrics = self._sum_over_ranks(super().accumulate(shards[0], dropout_key, loss_scale))
        self.group.reduce(self.gradients())
        return metrics

    def evaluate(self, samples: Sequence[Sample]) -> Sums:
        shards = self._shard(samples)
        self._command(Evaluate(shards))
        sums, denominator = super().evaluate(shards[0])
        return Sums(self._sum_over_ranks(sums), denominator)

    def reply_log_probs(self, samples: Sequence[Sample], as_in_training: bool) -> dict[int, float]:
        shards = self._shard(samples)
        self.group.broadcast_object(MeasureReplies(shards, as_in_training))  # no weight has changed yet
        found = super().reply_log_probs(shards[0], as_in_training)
        self._sum_over_ranks({})
        return {key: value for each in self.group.all_gather_object(found) for key, value in each.items()}

    def enter_stage(self, stage: int, finished_blocks: Sequence[Path]) -> None:
        self.group.broadcast_object(EnterStage(stage, finished_blocks))
        super().enter_stage(stage, finished_blocks)
        self._sum_over_ranks({})

    def use_int8(self, exact_layers: Collection[str] | None, on_progress: Progress = no_progress) -> None:
        super().use_int8(exact_layers, on_progress)  # first, so that this rank makes the copy and reports on it
        self.group.broadcast_object(UseInt8(exact_layers))
        self._sum_over_ranks({})

    def peak_bytes(self) -> int:
        return max(super().peak_bytes(), *(report.peak_bytes for report in self._reports))

    def flop(self) -> int:
        return super().flop() + sum(report.flop for report in self._reports)

    def _shard(self, samples: Sequence[Sample]) -> Shards:
        """Share the samples out, each with its partner. Rank 0 gets the smallest shard, as it has more to do."""
        by_rank = shard_by_tokens([LossGroup(sample.with_partner) for sample in samples], self.group.rank.size)
        return [[group.samples[0] for group in groups] for groups in by_rank]

    def _command(self, command: Accumulate | Evaluate) -> None:
        self.group.broadcast_object(command)
        self.group.broadcast(self.model.parameters.values())

    def _sum_over_ranks(self, totals: Totals) -> Totals:
        self._reports = self.group.all_gather_object(Report(totals))
        for number, report in enumerate(self._reports, 1):
            if report.error:
                raise UserError(f"In process {number} of {self.group.rank.size}: {report.error}")
        return add_up(report.totals for report in self._reports)


@dataclass
class OtherReplica(Replica):
    """Any rank but 0."""

    group: ProcessGroup

    def serve(self) -> None:
        """Carry out rank 0's commands until it says that the run has ended."""
        rank = self.group.rank.number
        self._sum_over_ranks({})
        while True:
            match self.group.broadcast_object():
                case Accumulate(shards, dropout_key, loss_scale):
                    self.group.broadcast(self.model.parameters.values())
                    self.zero_gradients()
                    metrics = self.accumulate(shards[rank], dropout_key, loss_scale)
                    self.autotune()
                    self._sum_over_ranks(metrics)
                    self.group.reduce(self.gradients())
                case Evaluate(shards):
                    self.group.broadcast(self.model.parameters.values())
                    self._sum_over_ranks(self.evaluate(shards[rank]).values)
                case MeasureReplies(shards, as_in_training):
                    found = self.reply_log_probs(shards[rank], as_in_training)
                    self._sum_over_ranks({})
                    self.group.all_gather_object(found)
                case EnterStage(stage, finished_blocks):
                    self.enter_stage(stage, finished_blocks)
                    self._sum_over_ranks({})
                case UseInt8(exact_layers):
                    self.use_int8(exact_layers)
                    self._sum_over_ranks({})
                case Finish():
                    return

    def _sum_over_ranks(self, totals: Totals) -> Totals:
        reports = self.group.all_gather_object(Report(totals, self.peak_bytes(), self.flop()))
        if any(report.error for report in reports):  # rank 0 tells the user
            raise LostContact
        return add_up(report.totals for report in reports)
