"""Turns a plan into a streamed model that is ready for work."""

import gc
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from trickletune.engine.events import LayoutTuned, SelfCheckPassed
from trickletune.engine.hardware import heap
from trickletune.engine.hardware.kernels import faster_matmul, has_onednn
from trickletune.engine.hardware.neighbours import neighbours
from trickletune.engine.hardware.process import resident_bytes
from trickletune.engine.observer import Observer, phase
from trickletune.engine.planning.memory import FOUR_BIT_CHECK_BYTES, KERNEL_CACHE_BYTES
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.stages import training_stages
from trickletune.engine.settings import Settings
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.autotuner import Autotuner
from trickletune.engine.streaming.check_record import CheckRecord, PassedCheck
from trickletune.engine.streaming.devices import Device, open_device
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.streaming.model import StreamedModel, Trainable, measure_weights
from trickletune.engine.streaming.selfcheck import Variant, check_16_bits, check_stored_types, self_check
from trickletune.engine.units import MIB
from trickletune.engine.weights.nf4 import cached_nf4
from trickletune.engine.weights.source import ModelSource, open_source

_STILL_TO_LOAD = 15 * MIB  # library code and buffers that only real work touches
_WORTH_PROBING = 10**6  # weights in a block; with fewer, the choice of matmul kernel makes no difference


class Opened(NamedTuple):
    """An open model, and what was decided while opening it."""

    model: StreamedModel
    plan: Plan
    spec: RunSpec
    autotuner: Autotuner
    library_bytes: int
    """The measured size of this process before any weights were loaded."""


class _Checked(NamedTuple):
    """The self-check's result, and how it bears on the size of this process."""

    error: float = 0.0
    kernel_bytes: int = 0
    """What the check has left in oneDNN's kernel cache, which the memory model counts by itself."""
    code_bytes: int = 0
    """The code that only the check of 4-bit weights imports, which the memory model also counts by itself."""
    least_bytes: int = 0
    """The size that the process would have if a check that was on record had been run."""

    def library_bytes(self) -> int:
        """Measure this process, leaving out what has its own term in the memory model."""
        return max(bytes_in_use() - self.kernel_bytes, self.least_bytes) - self.code_bytes + _STILL_TO_LOAD


@dataclass(frozen=True)
class ModelOpener:
    """A model that is checked and planned, and can be opened as often as needed, each time with the same layout."""

    planner: Planner
    plan: Plan
    source: ModelSource
    device: Device
    observer: Observer
    library_bytes: int
    generating: bool

    @property
    def spec(self) -> RunSpec:
        return self.planner.resolve(self.plan)

    def open(self) -> Opened:
        """Open the model with the planner's checkpoint."""
        return self._open(self.spec)

    def open_at(self, checkpoint: Path | None, stage: int, settings: Settings) -> Opened:
        """Open it with another checkpoint, and with other settings that need the same memory as the plan's."""
        spec = replace(self.planner, checkpoint=checkpoint, stage=stage).resolve(self.plan)
        return self._open(replace(spec, settings=settings))

    def _open(self, spec: RunSpec) -> Opened:
        planner, observer = self.planner, self.observer
        trainable = _trainable(spec, planner.shape.layers, self.generating)
        model = StreamedModel(self.source, self.plan.layout, self.device, trainable)

        def announce(message: str) -> None:
            observer.emit(LayoutTuned(message=message, resident=model.resident_blocks, layout=asdict(model.layout)))

        autotuner = Autotuner(model, planner.fitter(), planner.budget, announce)
        return Opened(model, self.plan, spec, autotuner, self.library_bytes)


def open_model(planner: Planner, model_source: Path | ModelSource, observer: Observer, frozen: bool = False) -> Opened:
    """Prepare a model, and open it with the planner's checkpoint."""
    return prepare_model(planner, model_source, observer, frozen).open()


