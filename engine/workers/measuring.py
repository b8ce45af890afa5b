"""Runs a few real updates, to set beside the estimate. Only the figures are kept. It imports torch, so it is a task."""

import time
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from trickletune.engine.data.order import Indices, Order
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import is_out_of_memory
from trickletune.engine.events import Event, PhaseProgress, PhaseStarted
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.observer import phase
from trickletune.engine.places import home
from trickletune.engine.planning.estimate import exact_planner
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.rollouts import update_tokens
from trickletune.engine.settings import Settings
from trickletune.engine.spec import RunSpec
from trickletune.engine.tasks import Publish
from trickletune.engine.units import GIB
from trickletune.engine.weights.finding import fetch_model
from trickletune.engine.workers.calibration import calibrate
from trickletune.engine.workers.tasks import Measurement

_TIMED_UPDATES = 2
_ENOUGH_S = 30


class _Report:
    """An observer that keeps the measurement up to date, and publishes it at every change."""

    def __init__(self, publish: Publish[Measurement]) -> None:
        self._publish, self.latest = publish, Measurement()

    def update(self, **fields: Any) -> None:
        self.latest = replace(self.latest, **fields)
        self._publish(self.latest)

    def emit(self, event: Event) -> None:
        if isinstance(event, PhaseStarted):
            self.update(message=event.message, done=0, total=0)
        elif isinstance(event, PhaseProgress):
            self.update(done=event.done, total=event.total)

    def check(self) -> None:
        """Never raise: a task is stopped from outside."""


def measure(publish: Publish[Measurement], settings: Settings) -> Measurement:
    """Run two ordinary updates and the largest one, and return their speed and memory."""
    report = _Report(publish)
    try:
        _measure(replace(settings, processes=1), report)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        report.update(out_of_memory=True)
    return report.latest


def _updates_to_try(planner: Planner, store: TokenStore, spec: RunSpec) -> list[Indices]:
    """Return the samples of two ordinary updates, and then of the largest that the plan allows for."""
    lengths = store.example_lengths(spec.settings.objective_traits.reads)
    if drawn := planner.draws and planner.draws.updates(spec.settings):
        return [*islice(cycle(drawn), _TIMED_UPDATES), max(drawn, key=lambda each: lengths[each].sum()).copy()]
    usual = Order(np.arange(len(store)), store.sources, spec.settings.shares, spec.settings.seed).updates(spec.batch)
    return [*islice(usual, _TIMED_UPDATES), np.argsort(lengths)[-spec.batch :]]


def _measure(settings: Settings, report: _Report) -> None:
    planner, store, _ = exact_planner(settings, phase(report, "data", "Reading your examples"))
    estimate = planner.require_fit()
    report.update(estimated_gib=estimate.peak_gib, estimated_tokens_per_s=estimate.tokens_per_s)
    with exclusive_device(planner.target.device):
        folder = fetch_model(planner.settings.model, phase(report, "download", "Getting the model"))
        with importing_torch(planner.target.device, planner.budget):
            from trickletune.engine.hardware.sharing import share_computer
            from trickletune.engine.objectives.registry import objective_for
            from trickletune.engine.streaming.backbone import Backbone
            from trickletune.engine.streaming.opening import open_model
            from trickletune.engine.training.int8_check import start_int8
            from trickletune.engine.training.optimizer import LossScale
            from trickletune.engine.training.replica import Replica

        share_computer(settings.keep_usable)
        model, plan, spec, autotuner, library_bytes = open_model(planner, folder, report)
        scale = LossScale.for_dtype(plan.layout.dtype)

        def enter(stage: str) -> None:
            """Record the peak memory of the stage that has just ended."""
            left, peaks = report.latest.stage, report.latest.peaks
            if stage != left:
                model.device.watch_memory()
                peak = max(peaks.get(left, 0), model.device.recent_peak_bytes() / GIB)
                report.update(stage=stage, peaks=peaks | {left: peak})

        backbone = Backbone(model, home(), lambda block, backward: enter("backward" if backward else "forward"))
        replica = Replica(
            backbone, objective_for(spec, store, model), spec, autotuner=None
        )  # the plan is measured as it stands
        *timed, largest = _updates_to_try(planner, store, spec)
        if spec.settings.dtype == "int8":
            choice = start_int8(replace(replica, backbone=Backbone(model, home())), None, store.read(timed[0]), report)
            replica.use_int8(choice.exact_layers)
        replica.start_optimizer()
        steps: list[dict[str, float]] = []
        lengths = store.example_lengths(settings.objective_traits.reads)
        for number, indices in enumerate([*timed, largest]):
            if indices is not largest and sum(step["seconds"] for step in steps) > _ENOUGH_S:
                continue
            kind = "the largest update" if indices is largest else "an ordinary update"
            report.update(message=f"Trying {kind}", done=number, total=len(timed) + 1)
            samples, started = store.read(indices), time.perf_counter()
            enter("forward")
            autotuner.guard_heap()
            figures = replica.objective.figures(replica.accumulate(samples, "measuring", scale.value))
            enter("optimizer")
            replica.step(0.0, scale.value)
            count = update_tokens(lengths[indices], figures.get("reply_tokens"), spec.settings.group_size)
            steps.append({"tokens": count, "seconds": time.perf_counter() - started})
        enter("done")
    slowest = settings.training_method.trains_in_stages  # at its first stage, where the backward pass is longest
    tokens, seconds = (sum(step[key] for step in steps[:-1]) for key in ("tokens", "seconds"))
    calibrate(
        planner.target,
        plan,
        library_bytes,
        tokens,
        seconds if settings.objective_traits.imitates and not slowest else 0,
    )
    report.update(tokens_per_s=tokens / seconds)
