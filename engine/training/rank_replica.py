"""What every rank of a data-parallel run does alike: it sums gradients with the others, and steps the tensors it owns.

Each trained tensor has an *owner*, which alone keeps its gradient and optimizer state, and broadcasts its new values
after a step. Base weights are shared out among the ranks, as in stage 2 of ZeRO (Rajbhandari et al. 2020,
arXiv:1910.02054). An adapter is small, so rank 0 owns all of it, and can save it whatever becomes of the others.

A block's sharded gradients go to their owners as soon as a pass has gone back through it, so no rank ever holds them
all. The ranks may need different numbers of passes, so one that has finished goes on taking part, with zeros.

After every stretch of work that can fail, the ranks exchange a `Report`. A rank that has failed sends its error as its
next report. If it fails while tensors are being exchanged, it ends instead, which rank 0 notices.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trickletune.engine.balancing import balanced_ranks
from trickletune.engine.errors import UserError
from trickletune.engine.files import sync
from trickletune.engine.objectives.objective import Totals, add_up
from trickletune.engine.training.checkpoints import optimizer_shard_file
from trickletune.engine.training.process_group import LostContact, ProcessGroup
from trickletune.engine.training.replica import Replica
from trickletune.engine.weights.matrices import gradient_of


@dataclass(frozen=True)
class Report:
    """What one rank tells the others."""

    totals: Totals = field(default_factory=dict)
    peak_bytes: int = 0
    flop: int = 0
    error: str | None = None
    block: int | None = None
    """The block whose gradients it is ready to send."""
    starts_again: bool = False
    """Its memory ran out, and it repeats the update. So must the others, since they hold part of its gradients."""
    abandons: bool = False
    """Rank 0 has left its command, as on a pause, and has another."""


class Abandoned(Exception):
    """Rank 0 no longer wants the work in hand."""


class _StartAgain(Exception):
    """Another rank repeats the update's passes."""


@dataclass
class RankReplica(Replica):
    """A replica with peers. All of them must call the same methods in the same order."""

    group: ProcessGroup

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_sharded = self.spec.method.trains_base_weights
        self._reports: list[Report] = []
        self._owners: dict[str, int] = {}
        self._keys_by_block: dict[int, list[str]] = {}
        self.backbone.after_backward = self._after_backward

    def _start_shard(self, optimizer: str, checkpoint: Path | None) -> None:
        """Share the parameters out, and make the optimizer for this rank's. All the ranks' must be of one kind."""
        model, rank, parameters = self.model, self.group.rank, self.model.parameters
        owners = balanced_ranks([each.numel() for each in parameters.values()], rank.size if self._is_sharded else 1)
        self._owners = dict(zip(parameters, owners, strict=True))
        self._keys_by_block = {index: model.master.keys_in(model.blocks[index]) for index in model.trained_blocks}
        if own := {key: parameters[key] for key, owner in self._owners.items() if owner == rank.number}:
            self._make_optimizer(own, replace(model.layout, optimizer=optimizer), checkpoint)
        self._broadcast_weights()

    def _step_shard(self, rate: float, loss_scale: float) -> float:
        own_norm = self._optimizer.gradient_norm() if self._optimizer else 0.0
        norm = math.sqrt(self._sum_over_ranks({"squared norm": own_norm * own_norm})["squared norm"])
        if self._optimizer:
            self._optimizer.step(rate, loss_scale, norm)
        self._broadcast_weights()
        return norm / loss_scale

    def _save_shard(self, folder: Path) -> None:
        path = folder / optimizer_shard_file(self.group.rank.number, self.group.rank.size)
        if self._optimizer:
            self._optimizer.save(path)
            sync(path)  # rank 0 may be on another computer

    def _broadcast_weights(self) -> None:
        self._sum_over_ranks({})
        for owner, keys in self._by_owner(self._owners).items():
            self.group.broadcast((self.model.parameters[key] for key in keys), owner)

    def zero_gradients(self) -> None:
        for key, parameter in self.model.parameters.items():
            if self._owners[key] == self.group.rank.number:
                gradient_of(parameter).zero_()
            else:
                parameter.grad = None

    def _add_gradients(self, passes: Callable[[], Totals]) -> Totals:
        """Run this rank's passes, and leave each gradient's sum over all the ranks with its owner."""
        while True:
            try:
                sums = self._within_memory(passes, self._start_again)
                while (block := self._exchange_block(None)) is not None:
                    self._reduce(self._keys_by_block[block])
            except _StartAgain:
                self.zero_gradients()
            else:
                sent = {key for keys in self._keys_by_block.values() for key in keys}
                self._reduce(key for key in self._owners if key not in sent)
                return sums

    def _start_again(self) -> None:
        self.zero_gradients()
        if self._is_sharded:
            self._exchange(Report(starts_again=True))

    def _after_backward(self, block: int) -> None:
        if block in self._keys_by_block:
            self._exchange_block(block)
            self._reduce(self._keys_by_block[block])

    def _exchange_block(self, block: int | None) -> int | None:
        """Say which block's gradients this rank has ready. Return the one to reduce, or None if all have finished."""
        reports = self._exchange(Report(block=block))
        if any(report.starts_again for report in reports):
            raise _StartAgain
        blocks = {report.block for report in reports} - {None}
        assert len(blocks) <= 1, "every pass goes back through the same blocks"
        return next(iter(blocks), None)

    def _reduce(self, keys: Iterable[str]) -> None:
        """Add every rank's gradients of these parameters to their owners', and free the others."""
        for owner, owned in self._by_owner(keys).items():
            parameters = [self.model.parameters[key] for key in owned]
            self.group.reduce(map(gradient_of, parameters), owner)
            if owner != self.group.rank.number:
                for parameter in parameters:
                    parameter.grad = None

    def _by_owner(self, keys: Iterable[str]) -> dict[int, list[str]]:
        by_owner: dict[int, list[str]] = {}
        for key in keys:
            by_owner.setdefault(self._owners[key], []).append(key)
        return by_owner

    def _sum_over_ranks(self, totals: Totals) -> Totals:
        return add_up(report.totals for report in self._exchange(Report(totals)))

    def _exchange(self, own: Report) -> list[Report]:
        """Return every rank's report, or raise if any has failed or given the work up."""
        rank, own = self.group.rank, replace(own, peak_bytes=super().peak_bytes(), flop=super().flop())
        self._reports = self.group.all_gather_object(own)
        for number, report in enumerate(self._reports, 1):
            if report.error:
                self.group.is_intact = False
                raise LostContact if rank.number else UserError(f"In process {number} of {rank.size}: {report.error}")
        if self._reports[0].abandons and not own.abandons:
            raise Abandoned
        return self._reports
