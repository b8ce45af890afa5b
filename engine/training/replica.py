"""A replica: one process's copy of the model, which trains and evaluates within its memory budget."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from trickletune.engine.cache import build_once
from trickletune.engine.data.packing import Sample
from trickletune.engine.evaluation.held_out import Sums
from trickletune.engine.evaluation.recall import Recall, measure_recall
from trickletune.engine.events import RepliesCompared
from trickletune.engine.objectives.accumulation import summed_loss, token_log_probs
from trickletune.engine.objectives.objective import LossGroup, Objective, Prepared, Totals, add_up, one_by_one
from trickletune.engine.planning.layout import Layout
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.autotuner import Autotuner
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.opening import master_spec
from trickletune.engine.streaming.smoothing import smoothing_factors
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.training.checkpoints import OPTIMIZER_FILE, optimizer_files
from trickletune.engine.training.optimizer import Optimizer
from trickletune.engine.weights.checkpoint import read_header
from trickletune.engine.weights.copies import int8_folder
from trickletune.engine.weights.int8_copy import Int8Copy, convert, open_copy
from trickletune.engine.weights.matrices import gradient_of

Result = TypeVar("Result")


@dataclass
class Replica:
    """Does all the work of a run that has one process. `data_parallel.py` extends it to several."""

    backbone: Backbone
    objective: Objective
    spec: RunSpec
    autotuner: Autotuner | None
    strength: float = field(default=1.0, kw_only=True)
    """The adapter's strength in `evaluate`."""

    def __post_init__(self) -> None:
        self._update_s = 0.0
        self.compared: RepliesCompared | None = None
        """The best and the worst reply to one of this rank's prompts in the last update, if it generated any."""
        self._int8: Int8Copy | None = None
        self._opened_copy: Int8Copy | None = None
        self._optimizer: Optimizer | None = None

    @property
    def model(self) -> StreamedModel:
        return self.backbone.model

    @property
    def int8_folder(self) -> Path:
        return int8_folder(self.model.meta_model.source, self.spec.settings, self.model.layout.dtype)

    def use_int8(self, exact_layers: Collection[str] | None, on_progress: Progress = no_progress) -> None:
        """Compute gradients in int8, apart from these layers, or with None in floating point."""
        self._int8 = None
        if exact_layers is not None:
            self._opened_copy = self._opened_copy or self._int8_copy(on_progress)
            self._int8 = replace(self._opened_copy, exact=frozenset(exact_layers))
        self.model.use_int8(self._int8)

    def _int8_copy(self, on_progress: Progress) -> Int8Copy:
        """Return the model's copy, converting the model if the cache does not have it yet."""
        model, source = self.model, self.model.meta_model.source

        def build(into: Path) -> None:
            model.use_int8(None)
            convert(source, into, smoothing_factors(model), on_progress)

        return open_copy(build_once(self.int8_folder, build), model.device.torch)

    def start_optimizer(self, checkpoint: Path | None = None) -> None:
        """Make the optimizer for the parameters that are being trained now, with any state in that checkpoint."""
        self._make_optimizer(self.model.parameters, self.model.layout, checkpoint)

    def _make_optimizer(self, parameters: Mapping[str, nn.Parameter], layout: Layout, checkpoint: Path | None) -> None:
        self._optimizer = Optimizer(parameters, self.spec.settings, layout, self.model.master.undecayed)
        if checkpoint:
            self._optimizer.load(optimizer_files(checkpoint))

    def step(self, rate: float, loss_scale: float) -> float:
        """Apply and clear the gradients, and return their norm. If it is not finite, only clear them."""
        assert self._optimizer
        return self._optimizer.step(rate, loss_scale)

    @property
    def can_save(self) -> bool:
        """Whether all of the optimizer's state is still to be had."""
        return True

    def save_optimizer(self, folder: Path) -> None:
        assert self._optimizer
        self._optimizer.save(folder / OPTIMIZER_FILE)

    def accumulate(self, samples: Sequence[Sample], dropout_key: str, loss_scale: float) -> Totals:
        """Add `loss_scale` times the update's gradient to the parameters' gradients. Return its `loss` and metrics."""
        self.model.use_int8(self._int8)
        groups, totals, metrics, self.compared = self._prepare(samples, dropout_key)
        denominator, context = self.objective.denominator(totals), self.model.context(dropout_key)

        def passes() -> Totals:
            self.backbone.passes.clear()
            return summed_loss(self.backbone, self.objective, groups, totals, context, loss_scale / denominator)

        started = time.perf_counter()
        sums = self._add_gradients(passes)
        self._update_s = time.perf_counter() - started
        return Sums(add_up([{"loss": 0}, sums, metrics]), denominator).means()

    def evaluate(self, samples: Sequence[Sample]) -> Sums:
        """Return the samples' summed `loss` and metrics, without gradients or dropout.

        This is never in int8, so that the loss is the one that the adapter has on the model that its user will run.
        """
        self.model.use_int8(None)
        groups, totals, metrics, _ = self._prepare(samples, None)
        context = replace(self.model.context(), strength=self.strength)
        sums = self._within_memory(lambda: summed_loss(self.backbone, self.objective, groups, totals, context))
        return Sums(add_up([sums, metrics]), self.objective.denominator(totals))

    def reply_log_probs(self, samples: Sequence[Sample], as_in_training: bool) -> dict[int, float]:
        """Return the log-probability of each sample's reply and of its partner's, by their keys.

        They are packed and computed as an update or an evaluation of the same samples would be.
        """
        self.model.use_int8(self._int8 if as_in_training else None)
        batches = [[LossGroup(sample.with_partner) for sample in samples]]
        if self.spec.settings.objective_traits.reads == "verdicts":
            batches = [one_by_one(samples), one_by_one(each for sample in samples for each in sample.with_partner[1:])]
        found: dict[int, float] = {}
        for groups in batches:
            log_probs = self._within_memory(partial(token_log_probs, self.backbone, groups, self.model.context()))
            found |= {sample.key: float(values.sum()) for sample, values in log_probs.items()}
        return found

    def recall(self, samples: Sequence[Sample]) -> Recall:
        """Return how well the model gives these samples' replies back. They are few, so one process does it alone."""
        self.model.use_int8(None)
        return self._within_memory(lambda: measure_recall(self.backbone, samples))

    def enter_stage(self, stage: int, finished_blocks: Sequence[Path]) -> None:
        """Start training that stage's blocks. The blocks that were being trained are now in these files."""
        self._optimizer = None  # with its state, before the next blocks take the memory
        for path in finished_blocks:
            self.model.meta_model.overlay(read_header(path))
        self.model.train_base_weights(master_spec(self.spec, len(self.model.blocks), stage))
        if self.autotuner:
            self.autotuner.forget()

    def autotune(self) -> None:
        """Let the autotuner learn from the update that has just ended."""
        if self.autotuner and self.backbone.passes:
            self.autotuner.after_update(self.backbone.passes, self._update_s)

    def peak_bytes(self) -> int:
        """Return the peak memory of the process that has needed most."""
        return self.model.device.peak_bytes()

    def flop(self) -> int:
        """Return the floating-point operations of all the processes so far."""
        return self.model.matmul.flop

    def _sum_over_ranks(self, totals: Totals) -> Totals:
        return totals

    def _add_gradients(self, passes: Callable[[], Totals]) -> Totals:
        return self._within_memory(passes, self.zero_gradients)

    @torch.no_grad()
    def _prepare(self, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        prepared = self._within_memory(lambda: self.objective.prepare(self.backbone, samples, update_key))
        return prepared._replace(totals=self._sum_over_ranks(prepared.totals))

    def _within_memory(self, work: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
        """Do the work. If the memory runs out, the autotuner undoes it and repeats it with a smaller layout."""
        return self.autotuner.attempt(work, undo) if self.autotuner else work()

    def gradients(self) -> list[Tensor]:
        return list(map(gradient_of, self.model.parameters.values()))

    def zero_gradients(self) -> None:
        for gradient in self.gradients():
            gradient.zero_()
