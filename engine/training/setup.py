"""From a plan to a streamed model that is ready for work."""

import gc
from dataclasses import replace
from pathlib import Path

from engine.files import MIB
from engine.hardware.process import resident_bytes
from engine.planning.planner import Plan, Planner
from engine.streaming.adapter import AdapterSpec
from engine.streaming.devices import open_device
from engine.streaming.model import StreamedModel, measure_weights
from engine.streaming.selfcheck import self_check
from engine.training.observer import Observer, phase
from engine.weights.nf4 import cached_nf4

_STILL_TO_LOAD = 30 * MIB  # library code and buffers that only real work touches


def open_model(planner: Planner, folder: Path, observer: Observer) -> tuple[StreamedModel, Plan]:
    """Plans once more, with the weights' real sizes and this process's real size."""
    settings, target = planner.require_fit().settings, planner.target
    device = open_device(target.device, target.fused_attention)
    device.limit_memory(planner.budget - target.library_bytes * (target.kind == "mps"))  # there, they share it
    if not planner.reply_tokens:
        phase(observer, "check", "Checking the engine against transformers")
        observer.emit("self_check", error=self_check(folder, device))
    if settings.method == "qlora":
        converting = phase(observer, "convert", "Shrinking the model to 4 bits (once for each model)")
        folder = cached_nf4(folder, settings.quantize_head, converting)

    phase(observer, "load", "Opening the model")
    measured = measure_weights(folder)
    gc.collect()
    libraries = max(target.library_bytes, resident_bytes() + _STILL_TO_LOAD)
    plan = replace(planner, measured=measured, target=replace(target, library_bytes=libraries)).require_fit()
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
    return StreamedModel(folder, plan.layout, device, None if bare else adapter), plan
