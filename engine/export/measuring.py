"""Measures the loss of a quantised export, by opening its file in the engine. This module imports torch."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from trickletune.engine.data.order import Indices
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError, is_out_of_memory
from trickletune.engine.evaluation.held_out import Sums, held_out_metrics
from trickletune.engine.events import Evaluated
from trickletune.engine.export.gguf.file import Computed, GgufFile
from trickletune.engine.export.gguf.quantising import stored_bytes
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.quality import (
    Candidate,
    Measurements,
    measurements_file,
    next_trial,
    report,
    stored_measurements,
)
from trickletune.engine.export.request import QUANT_BYTES, Findings
from trickletune.engine.files import require_space, write_json
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.hardware.target import Target
from trickletune.engine.methods import LORA
from trickletune.engine.objectives.registry import objective_for
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.runs.examples import examples_problem
from trickletune.engine.runs.strength import AS_TRAINED
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.training.reference import Reference
from trickletune.engine.training.replica import Replica

_MOST_TAUGHT = 32
_MORE_TRIALS_S = 20
"""One other precision is always tried, which at most doubles an export's time. More follow while this quick."""


class _Scorer:
    """Gives the loss of any model on a run's examples, through the evaluation of training and within its budget."""

    def __init__(self, origin: Origin, base: Path, target: Target, meter: Meter) -> None:
        self._origin, self._base, self._target, self._meter = origin, base, target, meter
        if origin.run.settings.objective_traits.generates:
            raise UserError("A run on rewards has no loss to measure that by. Try the file, or export it as f16.")
        if problem := examples_problem(origin.run):
            raise UserError(f"The run's tokenised examples are damaged ({problem}). The Try tab makes them again.")
        self._store = TokenStore(origin.run.data_folder)
        # Nothing stays resident, since each block is needed once in a pass.
        self._settings = replace(origin.run.settings, from_adapter=None, dropout=0, window="0", processes=1)
        learned, self._held_out = self._store.split(self._settings.holdout or 0, self._settings.seed)
        self._taught = learned[np.unique(np.linspace(0, len(learned) - 1, _MOST_TAUGHT).astype(int))]
        self._reference: Reference | None = None
        """The base model's log-probabilities, once they have been measured for an objective that needs them."""

    def references(self) -> Measurements:
        """Return the losses of the base and the tuned model: on the held-out examples, if those show a gain.

        They are in fp32 if that fits, because a gentle run's gain can be smaller than the rounding of 16 bits.
        """
        in_fp32 = self._planner(self._base, replace(self._settings, dtype="fp32"), self._origin.tuned_weights)
        dtype = "fp32" if in_fp32.plan().fits else self._settings.float_dtype
        if len(self._held_out) and (held_out := self._references(dtype, are_held_out=True)).has_gain:
            return held_out
        return self._references(dtype, are_held_out=False)

    def _references(self, dtype: str, are_held_out: bool) -> Measurements:
        origin, indices = self._origin, self._held_out if are_held_out else self._taught
        settings, recorded = replace(self._settings, dtype=dtype), {}
        # A loss that has a reference is measured against the base model here, which a continued run's own is not.
        if are_held_out and dtype == origin.run.settings.dtype and not self._needs_reference:
            recorded = {event.step: event.loss for event in origin.run.event_log.of(Evaluated)}
        base = None if origin.run.settings.from_adapter else recorded.get(0)
        tuned = recorded.get(origin.step or -1) if origin.is_as_trained else None
        if base is None:
            base = self._base_loss(settings, indices)
        if tuned is None:
            tuned = self._loss("the tuned model", self._base, settings, indices, origin.tuned_weights)
        return Measurements(base, tuned, len(indices), are_held_out, dtype)

    @property
    def _needs_reference(self) -> bool:
        return self._settings.objective_traits.needs_reference_log_probs

    def _base_loss(self, settings: Settings, indices: Indices) -> float:
        frozen = _with_nothing_trained(settings) if settings.training_method.trains_base_weights else settings
        return self._loss("the base model", self._base, frozen, indices, is_base=True)

    def loss_of(self, path: Path, title: str, like: Measurements) -> float:
        """Return the loss of a whole model's file, measured as the references were."""
        settings, indices = (
            replace(self._settings, dtype=like.dtype),
            self._held_out if like.are_held_out else self._taught,
        )
        if self._needs_reference and self._reference is None:
            self._base_loss(settings, indices)
        return self._loss(title, path, _with_nothing_trained(settings), indices)

    def _planner(self, model: Path, settings: Settings, tuned_weights: Path | None) -> Planner:
        settings = replace(settings, seq_len=Summary.open(self._origin.run.data_folder).limit)
        scored = self._store.lengths[np.append(self._held_out, self._taught)]
        return Planner(settings, load_shape(str(model)), self._target, scored, checkpoint=tuned_weights)

    def _loss(
        self,
        title: str,
        model: Path,
        settings: Settings,
        indices: Indices,
        tuned: Path | None = None,
        is_base: bool = False,
    ) -> float:
        self._meter.begin(f"Measuring the loss of {title}")
        planner = self._planner(model, settings, tuned)
        opened = open_model(planner, model, Unobserved(), frozen=True)
        # Progress is in the bytes of weights that are read. Packing can add a pass, so it stops at the expected total.
        passes = math.ceil(self._store.lengths[indices].sum() / opened.model.layout.pass_tokens)
        block_bytes, device, blocks = planner.fitter().work.sizes.block, opened.model.device, count(1)
        total = passes * planner.shape.layers * block_bytes
        backbone = Backbone(
            opened.model, on_block=lambda *_: self._meter(min(next(blocks) * block_bytes, total), total)
        )
        strength = self._origin.strength if tuned else AS_TRAINED
        replica = Replica(
            backbone,
            objective_for(opened.spec, self._store, opened.model),
            opened.spec,
            opened.autotuner,
            strength=strength,
        )
        if is_base and self._needs_reference:
            self._reference = self._reference or Reference(self._store)
            self._reference.measure_tested(replica, indices)
        loss = held_out_metrics(self._store, indices, partial(self._evaluate, replica))["loss"]
        del opened, backbone, replica
        gc.collect()
        device.release_freed()
        if not math.isfinite(loss):
            raise UserError(f"The loss of {title} is not a finite number. Export an earlier checkpoint, or as f16.")
        return loss

    def _evaluate(self, replica: Replica, samples: Sequence[Sample]) -> Sums:
        return replica.evaluate(self._reference.attach(samples) if self._reference else samples)


