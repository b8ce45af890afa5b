"""Starts a run's worker process, and follows its events."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from trickletune.engine.events import Ending, Event, RunFailed
from trickletune.engine.runs.event_log import EventReader
from trickletune.engine.runs.folder import Run
from trickletune.engine.tasks import python_command, python_environment
from trickletune.engine.workers.tasks import train

POLL_S = 0.2
INTERRUPTED = "Training was interrupted: the computer was turned off, or ran short of memory or disk space."

Worker = subprocess.Popen[bytes]


def start_worker(run: Run, outlives_caller: bool = True, environment: Mapping[str, str] | None = None) -> Worker:
    """Start a worker, with these variables added to its environment."""
    owner = "" if outlives_caller else str(os.getpid())
    return start_detached(python_command(train, str(run.folder), owner), run.log_file, environment)


def start_detached(command: list[str], log_file: Path, environment: Mapping[str, str] | None = None) -> Worker:
    """Start a process that outlives this one. It prints to a file, since a pipe that nobody reads would stall it."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    with log_file.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**python_environment(), **(environment or {})},
            start_new_session=True,
            creationflags=flags,
        )


def wait_for_lock(run: Run, worker: Worker) -> None:
    """Wait until a new worker holds the run's lock, or has ended. Until then, only a reservation protects the run."""
    while worker.poll() is None and not run.has_worker():
        time.sleep(POLL_S)


class Watcher:
    """Reads a run's events as they come, and notices a worker that died without logging an `Ending`.

    Without `worker`, it watches whichever process holds the run's lock, if any does.
    """

    def __init__(self, run: Run, worker: Worker | None = None, reader: EventReader | None = None) -> None:
        self._run, self._worker = run, worker
        self._reader = reader or EventReader(run.events_file)

    def worker_is_alive(self) -> bool:
        return self._worker.poll() is None if self._worker else self._run.has_worker()

    def poll(self) -> list[Event]:
        """Return the new events. If the last is an `Ending`, no more will come, and the worker's memory is free."""
        was_alive = self.worker_is_alive()  # asked first, so that a dead worker's last events are in what is read
        events = self._reader.read()
        for position, event in enumerate(events):
            if isinstance(event, Ending):
                if self._worker:
                    self._worker.wait()
                return events[: position + 1]
        return events if was_alive else [*events, RunFailed(message=INTERRUPTED, expected=True)]


def follow(run: Run, worker: Worker | None = None, reader: EventReader | None = None) -> Iterator[Event]:
    """Yield every event of a run, past and to come, or those that `reader` has not read. The last is an `Ending`."""
    watcher = Watcher(run, worker, reader)
    while True:
        events = watcher.poll()
        yield from events
        if events and isinstance(events[-1], Ending):
            return
        time.sleep(POLL_S)
