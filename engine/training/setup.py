"""From a plan to a streamed model that is ready for work."""

import gc
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from engine.files import MIB
from engine.hardware.kernels import faster_matmul, has_onednn
from engine.hardware.process import resident_bytes
from engine.planning.planner import Plan, Planner
from engine.streaming.adapter import AdapterSpec
from engine.streaming.autotuner import Autotuner
from engine.streaming.devices import open_device
from engine.streaming.model import StreamedModel, measure_weights
from engine.streaming.selfcheck import self_check
from engine.training.observer import Observer, phase
from engine.weights.nf4 import cached_nf4

_STILL_TO_LOAD = 15 * MIB  # library code and buffers that only real work touches
_WORTH_PROBING = 10**6  # weights in a block


class Opened(NamedTuple):
    model: StreamedModel
    plan: Plan
    autotuner: Autotuner
    library_bytes: int
    """This process's own size, as measured."""


def open_model(planner: Planner, folder: Path, observer: Observer) -> Opened:
    """Plans once more, with the weights' real sizes and this process's real size."""
    first, target = planner.require_fit(), planner.target
    settings, matmul = first.settings, first.settings.matmul
    if (target.kind, first.layout.dtype) != ("cpu", "fp32") or not has_onednn():
        matmul = "blas"
    elif matmul == "auto":
        matmul = faster_matmul() if planner.shape.block_weights >= _WORTH_PROBING else "blas"
    device = open_device(target.device, target.fused_attention)
    device.limit_memory(planner.budget - target.library_bytes * (target.kind == "mps"))  # there, they share it
    if not planner.reply_tokens:
        phase(observer, "check", "Checking the engine against transformers")
        observer.emit("self_check", error=self_check(folder, device, matmul))
    if settings.method == "qlora":
        converting = phase(observer, "convert", "Shrinking the model to 4 bits (once for each model)")
        folder = cached_nf4(folder, settings.quantize_head, converting)

    phase(observer, "load", "Opening the model")
    measured = measure_weights(folder)
    gc.collect()
    libraries = resident_bytes() + _STILL_TO_LOAD
    planner = replace(
        planner,
        settings=replace(planner.settings, matmul=matmul),
        measured=measured,
        target=replace(target, library_bytes=max(target.library_bytes, libraries)),
    )
    plan = planner.require_fit()
    assert settings.alpha
    adapter = AdapterSpec(
        rank=settings.rank,
        alpha=settings.alpha,
        targets=settings.targets,
        rslora=settings.rslora,
        dropout=settings.dropout,
        seed=settings.seed,
        saved=Path(settings.from_adapter) if settings.from_adapter else None,
    )
    bare = planner.reply_tokens and not adapter.saved
    model = StreamedModel(folder, plan.layout, device, None if bare else adapter)

    def say(message: str) -> None:
        observer.emit("tuned", message=message, resident=model.resident_blocks, layout=asdict(model.layout))

    return Opened(model, plan, Autotuner(model, planner.fitter(), planner.budget, say), libraries)
