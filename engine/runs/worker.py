"""The process that trains: `python -m engine.runs.worker RUN`, or the `train` command itself."""

import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.data.store import TokenStore
from engine.errors import Stopped, UserError, explain_os_error
from engine.hardware.process import prepare_for_torch
from engine.planning.estimate import exact_planner, preflight
from engine.runs.events import Event, append_event
from engine.runs.folder import Run
from engine.training.observer import phase
from engine.weights.hub import fetch_model


class RunObserver:
    def __init__(self, run: Run, listener: Callable[[Event], None]) -> None:
        self._run, self._listener = run, listener

    def emit(self, kind: str, **fields: Any) -> None:
        event = append_event(self._run.events_file, kind, **fields)
        with suppress(OSError):  # a closed terminal
            self._listener(event)

    def check(self) -> None:
        if self._run.stop_requested():
            raise Stopped


def work(run: Run, listener: Callable[[Event], None] = lambda event: None) -> None:
    """Carry out the run in this process. Its last event says how it ended."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        run.request_stop()

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup means carry on
            signal.signal(number, stop)
    observer = RunObserver(run, listener)
    with run.lock(timeout=5):
        try:
            _train(run, observer)
        except Stopped:
            observer.emit("stopped")
        except Exception as error:
            observer.emit("failed", message=explain(error, run), expected=isinstance(error, UserError | OSError))
        else:
            observer.emit("finished")


def _train(run: Run, observer: RunObserver) -> None:
    planner, store, summary = exact_planner(run.settings, phase(observer, "data", "Reading your examples"))
    plan = preflight(planner, store, run.folder)
    for line in summary.report.lines():
        observer.emit("note", message=line)
    shutil.copytree(store.folder, run.data_folder)
    run.save_settings(replace(plan.settings, chat_format=summary.chat_format))
    folder = fetch_model(plan.settings.model, phase(observer, "download", "Getting the model"))

    phase(observer, "start", "Starting the engine")
    prepare_for_torch()
    from engine.training.loop import Trainer
    from engine.training.setup import open_model

    model, plan = open_model(planner, folder, observer)
    observer.emit("plan", **{key: value for key, value in plan.to_json().items() if key != "settings"})
    Trainer(model, plan.settings, TokenStore(run.data_folder), run.folder, observer).train()


def explain(error: Exception, run: Run) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        return explain_os_error(error)
    with run.log_file.open("a", encoding="utf-8") as log:
        traceback.print_exception(error, file=log)
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
        return "The memory ran out. Close other programs, or set a lower memory limit, and start again."
    return f"Trickletune hit a fault of its own ({type(error).__name__}). The details are in {run.log_file}."


if __name__ == "__main__":
    work(Run(Path(sys.argv[1])))
