"""The background thread that follows a run, and what it has learned so far.

There is one follower for the whole app, so a reloaded page, or a second one, shows the same run.
"""

import subprocess
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from engine.errors import UserError
from engine.runs.events import ENDINGS, Event
from engine.runs.folder import Run, latest_run
from engine.runs.launch import follow, start_worker
from engine.runs.resuming import rewind
from engine.settings import Settings


@dataclass
class RunView:
    run: Run
    phase: str = "start"
    message: str = "Starting"
    done: float = 0
    total: float = 0
    """Progress within the phase."""
    planned_steps: int = 0
    steps: list[Event] = field(default_factory=list)
    evals: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ending: Event | None = None
    stopping: bool = False
    changes: int = field(default_factory=time.time_ns)
    """Differs between any two states of any view."""

    def take(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "phase":
            self.phase, self.message, self.done, self.total = event["phase"], event["message"], 0, 0
        elif kind == "progress":
            self.done, self.total = event["done"], event["total"]
        elif kind == "start":
            self.planned_steps = event["steps"]
        elif kind == "step":
            self.steps.append(event)
        elif kind == "eval":
            self.evals.append(event)
        elif kind == "note":
            self.notes.append(event["message"])
        elif kind == "plan":
            self.notes += [note for note in event["notes"] if note not in self.notes]
        elif kind in ENDINGS:
            self.ending = event
        self.changes += 1


class Follower:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._view: RunView | None = None
        if run := latest_run():  # it may still be training, from before the app was last closed
            self._follow(run, None)

    def start(self, settings: Settings) -> None:
        with self._lock:
            self._require_idle()
            run = Run.create(settings)
            self._follow(run, start_worker(run))

    def resume(self) -> None:
        with self._lock:
            self._require_idle()
            if self._view:
                rewind(self._view.run)
                self._follow(self._view.run, start_worker(self._view.run))

    def request(self, action: Literal["stop", "pause"]) -> None:
        with self._lock:
            if self._view and not self._view.ending:
                self._view.run.request(action)
                self._view.stopping = True
                self._view.changes += 1

    def _require_idle(self) -> None:
        if self._view and not self._view.ending:
            raise UserError("A run is already in progress. Let it finish, or stop it first.")

    def _follow(self, run: Run, worker: subprocess.Popen[bytes] | None) -> None:
        view = self._view = RunView(run)

        def take_all() -> None:
            for event in follow(run, worker):
                with self._lock:
                    view.take(event)

        threading.Thread(target=take_all, name="trickletune-follower", daemon=True).start()

    def snapshot(self) -> RunView | None:
        with self._lock:
            view = self._view
            return view and replace(view, steps=list(view.steps), evals=list(view.evals), notes=list(view.notes))
