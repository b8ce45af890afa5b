"""A few real updates, to set beside the estimate. Nothing is kept but the figures. Imports torch, so it is a task."""

import time
from itertools import islice
from typing import Any

import numpy as np

from engine.data.order import Order
from engine.errors import is_out_of_memory
from engine.hardware.process import prepare_for_torch
from engine.places import home
from engine.planning.estimate import exact_planner
from engine.runs.calibration import calibrate
from engine.runs.devices import device_to_ourselves
from engine.settings import Settings
from engine.tasks import publish
from engine.training.observer import phase
from engine.units import GIB
from engine.weights.hub import fetch_model

_TIMED_UPDATES = 2
_ENOUGH_S = 30


class _Report:
    """Publishes itself at every change, so that a worker that is killed has said how far it got."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {"stage": "load", "message": "Starting", "done": 0, "total": 0, "peaks": {}}

    def update(self, **fields: Any) -> None:
        self.fields |= fields
        publish(self.fields)

    def emit(self, kind: str, **fields: Any) -> None:
        if kind == "phase":
            self.update(message=fields["message"], done=0, total=0)
        elif kind == "progress":
            self.update(**fields)

    def check(self) -> None:
        """A task is stopped from outside."""


def measure(settings: dict[str, Any]) -> dict[str, Any]:
    """Ends with `tokens_per_s`, or with `out_of_memory` at its `stage`; and the `peaks` so far, in GiB by stage."""
    report = _Report()
    try:
        _measure(Settings.from_json(settings | {"processes": 1}), report)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        report.update(out_of_memory=True)
    return report.fields


def _measure(settings: Settings, report: _Report) -> None:
    planner, store, _ = exact_planner(settings, phase(report, "data", "Reading your examples"))
    estimate = planner.require_fit()
    report.update(estimated_gib=estimate.peak_gib, estimated_tokens_per_s=estimate.tokens_per_s)
    with device_to_ourselves(planner.target.device):
        folder = fetch_model(settings.model, phase(report, "download", "Getting the model"))
        prepare_for_torch()
        from engine.streaming.passes import Runner
        from engine.training.optimizer import LossScale, Optimizer
        from engine.training.setup import open_model

        model, plan, autotuner, library_bytes = open_model(planner, folder, report)
        assert plan.settings.batch
        optimizer, scale = (
            Optimizer(model.parameters, plan.settings, plan.layout),
            LossScale.for_dtype(plan.layout.dtype),
        )

        def enter(stage: str) -> None:
            left, peaks = report.fields["stage"], report.fields["peaks"]
            if stage != left:
                model.device.watch()
                peak = max(peaks.get(left, 0), model.device.recent_peak_bytes() / GIB)
                report.update(stage=stage, peaks=peaks | {left: peak})

        runner = Runner(model, home(), lambda block, backward: enter("backward" if backward else "forward"))
        batch = plan.settings.batch
        usual = Order(np.arange(len(store)), store.sources, settings.shares, settings.seed).updates(batch)
        *timed, largest = [*islice(usual, _TIMED_UPDATES), np.argsort(store.lengths)[-batch:]]
        steps: list[dict[str, float]] = []
        for number, indices in enumerate([*timed, largest]):
            if indices is not largest and sum(step["seconds"] for step in steps) > _ENOUGH_S:
                continue
            kind = "the largest update" if indices is largest else "an ordinary update"
            report.update(message=f"Trying {kind}", done=number, total=len(timed) + 1)
            samples, started = store.read(indices), time.perf_counter()
            enter("forward")
            autotuner.guard_heap()
            runner.accumulate(samples, "measuring", scale.value)
            enter("optimizer")
            optimizer.step(0.0, scale.value)
            steps.append({"tokens": sum(map(len, samples)), "seconds": time.perf_counter() - started})
        enter("done")
    slowest = settings.method == "elevator"  # at its first stop, where the backward pass is longest
    calibrate(planner.target, plan, library_bytes, [] if slowest else steps[:-1])
    tokens, seconds = (sum(step[key] for step in steps[:-1]) for key in ("tokens", "seconds"))
    report.update(tokens_per_s=tokens / seconds)