def _with_nothing_trained(settings: Settings) -> Settings:
    """Return settings that plan for the stored weights as they are, with as little else as a plan can hold."""
    return replace(settings, method=LORA.name, quantize_head=False, train_tokens=False, rank=1)


def _candidate(file: GgufFile) -> Candidate:
    """Describe a file that is not yet written. Each bit more for a weight quarters its squared rounding error."""
    rounded = (tensor for tensor in file.tensors.values() if isinstance(tensor, Computed))
    noise = sum(math.prod(each.shape) * 4 ** -(8 * stored_bytes(each.kind, 256) / 256) for each in rounded)
    return Candidate(file.nbytes, noise)


@dataclass(frozen=True)
class QualityCheck:
    """Finds what a quantised export keeps of its run's gain, and what other precisions would."""

    origin: Origin
    base: Path
    file_at: Callable[[str], GgufFile]
    """Gives the content of the export's file at any precision."""
    adapter_size: int | None
    """The size of a GGUF adapter, if that would run on the base. It is then the smallest file, and loses nothing."""
    meter: Meter

    def run(self, path: Path, quant: str, target: Target) -> Findings:
        """Measure the file at `path`. If that cannot be done, say why: the file itself is sound, and is kept."""
        candidates = {each: _candidate(self.file_at(each)) for each in QUANT_BYTES}
        try:
            with exclusive_device(target.device):
                scorer = _Scorer(self.origin, self.base, target, self.meter)
                known = stored_measurements(self.origin) or scorer.references()
                self._record(known, quant, scorer.loss_of(path, "the exported file", known))
                if not self.adapter_size:
                    with suppress(UserError):  # as when the drive has no room; the report names what is unmeasured
                        self._try_others(scorer, known, candidates, path.with_name("trial.gguf"))
        except Exception as error:
            if not (isinstance(error, UserError) or is_out_of_memory(error)):
                raise
            reason = str(error) if isinstance(error, UserError) else "The memory ran out."
            return Findings(notes=[f"What it keeps of the run's gain could not be measured. {reason}"])
        return report(known, quant, candidates, self.adapter_size)

    def _try_others(self, scorer: _Scorer, known: Measurements, candidates: dict[str, Candidate], path: Path) -> None:
        started = time.monotonic()
        while time.monotonic() - started < _MORE_TRIALS_S and (quant := next_trial(known, candidates)):
            file, trial = self.file_at(quant), path.with_stem(f"{path.stem}-{quant}")
            require_space(path.parent, 2 * file.nbytes, "A trial")  # twice, so that a mere trial never fills a drive
            try:
                self.meter.begin(f"Trying {quant.upper()}, to find the smallest file that keeps the gain", file.nbytes)
                file.write(trial, self.meter)
                self._record(known, quant, scorer.loss_of(trial, quant.upper(), known))
            finally:
                trial.unlink(missing_ok=True)

    def _record(self, known: Measurements, quant: str, loss: float) -> None:
        known.losses[quant] = loss
        path = measurements_file(self.origin)
        with suppress(OSError):  # it only saves time later
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, asdict(known))
