"""Drives the queue, in a process of its own that outlives the app and ends when there is nothing left to do.

The process keeps no state that matters. At each turn it reads the queue's file and the runs' folders, and takes one
step. Each step can be repeated, so the process may be killed at any moment and started again. A worker does not depend
on it either: a new queue process waits for the worker that it finds.
"""

import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout
from trickletune.engine import events
from trickletune.engine.errors import UserError, error_text
from trickletune.engine.hardware.ownership import any_device_in_use
from trickletune.engine.inference.progress import GaveWay
from trickletune.engine.projects.progress import progress_of
from trickletune.engine.projects.registry import known_runs
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import Entry, QueueFile, editing_queue, queue_lock, read_queue
from trickletune.engine.runs.resuming import rewind
from trickletune.engine.tasks import python_command
from trickletune.engine.workers.launch import INTERRUPTED, start_detached
from trickletune.engine.workers.tasks import train_queued
from wakepy import keep

MOST_ATTEMPTS = 3
"""How often a run's worker may die without having saved a new checkpoint, before the run counts as failed."""
_POLL_S = 0.5
_LOCK_WAIT_S = 3  # the app takes a lock for an instant to see whether it is free
_DRIVER_LOCK = "queue-driver"


def has_driver() -> bool:
    """Return whether a process is driving the queue."""
    try:
        with FileLock(queue_lock(_DRIVER_LOCK)).acquire(timeout=0):
            return False
    except Timeout:
        return True


def run_in_training() -> Run | None:
    """Return a run that has a worker, whoever started it."""
    for run in known_runs():
        try:
            if progress_of(run.events_file).ending is None and run.has_worker():
                return run
        except OSError:  # its drive is read-only, or it is being deleted
            continue
    return None


def has_never_started(run: Run) -> bool:
    """Return whether no worker has begun any work on the run."""
    return not run.event_log.of(events.PhaseStarted) and run.tuned_weights is None


def drive(score: Callable[[Run], object]) -> None:
    """Train the queued runs in turn, and `score` each one that finishes. Return at once if another process does so."""
    lock, deaths = FileLock(queue_lock(_DRIVER_LOCK)), Counter[tuple[Path, str]]()
    try:
        lock.acquire(timeout=_LOCK_WAIT_S)
    except Timeout:
        return
    with keep.running(on_fail="pass"):  # a worker asks the same, but the system could fall asleep between two
        while True:
            with editing_queue() as queue:
                queue.remove([each.folder for each in queue.entries if _is_deleted(each)])
                if not queue.has_work:
                    lock.release()  # under the file's lock, so whoever adds a run next finds that it needs a process
                    return
            _take_step(queue, score, deaths)


def _is_deleted(entry: Entry) -> bool:
    """Return whether a run's folder has been removed by hand, as opposed to lying on a drive that is unplugged."""
    return entry.folder.parent.is_dir() and not entry.is_present


def _take_step(queue: QueueFile, score: Callable[[Run], object], deaths: Counter[tuple[Path, str]]) -> None:
    """See to the first run that needs it. A run whose files cannot be used leaves the queue, so the others go on."""
    started = (entry for entry in queue.at("training", "scoring") if entry.is_present)
    if (entry := next(started, queue.next_to_start)) is None:
        return
    run = Run(entry.folder)
    try:
        if entry.stage == "training":
            _settle(run)
        elif entry.stage == "scoring":
            score(run)
            _leave(entry)
        elif run_in_training() or any_device_in_use() or run.is_reserved():
            time.sleep(_POLL_S)
        elif _worker_died(run):
            deaths[attempt := (run.folder, _saved_so_far(run))] += 1
            if deaths[attempt] >= MOST_ATTEMPTS:
                del deaths[attempt]
                _give_up(run, f"{INTERRUPTED} That happened {MOST_ATTEMPTS} times in a row, so the queue went on.")
    except GaveWay:  # to a chat, so the scoring carries on after the reply
        pass
    except (UserError, OSError) as error:
        print(f"{run.folder}, {entry.stage}: {error_text(error)}", flush=True)
        _leave(entry)
    except Exception:
        traceback.print_exc()
        _leave(entry)


def _saved_so_far(run: Run) -> str:
    """Return a key that changes whenever the run, or one of its search's trials, saves a checkpoint."""
    return str([run.last_checkpoint, *sorted(run.trials_folder.glob("*/checkpoints/[!.]*"))])


def require_turn(run: Run) -> None:
    """Refuse to resume a waiting run beside another. It would fail for want of the device, and lose its place."""
    if read_queue().place_of(run.folder) and (run_in_training() or any_device_in_use()):
        raise UserError(f"{run.folder} waits in the queue, and starts by itself. To have it come next, move it up.")


def _leave(entry: Entry) -> None:
    """Remove an entry, unless the user has queued its run again in the meantime."""
    with editing_queue() as queue:
        if entry in queue.entries:
            queue.remove([entry.folder])


def _worker_died(run: Run) -> bool:
    """Start a worker for the run and wait for it. Return whether it was killed, or crashed, before the run ended."""
    status = start_detached(python_command(train_queued, str(run.folder)), run.log_file).wait()
    entry = read_queue().entry_of(run.folder)
    return bool(status and entry and (entry.stage == "waiting" or not run.event_log.of(events.Ending)))


def _settle(run: Run) -> None:
    """Once a run's worker has gone, decide by the run's ending what becomes of its entry."""
    while run.has_worker():
        time.sleep(_POLL_S)
    with editing_queue() as queue:
        entry = queue.entry_of(run.folder)
        if entry is None or entry.stage != "training":
            return
        match progress_of(run.events_file).ending:
            case None:  # the worker was killed, or the computer was turned off
                entry.stage = "waiting"
            case "finished":
                entry.stage = "scoring"
            case "paused" if queue.paused or queue.at("waiting"):  # the user wants the computer back, not the next run
                entry.stage, queue.paused = "paused", True
            case _:
                queue.remove([run.folder])


def claim(run: Run, reservation: ExitStack) -> bool:
    """Reserve a run for this worker and rewind it, and return whether it is to be trained now.

    The worker decides this for itself, so that two workers that were started for one run never both train it.
    """
    try:
        _ = run.settings
    except UserError as error:
        _give_up(run, str(error))
        return False
    try:
        reservation.enter_context(run.reserved())
    except UserError:  # another program has it for now
        return False
    entry = read_queue().next_to_start
    if entry is None or entry.folder != run.folder:
        return False
    try:
        if has_never_started(run):  # without a note of a resume, `stop_by` counts from when the run was queued
            run.clear_request()
            run.event_log.remove(lambda event: isinstance(event, events.Ending))
        else:
            rewind(run)
    except (UserError, OSError) as error:
        _give_up(run, error_text(error))
        return False
    if read_queue().next_to_start != entry:  # the user has changed the queue while the checksums were verified
        run.event_log.append(events.RunPaused())
        return False
    return True


def _give_up(run: Run, reason: str) -> None:
    """Say in a run's log why the queue cannot train it, and take it out of the queue."""
    ending = next(iter(run.event_log.of(events.Ending)), None)
    run.event_log.remove(lambda event: isinstance(event, events.Ending))
    if ending is None or isinstance(ending, events.RunPaused):
        ending = events.RunFailed(message=reason, expected=True)
    else:  # which says what the run's result is, or how it must be resumed
        run.event_log.append(events.Note(message=f"The queue could not resume this run. {reason}"))
    run.event_log.append(ending)
    with editing_queue() as queue:
        queue.remove([run.folder])
