"""The process that trains: `python -m engine.runs.worker RUN`, or the `train` and `resume` commands themselves.

Starting and resuming are one path: a new run is one with no checkpoint yet.
"""

import shutil
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from wakepy import keep

from engine.data.prepare import Summary
from engine.data.store import TokenStore
from engine.errors import BrokeDown, Paused, Stopped, UserError
from engine.files import whole_folder
from engine.hardware.process import prepare_for_torch
from engine.planning.estimate import exact_planner, planner_for_store, preflight
from engine.planning.planner import Planner
from engine.runs.calibration import calibrate
from engine.runs.devices import device_to_ourselves
from engine.runs.events import Event, append_event
from engine.runs.faults import explain
from engine.runs.fingerprint import earlier_model_folder, model_folder, pin_model
from engine.runs.folder import Run
from engine.runs.helpers import helped
from engine.training.checkpoints import Checkpoints, State
from engine.training.observer import phase

_ACTIVITY_EVERY_S = 0.25
_LOCK_WAIT_S = 3  # the app takes a lock for an instant to see whether it is free


class RunObserver:
    def __init__(self, run: Run, listener: Callable[[Event], None]) -> None:
        self._run, self._listener = run, listener
        self._activity_at = 0.0
        self.latest_steps: deque[Event] = deque(maxlen=1000)

    def emit(self, kind: str, **fields: Any) -> None:
        if kind == "block":
            if time.monotonic() - self._activity_at > _ACTIVITY_EVERY_S:
                self._activity_at = time.monotonic()
                self._run.note_activity(**fields)
            return
        event = append_event(self._run.events_file, kind, **fields)
        if kind == "step":
            self.latest_steps.append(event)
        with suppress(OSError):  # a closed terminal
            self._listener(event)

    def check(self) -> None:
        if request := self._run.requested():
            raise Paused if request == "pause" else Stopped


def work(run: Run, listener: Callable[[Event], None] = lambda event: None) -> Event:
    """Carry the run on in this process, and return the event that says how it ended."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        run.request("stop")

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup means carry on
            signal.signal(number, stop)
    observer = RunObserver(run, listener)
    ending: Event = {"kind": "finished"}
    with run.exclusively(_LOCK_WAIT_S):
        try:
            with keep.running(on_fail="pass"):
                _train(run, observer)
        except Stopped as request:
            ending = {"kind": "paused" if isinstance(request, Paused) else "stopped"}
        except Exception as error:
            ending = {"kind": "failed", "message": explain(error, run)}
            ending["expected"] = isinstance(error, UserError | OSError)
            ending["resumable"] = not isinstance(error, BrokeDown)
        with suppress(OSError):  # a full disk
            observer.emit(**ending)
    return ending


def _train(run: Run, observer: RunObserver) -> None:
    checkpoints = Checkpoints(run.folder)
    state, _ = checkpoints.recover()
    if state.step:  # the last worker may have been killed, and this one may be stopped before it trains
        checkpoints.publish(state.step)
    checkpoint = checkpoints.folder(state.step) if state.step else None
    planner = _planner(run, observer, checkpoint)
    with device_to_ourselves(planner.target.device):
        try:
            folder = model_folder(run, phase(observer, "download", "Getting the model"))
            pin_model(run, folder, phase(observer, "fingerprint", "Checking the model's files"))
            phase(observer, "start", "Starting the engine")
            prepare_for_torch()
            _run_engine(run, planner, folder, observer, state)
        except Stopped as request:
            if not isinstance(request, Paused):
                _write_model(run, observer)
            raise
        _write_model(run, observer)


def _run_engine(run: Run, planner: Planner, folder: Path, observer: RunObserver, state: State) -> None:
    from engine.training.loop import Trainer
    from engine.training.setup import open_model

    saved = Checkpoints(run.folder).folder(state.step) if state.step and run.settings.trains_own_weights else None
    with helped(run, planner, saved, state.stop, observer) as link:
        model, plan, autotuner, library_bytes = open_model(planner, folder, observer, saved, state.stop)
        if not state.step:  # a checkpoint's optimizer state fits only the optimizer that wrote it
            chat_format = Summary.open(run.data_folder).chat_format
            run.save_settings(replace(plan.settings, chat_format=chat_format, optimizer=plan.layout.optimizer))
        fields = {key: value for key, value in plan.to_json().items() if key != "settings"}
        observer.emit("plan", **fields, memory_limit=plan.settings.memory_gib)
        Trainer(model, plan.settings, TokenStore(run.data_folder), run.folder, observer, state, autotuner, link).train()
    if not link:
        with suppress(OSError):  # the run is complete without it
            calibrate(planner.target, plan, library_bytes, observer.latest_steps)


def _write_model(run: Run, observer: RunObserver) -> None:
    source, checkpoint = earlier_model_folder(run), run.last_checkpoint
    if run.settings.trains_own_weights and source and checkpoint and not run.model:
        writing = phase(observer, "write", "Writing the trained model", stoppable=False)
        prepare_for_torch()
        from engine.runs.result import write_model

        write_model(run, source, checkpoint, writing)


def _planner(run: Run, observer: RunObserver, checkpoint: Path | None) -> Planner:
    """From the run's own copy of the examples, which is made the first time."""
    settings = run.settings
    if checkpoint and not settings.trains_own_weights:
        settings = replace(settings, from_adapter=str(checkpoint))
    if run.data_folder.exists():
        store = TokenStore(run.data_folder)
        planner = planner_for_store(settings, store, Summary.open(run.data_folder), earlier_model_folder(run))
        preflight(planner, store, run.folder, len(Checkpoints(run.folder).steps()))
        return replace(planner, grouping=_earlier_grouping(run)) if checkpoint else planner
    planner, store, summary = exact_planner(settings, phase(observer, "data", "Reading your examples"))
    preflight(planner, store, run.folder)
    for line in summary.report.lines():
        observer.emit("note", message=line)
    with whole_folder(run.data_folder) as draft:
        shutil.copytree(store.folder, draft, dirs_exist_ok=True)
    return planner


def _earlier_grouping(run: Run) -> tuple[int, int] | None:
    """Free memory differs from day to day. If the memory limit is the same, the arithmetic should be."""
    plans = [event for event in run.events if event["kind"] == "plan"]
    if not plans or plans[-1].get("memory_limit") != run.settings.memory_gib:
        return None
    return plans[-1]["layout"]["pass_tokens"], plans[-1]["layout"]["micro_tokens"]


if __name__ == "__main__":
    work(Run(Path(sys.argv[1])))