def prepare_model(
    planner: Planner, model_source: Path | ModelSource, observer: Observer, frozen: bool = False
) -> ModelOpener:
    """Run the self-check, and convert the weights if the method needs that.

    The plan is made once more on the way, with the weights' real sizes and this process's real size. A `frozen`
    model is opened as for generation: with no self-check, and with nothing to train that is not already saved.
    """
    source, target, first_plan = open_source(model_source), planner.target, planner.require_fit()
    first, generating = planner.resolve(first_plan), frozen or bool(planner.reply_tokens)
    device = _open_device(planner)
    matmul, checked = _choose_matmul(planner, first_plan), _Checked()
    if not generating:
        phase(observer, "check", "Checking the engine against transformers")
        variant = Variant(
            method=first.method,
            train_tokens=bool(first.settings.train_tokens),
            four_bit=first.method.quantises_base,
            four_bit_head=first.settings.quantize_head,
            dtype=first_plan.layout.dtype,
            matmul=matmul,
        )
        checked = _check_once(source, device, variant)
        check_stored_types(source, device, variant.dtype)
        observer.emit(SelfCheckPassed(error=checked.error))
    if first.method.quantises_base:
        converting = phase(observer, "convert", "Shrinking the model to 4 bits (once for each model)")
        source = cached_nf4(source, first.settings.quantize_head, converting)

    phase(observer, "load", "Opening the model")
    measured = measure_weights(source, first.trained_weights if generating else None)
    library_bytes = checked.library_bytes()
    planner = replace(
        planner,
        settings=replace(planner.settings, matmul=matmul),
        measured=measured,
        target=replace(target, library_bytes=max(target.library_bytes, library_bytes)),
    )
    return ModelOpener(planner, planner.require_fit(), source, device, observer, library_bytes, generating)


def _check_once(source: ModelSource, device: Device, variant: Variant) -> _Checked:
    """Run the self-check, unless it is on record that it passes.

    A run is planned with the same size of the libraries either way, so that the record does not change its passes.
    """
    record, at_start, kernel_bytes = CheckRecord(source, device, variant), bytes_in_use(), 0
    code_bytes = FOUR_BIT_CHECK_BYTES if variant.four_bit else 0
    if earlier := record.read():
        return _Checked(earlier.error, code_bytes=code_bytes, least_bytes=at_start + earlier.loaded_bytes)
    error = self_check(source, device, variant)
    if variant.dtype != "fp32":
        before = bytes_in_use()
        check_16_bits(source, device, variant)
        if device.traits.is_cpu:
            kernel_bytes = min(max(0, bytes_in_use() - before), KERNEL_CACHE_BYTES)
    record.write(PassedCheck(error, loaded_bytes=max(0, bytes_in_use() - kernel_bytes - at_start)))
    return _Checked(error, kernel_bytes, code_bytes)


def bytes_in_use() -> int:
    """Return this process's size without what the self-check has freed, which the heap would otherwise still hold."""
    gc.collect()
    heap.trim()
    return resident_bytes()


def _open_device(planner: Planner) -> Device:
    target = planner.target
    if target.processes_per_device > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // target.processes_per_device))
    device = open_device(target.device, target.fused_attention)
    if target.traits.is_cpu and planner.settings.window == "auto":
        device.neighbours = neighbours()
    libraries = target.library_bytes if target.traits.libraries_share_budget else 0
    device.limit_memory(planner.budget - libraries)
    return device


def _choose_matmul(planner: Planner, plan: Plan) -> str:
    """Return the matmul kernel to use. There is a choice only for fp32 on a CPU."""
    if planner.target.traits.is_gpu or plan.layout.dtype != "fp32" or not has_onednn():
        return "blas"
    if plan.settings.matmul != "auto":
        return plan.settings.matmul
    if planner.shape.block_weights < planner.shape.layers * _WORTH_PROBING or faster_matmul() == "blas":
        return "blas"
    with_onednn = replace(planner, settings=replace(planner.settings, matmul="onednn"))  # which needs more memory
    return "onednn" if with_onednn.plan().fits else "blas"


def master_spec(spec: RunSpec, layers: int, stage: int) -> MasterSpec:
    """Return which base weights the run trains at that stage."""
    return MasterSpec(
        blocks=training_stages(spec.settings, layers)[stage],
        everything=spec.method.trains_embeddings,
        seed=f"{spec.rounding_seed}/{stage}",
        saved=spec.trained_weights,
    )


def _trainable(spec: RunSpec, layers: int, generating: bool) -> Trainable:
    settings = spec.settings
    if generating and not spec.adapter:
        return MasterSpec(saved=spec.trained_weights)
    if spec.method.trains_base_weights:
        return master_spec(spec, layers, spec.stage)
    assert settings.alpha
    return AdapterSpec(
        rank=settings.rank,
        alpha=settings.alpha,
        targets=settings.targets,
        rslora=settings.rslora,
        dropout=settings.dropout,
        seed=settings.seed,
        tokens=spec.special_tokens,
        saved=spec.adapter,
    )
