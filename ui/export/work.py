"""Runs an export on a thread of the app, so that it goes on when the page is closed or reloaded."""

import atexit
import threading
from collections.abc import Callable

from trickletune.engine.errors import Stopped
from trickletune.engine.export.request import OnStatus, Status
from trickletune.ui import markup

_CLEANUP_TIMEOUT_S = 10


class BackgroundWork:
    """Does one piece of work at a time in the background, and keeps its status for the page."""

    def __init__(self) -> None:
        self.html = ""
        """The progress of the work, or the report on how it ended."""
        self._busy, self._cancelled = threading.Lock(), threading.Event()
        atexit.register(self._cancel_and_wait)

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def start(self, work: Callable[[OnStatus], str]) -> None:
        """Start `work`, which returns its report, unless other work is going on."""
        if self._busy.acquire(blocking=False):
            self._cancelled.clear()
            self._show(Status("Starting"))
            threading.Thread(target=self._run, args=(work,), name="trickletune-export", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _cancel_and_wait(self) -> None:
        """When the app quits, give the work a moment to remove its temporary folder."""
        self.cancel()
        self._busy.acquire(timeout=_CLEANUP_TIMEOUT_S)

    def _show(self, status: Status) -> None:
        if self._cancelled.is_set():
            raise Stopped
        share = f" {int(100 * status.done / status.total)}%" if status.total else ""
        headline = f"{status.message}...{share}"
        self.html = markup.verdict("info", headline) + markup.progress_bar(status.done, status.total)

    def _run(self, work: Callable[[OnStatus], str]) -> None:
        try:
            self.html = work(self._show)
        except Stopped:
            self.html = markup.verdict("info", "Cancelled. Nothing half-written is left.")
        except Exception as error:
            self.html = markup.failure(error, fault_details=["The run is safe."])
        finally:
            self._busy.release()
