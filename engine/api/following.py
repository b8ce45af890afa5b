"""Trains a run in a worker, and keeps the Python program that started it informed until it ends."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trickletune.engine.console import RunPrinter
from trickletune.engine.errors import UserError
from trickletune.engine.events import Event, RunFailed, Step, TrainingStarted
from trickletune.engine.objectives.reward_functions import RewardFunction, RewardServer
from trickletune.engine.runs.event_log import EventReader, Record, to_record
from trickletune.engine.runs.folder import Run
from trickletune.engine.workers.launch import follow, start_worker

Callback = Callable[[Record], object]
"""It is called with each new event, as the dictionary that `run.events` has."""


@dataclass(frozen=True)
class TrainerState:
    """The two fields of transformers' class of this name that reward functions use."""

    global_step: int = 0
    max_steps: int = 0


class _StateReader:
    """Tells how far a run has come. A worker logs each update before it asks for the next one's rewards."""

    def __init__(self, run: Run) -> None:
        self._reader, self._state = EventReader(run.events_file), TrainerState()

    def __call__(self) -> TrainerState:
        for event in self._reader.read():
            if isinstance(event, Step | TrainingStarted):
                self._state = TrainerState(event.step if isinstance(event, Step) else event.done, event.steps)
        return self._state


def train_in_worker(
    run: Run, callback: Callback | None = None, progress: bool = True, reward_funcs: Sequence[RewardFunction] = ()
) -> None:
    """Start a worker and wait for its end. After an interrupt, or an error in the callback, it stops and saves."""
    printer, server = RunPrinter(run), RewardServer(reward_funcs, _StateReader(run))
    reader = EventReader(run.events_file)
    reader.read_lines()  # what came before this worker is not reported again
    with server.serving() as environment:
        worker = start_worker(run, environment=environment)
        try:
            for ending in follow(run, worker, reader):
                if progress:
                    with suppress(OSError):  # a closed terminal
                        printer(ending)
                if callback:
                    callback(to_record(ending))
        except BaseException as error:
            if worker.poll() is None:
                run.request("stop")
            *_, ending = follow(run, worker)
            if progress:
                printer(ending)
            if not isinstance(error, KeyboardInterrupt):
                raise
    raise_if_failed(ending, server.error)


def raise_if_failed(ending: Event, cause: BaseException | None = None) -> None:
    """Raise `UserError` for a failure that the user can put right, and `RuntimeError` for a fault of ours."""
    if isinstance(ending, RunFailed):
        raise (UserError if ending.expected else RuntimeError)(ending.message) from cause
