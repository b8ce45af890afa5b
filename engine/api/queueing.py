"""Adds runs to the queue, reorders it and pauses it, for the page, the commands and Python alike."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trickletune.engine import events
from trickletune.engine.api.job import new_run
from trickletune.engine.api.scoring import score_run
from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.hardware.computer import ram
from trickletune.engine.hardware.ranks import own_rank
from trickletune.engine.hardware.target import Target, find_target
from trickletune.engine.inference.progress import Working
from trickletune.engine.objectives.reward_functions import require_functions
from trickletune.engine.places import own_folder
from trickletune.engine.planning.estimate import exact_planner
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.project import Project, project_of
from trickletune.engine.projects.summaries import summarise
from trickletune.engine.runs.examples import take_examples
from trickletune.engine.runs.fingerprint import require_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import (
    Entry,
    QueueFile,
    editing_queue,
    is_being_scored,
    leave_queue,
    read_queue,
    stored_queue,
)
from trickletune.engine.runs.scorecard import latest_scorecard
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import Progress, no_progress, python_command
from trickletune.engine.units import GIB
from trickletune.engine.workers.launch import POLL_S, start_detached
from trickletune.engine.workers.queue import drive, has_driver, has_never_started, run_in_training

_NOT_CONNECTED = "not connected"


@dataclass(frozen=True)
class QueuedRun:
    """A run as a list of the queue shows it."""

    folder: Path
    place: int | None
    """Its place among the runs that wait, counting from 1. A run that has started has none."""
    name: str
    project: str
    state: str
    data: str = ""
    model: str = ""


def queued_runs(queue: QueueFile) -> list[QueuedRun]:
    """Describe the queue's runs, in order."""

    def described(entry: Entry) -> QueuedRun:
        run, place = Run(entry.folder), queue.place_of(entry.folder)
        project = ""
        with suppress(UserError):  # the first project is made only when the projects are listed
            project = project_of(run).name
        with suppress(OSError):
            if entry.is_present:
                summary = summarise(run)
                state = "scoring" if entry.stage == "scoring" else summary.state
                return QueuedRun(run.folder, place, summary.name, project, state, summary.data, summary.model)
        return QueuedRun(run.folder, place, run.folder.name, "", _NOT_CONNECTED)

    return list(map(described, queue.entries))


def serve_queue() -> None:
    """Be the queue's process."""
    drive(_score)


def _score(run: Run) -> None:
    """Make a finished run's scorecard, unless a page has. It gives way to a run or a chat that wants the device."""

    def stop_if_unwanted(working: Working) -> None:
        if not is_being_scored(run.folder):
            raise Stopped

    if latest_scorecard(run) is None:
        with suppress(Stopped):
            score_run(run, in_background=True, on_working=stop_if_unwanted)


def keep_going() -> None:
    """Start the queue's process if there is work for it and it is not running, and wait until it has taken over."""
    if not read_queue().has_work or has_driver():
        return
    driver = start_detached(python_command(serve_queue), own_folder() / "queue.log")
    while driver.poll() is None and not has_driver():
        time.sleep(POLL_S)
    threading.Thread(target=driver.wait, name="trickletune-queue", daemon=True).start()  # or it would stay a zombie


