"""The process that holds a chat's model between its turns.

It borrows the device, and ends when that is wanted or when it has been idle for a while. Only a process's end frees all
of its memory, with torch and a GPU's context, and it does so at once, even in the middle of a pass.
"""

import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from trickletune.engine.errors import Stopped, UserError, is_out_of_memory
from trickletune.engine.hardware.loans import Loan, Priority, is_lent
from trickletune.engine.hardware.ownership import borrowed_device
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.tasks import open_session
from trickletune.engine.inference.turns import TurnProgress, TurnRequest
from trickletune.engine.runs.folder import Run
from trickletune.engine.tasks import Publish

_POLL_S = 0.1


class Order(NamedTuple):
    """What the caller sends. Each order ends the turn before it, and one without a request does only that."""

    number: int
    request: TurnRequest | None


class Report(NamedTuple):
    """What the server publishes."""

    number: int | None
    """The order that it is about, or None for the server as a whole."""
    progress: TurnProgress | None = None
    refusal: str = ""
    """Why that order cannot be served. The server stays."""
    is_leaving: bool = False


@dataclass
class _Activity:
    idle_since: float | None = None
    """When the last turn ended, or None during a turn and before the first."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the server decides whether to leave, so that no turn starts meanwhile."""


def serve_chat(
    publish: Publish[Report], orders: "SimpleQueue[Order]", run: Path, changes: dict[str, Any], idle_s: float
) -> NoReturn:
    """Answer each order, until the device is wanted or no order has come for `idle_s` seconds."""

    def stop_if_superseded() -> None:
        if not orders.empty():
            raise Stopped

    device, activity = find_target(changes.get("device") or Run(run).settings.device).device, _Activity()
    if is_lent():
        publish(Report(None, TurnProgress("waiting")))
    with borrowed_device(device, Priority.INTERACTIVE) as loan:
        threading.Thread(target=_leave_when_due, args=(publish, loan, activity, idle_s), daemon=True).start()
        publish(Report(None, TurnProgress("opening")))
        session, noted_bytes = open_session(run, changes), 0
        while True:
            number, request = orders.get()
            with activity.lock:
                activity.idle_since = None
            try:
                stop_if_superseded()
                for progress in session.answer(request, stop_if_superseded) if request else ():
                    publish(Report(number, progress))
                    if session.device_bytes > 1.05 * noted_bytes:
                        loan.note_memory(noted_bytes := session.device_bytes)
            except Stopped:
                continue  # the next order is waiting
            except UserError as error:
                publish(Report(number, refusal=str(error)))
            except Exception as error:
                if is_out_of_memory(error):
                    raise UserError("The memory ran out. Close other programs, and ask again.") from error
                raise
            activity.idle_since = time.monotonic()


def _leave_when_due(publish: Publish[Report], loan: Loan, activity: _Activity, idle_s: float) -> NoReturn:
    """End the process while it still has the loan, so that whoever gets that next finds the memory free."""
    while True:
        with activity.lock:
            since = activity.idle_since
            if loan.is_wanted(idle=since is not None) or (since is not None and time.monotonic() - since > idle_s):
                try:
                    publish(Report(None, is_leaving=True))
                finally:
                    os._exit(0)
        time.sleep(_POLL_S)
