"""The background thread that follows a run, and what it has learned so far.

There is one follower for the whole app, so a reloaded page, or a second one, shows the same run.
"""

import threading
from dataclasses import dataclass, field, replace

from engine.errors import UserError
from engine.runs.events import ENDINGS, Event
from engine.runs.folder import Run
from engine.runs.launch import follow, start_worker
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
    changes: int = 0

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
            self.notes += event["notes"]
        elif kind in ENDINGS:
            self.ending = event
        self.changes += 1


class Follower:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._view: RunView | None = None

    def start(self, settings: Settings) -> None:
        with self._lock:
            if self._view and not self._view.ending:
                raise UserError("A run is already in progress. Let it finish, or stop it first.")
            run = Run.create(settings)
            events = follow(run, start_worker(run))
            view = self._view = RunView(run)

        def take_all() -> None:
            for event in events:
                with self._lock:
                    view.take(event)

        threading.Thread(target=take_all, name="trickletune-follower", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            if self._view and not self._view.ending:
                self._view.run.request_stop()
                self._view.stopping = True
                self._view.changes += 1

    def snapshot(self) -> RunView | None:
        with self._lock:
            view = self._view
            return view and replace(view, steps=list(view.steps), evals=list(view.evals), notes=list(view.notes))