def idle_target(settings: Settings) -> Target:
    """Describe the device as a queued run will find it: with the memory that the training run now holds free again."""
    target, running = find_target(settings.device, own_rank(settings.processes)), run_in_training()
    plans = running.event_log.of(events.Planned) if running else []
    if not (running and plans and plans[-1].device == target.device):
        return target
    held_gib = max((step.peak_gib for step in running.event_log.of(events.Step)), default=plans[-1].peak_gib)
    free = target.free_bytes + int(held_gib * GIB)
    if target.traits.has_own_memory:
        return replace(target, free_bytes=free)
    free = min(free, ram()[0] // target.processes_per_device)  # mapped weights count both as held and as free
    return replace(target, free_bytes=free, host_free_bytes=free)


def queue_new_run(
    settings: Settings,
    project: Project | None = None,
    name: str | None = None,
    on_progress: Progress = no_progress,
    on_note: Callable[[str], None] = lambda note: None,
) -> Run:
    """Create a run and queue it. It gets its copy of the examples now, so later changes to the data do not reach it."""
    with editing_queue():  # which refuses a queue of a later format, before a folder is made
        pass
    target = idle_target(settings)
    with new_run(settings, on_progress, on_note, project, name, target) as run:
        take_examples(run, *exact_planner(settings, on_progress, target), run.event_log.append)
        _add(run)
    keep_going()
    return run


def queue_run(run: Run, **changes: Any) -> None:
    """Queue a run that exists: one to resume, or one that Train more has made. One that is queued keeps its place.

    `changes` are settings that do not alter the result, such as the memory limit.
    """
    require_functions(run.settings)
    with run.reserved():
        if run.is_being_trained():
            raise UserError(f"{label_of(run).name} is training already.")
        if run.is_finished:
            raise UserError(f"{run.folder} has already finished. To train more, start a new run from its result.")
        require_model(run)
        if changes:
            run.save_settings(replace(run.settings, **changes))
        _add(run)
    keep_going()


def _add(run: Run) -> None:
    """Put a run at the end. A run that is training joins too, so that it is resumed and scored as the others are."""
    if has_never_started(run) and not run.event_log.of(events.Ending):
        run.event_log.append(events.RunPaused())
    running = run_in_training()
    with editing_queue() as queue:
        if running and not queue.entry_of(running.folder):
            queue.put_first(running.folder, "training")
        if (entry := queue.entry_of(run.folder)) is None:
            queue.entries.append(Entry(folder=run.folder))
        elif entry.stage != "waiting":  # the queue has stopped at this run, and so goes on with it
            entry.stage, queue.paused = "waiting", False


def pause_queue(now: bool = False) -> None:
    """Have no further run start. One that is training goes on, unless it is to pause `now` too."""
    with editing_queue() as queue:
        training = queue.at("training") if now else []
        scoring = queue.at("scoring") if now else []
        if not (training or scoring or queue.at("waiting", "paused")):
            raise UserError("No run is waiting in the queue, so there is nothing to pause.")
        queue.paused = True
        queue.remove([entry.folder for entry in scoring])
    for entry in training:
        Run(entry.folder).request("pause")
    keep_going()


def skip_in_queue() -> None:
    """Stop the queue's run that is training, which keeps what it has learned, or its scoring. The next then starts."""
    training, scoring = (stored_queue().at(stage) for stage in ("training", "scoring"))
    if scoring:
        leave_queue(*(entry.folder for entry in scoring))
        return
    if not training:
        raise UserError("No run of the queue is training, so there is none to skip. To take one out, remove it.")
    for entry in training:
        Run(entry.folder).request("stop")
    keep_going()


def resume_queue() -> None:
    """Carry on with the queue, beginning with the run that was paused, if one was."""
    with editing_queue() as queue:
        queue.paused = False
        for entry in queue.at("paused"):
            entry.stage = "waiting"
    keep_going()


def move_in_queue(folder: Path, place: int) -> None:
    """Give a waiting run another place among those that wait, counting from 1."""
    with editing_queue() as queue:
        waiting = queue.at("waiting")
        moved = waiting.pop(_place_of(queue, folder) - 1)
        if not isinstance(place, int) or not 1 <= place <= len(waiting) + 1:
            raise UserError(f"There is no place {place} in the queue. Give one from 1 to {len(waiting) + 1}.")
        waiting.insert(place - 1, moved)
        queue.entries = queue.at("training", "scoring", "paused") + waiting
    keep_going()


def remove_from_queue(folder: Path) -> str:
    """Take a run out of the queue, and say what became of it. One that never began is deleted, if the app made it."""
    run = Run(folder)
    name = label_of(run).name
    with editing_queue() as queue:
        entry = queue.entry_of(folder)
        if entry is None or entry.stage not in ("paused", "scoring"):
            _place_of(queue, folder)
        queue.remove([folder])
    keep_going()
    if entry and entry.is_present and run.is_in_app_folder and has_never_started(run):
        run.delete()
        return f"{name} is out of the queue. It had not begun, so it is deleted."
    later = "scored" if entry and entry.stage == "scoring" else "resumed"
    return f"{name} is out of the queue. It is kept as it is, and can be {later} later."


def _place_of(queue: QueueFile, folder: Path) -> int:
    """Return a run's place among those that wait, or refuse a run that does not wait."""
    if place := queue.place_of(folder):
        return place
    remedy = "It has started. To end it, stop it." if queue.entry_of(folder) else "Look at the queue again."
    raise UserError(f"{label_of(Run(folder)).name} is not waiting in the queue. {remedy}")


def folder_at(place: int) -> Path:
    """Return the folder of the run that waits in that place, counting from 1."""
    waiting = stored_queue().at("waiting")
    if not 1 <= place <= len(waiting):
        remedy = f"Give a place from 1 to {len(waiting)}." if waiting else "No run is waiting."
        raise UserError(f"There is no place {place} in the queue. {remedy}")
    return waiting[place - 1].folder


def wait_for_queue(on_change: Callable[[list[QueuedRun]], None] = lambda runs: None) -> None:
    """Return once the queue is empty or paused, and no run of it is training."""
    shown = None
    while (queue := stored_queue()).has_work:
        keep_going()
        if (runs := queued_runs(queue)) != shown:
            on_change(shown := runs)
        time.sleep(POLL_S)
