"""Data parallelism: several replicas each take a shard of an update's samples.

Only rank 0 has the trainer, with its checkpoints and its clock. It broadcasts a command for each piece of work, and
then all the ranks do their parts of it. `rank_replica.py` says how they share gradients and the optimizer's state.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trickletune.engine.data.packing import Sample, shard_by_tokens
from trickletune.engine.evaluation.held_out import Sums
from trickletune.engine.objectives.objective import LossGroup, Totals
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.training.rank_replica import Abandoned, RankReplica, Report

Shards = list[list[Sample]]
"""Each rank's samples."""


@dataclass(frozen=True)
class Accumulate:
    shards: Shards
    dropout_key: str
    loss_scale: float


@dataclass(frozen=True)
class StartOptimizer:
    optimizer: str
    checkpoint: Path | None


@dataclass(frozen=True)
class TakeStep:
    rate: float
    loss_scale: float


@dataclass(frozen=True)
class SaveOptimizer:
    folder: Path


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


@dataclass
class MainReplica(RankReplica):
    """Rank 0, which the trainer drives as if it were alone."""

    def __post_init__(self) -> None:
        """Wait until the other ranks have opened the model."""
        super().__post_init__()
        self._others_are_at_work = False
        self._sum_over_ranks({})

    def start_optimizer(self, checkpoint: Path | None = None) -> None:
        with self._command(StartOptimizer(self.model.layout.optimizer, checkpoint)):
            self._start_shard(self.model.layout.optimizer, checkpoint)

    def accumulate(self, samples: Sequence[Sample], dropout_key: str, loss_scale: float) -> Totals:
        shards = self._shard(samples)
        with self._command(Accumulate(shards, dropout_key, loss_scale)):
            return self._sum_over_ranks(super().accumulate(shards[0], dropout_key, loss_scale))

    def step(self, rate: float, loss_scale: float) -> float:
        with self._command(TakeStep(rate, loss_scale)):
            return self._step_shard(rate, loss_scale)

    @property
    def can_save(self) -> bool:
        return self.group.is_intact or not self._is_sharded

    def save_optimizer(self, folder: Path) -> None:
        if not self._is_sharded:
            super().save_optimizer(folder)
            return
        with self._command(SaveOptimizer(folder)):
            self._save_shard(folder)
            self._sum_over_ranks({})

    def evaluate(self, samples: Sequence[Sample]) -> Sums:
        shards = self._shard(samples)
        with self._command(Evaluate(shards)):
            sums, denominator = super().evaluate(shards[0])
            return Sums(self._sum_over_ranks(sums), denominator)

    def reply_log_probs(self, samples: Sequence[Sample], as_in_training: bool) -> dict[int, float]:
        shards = self._shard(samples)
        with self._command(MeasureReplies(shards, as_in_training)):
            found = super().reply_log_probs(shards[0], as_in_training)
            self._sum_over_ranks({})
            return {key: value for each in self.group.all_gather_object(found) for key, value in each.items()}

    def enter_stage(self, stage: int, finished_blocks: Sequence[Path]) -> None:
        with self._command(EnterStage(stage, finished_blocks)):
            super().enter_stage(stage, finished_blocks)
            self._sum_over_ranks({})

    def use_int8(self, exact_layers: Collection[str] | None, on_progress: Progress = no_progress) -> None:
        super().use_int8(exact_layers, on_progress)  # first, so that this rank makes the copy and reports on it
        with self._command(UseInt8(exact_layers)):
            self._sum_over_ranks({})

    def peak_bytes(self) -> int:
        return max(super().peak_bytes(), *(report.peak_bytes for report in self._reports))

    def flop(self) -> int:
        return super().flop() + sum(report.flop for report in self._reports[1:])

    def _shard(self, samples: Sequence[Sample]) -> Shards:
        """Share the samples out, each with its partner. Rank 0 gets the smallest shard, as it has more to do."""
        by_rank = shard_by_tokens([LossGroup(sample.with_partner) for sample in samples], self.group.rank.size)
        return [[group.samples[0] for group in groups] for groups in by_rank]

    @contextmanager
    def _command(self, command: object) -> Iterator[None]:
        """Have the other ranks do their parts during the block. If the last such block was left, recall them first."""
        if self._others_are_at_work:
            self._exchange(Report(abandons=True))
        self.group.broadcast_object(command)
        self._others_are_at_work = True
        yield
        self._others_are_at_work = False


@dataclass
class OtherReplica(RankReplica):
    """Any rank but 0."""

    def serve(self) -> None:
        """Carry out rank 0's commands until it says that the run has ended."""
        self._sum_over_ranks({})
        while not isinstance(command := self.group.broadcast_object(), Finish):
            try:
                self._carry_out(command)
            except Abandoned:
                self.zero_gradients()

    def _carry_out(self, command: object) -> None:
        rank = self.group.rank.number
        match command:
            case StartOptimizer(optimizer, checkpoint):
                self._start_shard(optimizer, checkpoint)
            case Accumulate(shards, dropout_key, loss_scale):
                metrics = self.accumulate(shards[rank], dropout_key, loss_scale)
                self.autotune()
                self._sum_over_ranks(metrics)
            case TakeStep(rate, loss_scale):
                self._step_shard(rate, loss_scale)
            case SaveOptimizer(folder):
                self._save_shard(folder)
                self._sum_over_ranks({})
            case Evaluate(shards):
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
