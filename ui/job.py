"""Does long work, such as scoring or an export, on a thread of the app, so that it goes on when the page is closed."""

import atexit
import threading
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar

from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.inference.progress import GaveWay, OnWorking, Working
from trickletune.engine.tasks import TaskKilled
from trickletune.engine.units import duration_text
from trickletune.ui import markup

Outcome = TypeVar("Outcome")

ANSWERS_ARE_KEPT = "What it had answered is kept, so it can carry on from there."
_CLEANUP_TIMEOUT_S = 10


class Job(Generic[Outcome]):
    """One piece of work, which starts at once."""

    def __init__(self, work: Callable[[OnWorking], Outcome], if_cancelled: str, purpose: str = "") -> None:
        """`if_cancelled` says what a cancel leaves behind. `purpose` is shown below the progress."""
        self._if_cancelled, self._details = if_cancelled, [purpose] if purpose else []
        self.outcome: Outcome | None = None
        self.error: Exception | None = None
        """What ended it early, if anything did."""
        self._working, self._trouble = Working("Starting"), ""
        self._is_cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name="trickletune-job", daemon=True)
        atexit.register(self._end_with_the_app)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def cancel(self, timeout: float | None = None) -> None:
        """End the work, and wait until its process has gone, or for `timeout` seconds at most."""
        self._is_cancelled.set()
        self._thread.join(timeout)

    def _end_with_the_app(self) -> None:
        """Give the work a moment to remove its temporary files."""
        self.cancel(_CLEANUP_TIMEOUT_S)

    @property
    def html(self) -> str:
        """Its progress, or why it ended early, or nothing once it has succeeded."""
        if not self.is_busy:
            return self._trouble
        working = self._working
        left = f" About {duration_text(working.seconds_left)} left." if working.seconds_left else ""
        share = f" {working.share:.0%}." if working.share else ""
        bar = markup.progress_bar(working.share, 1 if working.share else 0)
        return markup.verdict("info", f"{working.doing}...{share}{left}", self._details) + bar

    def _show(self, working: Working) -> None:
        if self._is_cancelled.is_set():
            raise Stopped
        self._working = working

    def _run(self, work: Callable[[OnWorking], Outcome]) -> None:
        try:
            self.outcome = work(self._show)
        except Exception as error:
            self.error, self._trouble = error, _in_words(error, self._if_cancelled)
        finally:
            atexit.unregister(self._end_with_the_app)


def _in_words(error: Exception, if_cancelled: str) -> str:
    if isinstance(error, Stopped):
        return markup.verdict("info", f"Cancelled. {if_cancelled}")
    if isinstance(error, GaveWay):
        return markup.verdict("info", str(error))
    if isinstance(error, TaskKilled):
        traceback.print_exception(error)
        error = UserError(
            "The work ended unexpectedly, perhaps for lack of memory. Close other programs, and try again."
        )
    return markup.failure(error, fault_details=["The run is safe."])
