"""Generates replies on threads of the app, so that they go on when the page is reloaded.

The device holds one model at a time. So the generations of all pages take turns, and all give way to training.
"""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.inference.tasks import Comparison
from trickletune.engine.runs.folder import Run
from trickletune.ui import markup

_POLL_S = 0.2

Turn = list[str]
"""A question, the base model's answer and the tuned model's."""


@dataclass(eq=False)
class Generation:
    """One request for replies, and how far it has come."""

    run: Run
    turns: list[Turn] = field(default_factory=list)
    seconds_left: float = 0
    """The most time that the rest can take, or 0 while the pace is unknown."""
    is_over: bool = False
    is_complete: bool = False
    is_cancelled: bool = False
    """Setting this ends the generation."""
    failure: str = ""
    """Why it failed, as HTML."""

    @property
    def is_pending(self) -> bool:
        return not (self.is_over or self.is_cancelled)


class Generations:
    """Gives the device to one generation at a time, in the order in which they were started."""

    def __init__(self, is_training: Callable[[], bool]) -> None:
        self._is_training = is_training
        self._queue: list[Generation] = []

    def start(self, generation: Generation, work: Callable[[Generation], None]) -> None:
        """Put a generation in the queue, and do its work on a thread. The work calls `wait_for_turn` and `follow`."""
        self._queue.append(generation)
        threading.Thread(target=self._run, args=(generation, work), name="trickletune-try", daemon=True).start()

    def first(self) -> Generation | None:
        """Return the generation whose turn it is."""
        return next(iter(self._queue), None)

    def wait_for_turn(self, generation: Generation) -> None:
        self._stop_if_unwanted(generation)
        while self.first() is not generation:
            time.sleep(_POLL_S)
            self._stop_if_unwanted(generation)

    def follow(self, generation: Generation, task: Generator[Comparison | None, None, None]) -> None:
        """Copy what a task publishes into its generation, until the task ends."""
        try:
            with contextlib.closing(task) as stream:
                for published in stream:
                    self._stop_if_unwanted(generation)
                    if published:
                        generation.turns, generation.seconds_left = published.rows, published.seconds_left
        except RuntimeError as fault:
            traceback.print_exception(fault)
            raise UserError(
                "The model ended unexpectedly, perhaps for lack of memory. Close other programs, and ask again."
            ) from fault

    def _stop_if_unwanted(self, generation: Generation) -> None:
        if generation.is_cancelled or self._is_training():
            raise Stopped

    def _run(self, generation: Generation, work: Callable[[Generation], None]) -> None:
        try:
            work(generation)
            generation.is_complete = True
        except Stopped:
            pass
        except Exception as error:
            generation.failure = markup.failure(error, fault_details=["The run is safe."])
        finally:
            generation.is_over = True
            self._queue.remove(generation)
