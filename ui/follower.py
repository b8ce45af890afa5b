"""Starts, queues, resumes and deletes runs, and follows their events on background threads.

There is one follower for the whole app. It knows which run is training, since the computer trains one at a time. Which
run a page shows is that page's own business, and is in its `Visit`.
"""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from trickletune.engine.api.queueing import keep_going, queue_new_run, queue_run
from trickletune.engine.errors import UserError, error_text, explain_os_error
from trickletune.engine.events import Event, RunFailed
from trickletune.engine.objectives.reward_functions import require_functions
from trickletune.engine.projects.project import Project
from trickletune.engine.projects.registry import known_runs
from trickletune.engine.runs.fingerprint import relocate_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import read_queue
from trickletune.engine.runs.repair import restore_adapter
from trickletune.engine.runs.resuming import continuation, rewind
from trickletune.engine.settings import Settings
from trickletune.engine.workers.launch import POLL_S, Watcher, Worker, start_worker, wait_for_lock
from trickletune.ui.markup import OWN_FAULT
from trickletune.ui.run_view import RunView

_ENDED_VIEWS_KEPT = 8
_QUEUE_CHECK_EVERY_S = 10

LogVersion = tuple[int, int] | None
"""A log's size and time of change, or None if it cannot be found."""


@dataclass
class _Followed:
    view: RunView
    log_version: LogVersion = None
    """The log as it was when it was last read. If an ended run's log changes, a command has resumed that run."""


class Follower:
    """Owns the views of the runs that are training or being shown, and carries out the user's actions on them."""

    def __init__(self) -> None:
        self._followed: dict[Path, _Followed] = {}
        self._seen_logs: dict[Path, LogVersion] = {}
        """Each run's log as it was when that run was last asked whether it has a worker."""
        self.last_ending: tuple[float, Run] | None = None
        """The run that was last seen to end, and when that was, so that every open page can tell the user."""
        self._view_lock = threading.Lock()
        """Every refresh of a page takes this, so nothing slow is done while it is held."""
        self._action_lock = threading.Lock()
        """Held for the whole of an action, which may spend minutes on checksums."""
        self._opening_lock = threading.Lock()
        """Held while a run's past events are replayed, so that a run never gets two views."""
        self._queue_check_at = 0.0

    @property
    def is_training(self) -> bool:
        return self.run_in_progress() is not None

    @property
    def must_queue(self) -> bool:
        """Whether a run that is started now has to wait for others."""
        return self.is_training or read_queue().is_going

    def keep_queue_going(self) -> None:
        """Start the queue's process again if it has been killed. One that keeps dying is not started at every poll."""
        if time.monotonic() >= self._queue_check_at:
            self._queue_check_at = time.monotonic() + _QUEUE_CHECK_EVERY_S
            with suppress(OSError):
                keep_going()

    def run_in_progress(self) -> Run | None:
        """Return the run that is training, whether this app, an earlier one or a command started it."""
        for run in known_runs():
            version = log_version(run)
            if self._seen_logs.get(run.folder) != version and not self._action_lock.locked():
                self._seen_logs[run.folder] = version
                with suppress(OSError):  # its drive is read-only, or it is being deleted
                    if run.has_worker():
                        self._view_of(run)
        return self._followed_in_progress()

    def _followed_in_progress(self) -> Run | None:
        with self._view_lock:
            return next((each.view.run for each in self._followed.values() if not each.view.ending), None)

    def snapshot(self, run: Run | None) -> RunView | None:
        """Return a copy of a run's view that later events leave unchanged, or None if there is no run."""
        if run is None:
            return None
        view = self._view_of(run)
        with self._view_lock:
            copy = replace(view, steps=list(view.steps), evals=list(view.evals), notes=list(view.notes))
        copy.activity = run.activity()
        if copy.ending:
            queue = read_queue()
            copy.place_in_queue = queue.place_of(run.folder)
            copy.would_be_queued = bool(self._followed_in_progress() or queue.is_going)
            copy.is_scored_by_queue = any(entry.folder == run.folder for entry in queue.at("scoring"))
            copy.revision = hash((copy.revision, copy.place_in_queue or 0, copy.would_be_queued))
        return copy

    def start(self, project: Project, settings: Settings) -> Run:
        """Create a run in a project, and start its worker or, if others come first, queue it."""
        project.read()  # which refuses one that has been deleted, before a folder is made
        with self._action():
            if self.must_queue:
                return queue_new_run(settings, project)
            with Run.reserve(settings) as run:
                project.adopt(run)
                return self._train(run)

    def resume(self, run: Run) -> Run:
        """Take a run back to its newest intact checkpoint, and start a worker for it, or leave that to the queue."""
        require_functions(run.settings)
        with self._action():
            if self.must_queue or read_queue().entry_of(run.folder):
                queue_run(run)
                return run
            with run.reserved():
                rewind(run)
                return self._train(run)

    def train_more(self, project: Project, earlier: Run, preset: str | None) -> Run:
        """Start or queue a new run from another's result. Without a preset, it is as long as that one was."""
        require_functions(earlier.settings)
        with self._action():
            run = continuation(earlier, preset)
            with run.reserved():
                project.adopt(run)
                if not self.must_queue:
                    return self._train(run)
            queue_run(run)
            return run

    def relocate_model(self, run: Run, model: str) -> None:
        """Point a run at the folder that its model has been moved to."""
        with self._action():
            relocate_model(run, model)
            with self._opening_lock:
                self._open(run)

    def delete(self, run: Run) -> None:
        """Delete a run. One that is training refuses."""
        with self._action():
            run.delete()
            with self._view_lock:
                self._followed.pop(run.folder, None)

    def request(self, run: Run, action: Literal["stop", "pause"]) -> None:
        """Ask a run's worker to stop or to pause."""
        if not (view := self._view_of(run)).ending:
            run.request(action)
            with self._view_lock:
                view.stopping = True
                view.revision += 1

    @contextmanager
    def _action(self) -> Iterator[None]:
        """Allow one action at a time. A second is refused, since the run that it meant may change while it waits."""
        self.run_in_progress()  # which looks for other programs' runs, as it cannot during an action
        if not self._action_lock.acquire(blocking=False):
            raise UserError("Trickletune is still busy with a run's files. Try again when that is done.")
        try:
            yield
        finally:
            self._action_lock.release()

    def _train(self, run: Run) -> Run:
        """Start a worker for a reserved run, follow it, and return once the reservation is no longer needed."""
        with self._opening_lock:
            worker = start_worker(run)
            self._open(run, worker)
        wait_for_lock(run, worker)
        return run

    def _view_of(self, run: Run) -> RunView:
        """Return a run's view, which is made if it has none or if the run has been resumed since."""
        if view := self._current_view(run):
            return view
        with self._opening_lock:
            return self._current_view(run) or self._open(run)

    def _current_view(self, run: Run) -> RunView | None:
        followed = self._followed.get(run.folder)
        if followed is None:
            return None
        is_current = not followed.view.ending or followed.log_version == log_version(run)
        return followed.view if is_current or self._action_lock.locked() else None  # Resume rewrites the log first

    def _open(self, run: Run, worker: Worker | None = None) -> RunView:
        """Follow a run. Its past events are replayed first, so that an ended run never looks live."""
        followed, watcher = _Followed(view := RunView(run)), Watcher(run, worker)
        self._catch_up(followed, watcher)
        try:
            if view.ending and (repair := restore_adapter(run)):
                view.notes.append(repair)
                followed.log_version = log_version(run)
        except (UserError, OSError) as error:
            view.notes.append(error_text(error))
        with self._view_lock:
            ended = [folder for folder, other in self._followed.items() if other.view.ending]
            for folder in ended[:-_ENDED_VIEWS_KEPT]:
                del self._followed[folder]
            self._followed[run.folder] = followed

        def follow() -> None:
            while not view.ending:
                time.sleep(POLL_S)
                self._catch_up(followed, watcher)
            self.last_ending = time.time(), run

        if not view.ending:
            threading.Thread(target=follow, name="trickletune-follower", daemon=True).start()
        return view

    def _catch_up(self, followed: _Followed, watcher: Watcher) -> None:
        """Give the view the new events. After an error it tries again next time, unless the worker has gone."""
        view = followed.view
        try:
            events = watcher.poll()
            followed.log_version = log_version(view.run)
            self._update(view, events)
        except Exception as error:
            read_error = explain_os_error(error) if isinstance(error, OSError) else OWN_FAULT
            if read_error == OWN_FAULT and read_error != view.read_error:
                traceback.print_exception(error)
            is_alive = False
            with suppress(OSError):  # the run's drive is gone
                is_alive = watcher.worker_is_alive()
            ending = RunFailed(message=read_error, expected=isinstance(error, OSError))
            followed.log_version = log_version(view.run)
            with self._view_lock:
                view.read_error, view.ending = read_error, None if is_alive else ending
                view.revision += 1

    def _update(self, view: RunView, events: list[Event]) -> None:
        """Apply the events. They will not be read again, so one that fails must not take the others with it."""
        with self._view_lock:
            view.read_error = ""
            for event in events:
                try:
                    view.apply(event)
                except Exception as error:
                    if OWN_FAULT not in view.notes:
                        traceback.print_exception(error)
                        view.notes.append(OWN_FAULT)
                        view.revision += 1


def log_version(run: Run) -> LogVersion:
    """Return a value that changes whenever the run's log does."""
    try:
        status = run.events_file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
