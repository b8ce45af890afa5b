"""Lends the computer to work that can be interrupted, such as a loaded chat, and recalls it for work that matters more.

There is one *loan* for all devices, because they share the RAM. The borrower holds the loan's lock. Whoever wants that
lock holds a *request* meanwhile, which is another lock, one for each priority. The borrower polls the requests. Since
all of these are the system's file locks, a process that is killed leaves neither a loan nor a request behind.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout
from trickletune.engine.errors import UserError
from trickletune.engine.files import write_json
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.places import own_folder

_POLL_S = 0.05
_DISMISS_S = 2
_RECALL_S = 300  # a borrower may look only between passes, and a pass of a streamed model reads all of its weights


class Priority(IntEnum):
    BACKGROUND = 0
    """Work that nobody is waiting for, such as the scoring at the end of a run."""
    INTERACTIVE = 1
    """A reply that the user is waiting for."""
    EXCLUSIVE = 2
    """A run or a command, which never gives way."""


class Loan:
    """What a borrower holds. It asks whether to give way, and says how much memory that would free."""

    def __init__(self, device: str, priority: Priority) -> None:
        self._device, self._priority = device, priority

    def is_wanted(self, idle: bool = False) -> bool:
        """Return whether more important work is waiting or, for a borrower that is `idle`, whether any work is."""
        return any(_is_held(_request(other)) for other in Priority if idle or other > self._priority)

    def note_memory(self, device_bytes: int = 0) -> None:
        """Let plans count this process's memory as free. Its RAM is measured, but only it knows what a GPU holds."""
        with suppress(OSError):  # on a full drive, plans only see less memory
            write_json(_note_file(), {"pid": os.getpid(), "device": self._device, "device_bytes": device_bytes})


@contextmanager
def borrow(device: str, priority: Priority) -> Iterator[Loan]:
    """Wait for the loan for as long as its holder's work matters as much, and hold it."""
    loan = Loan(device, priority)
    with ExitStack() as held:
        while True:
            with _request(priority).acquire(poll_interval=_POLL_S):
                held.enter_context(_loan_lock().acquire(poll_interval=_POLL_S))
            if not loan.is_wanted():
                break
            held.close()  # it was freed for someone else
            time.sleep(2 * _POLL_S)
        loan.note_memory()
        yield loan


@contextmanager
def loan_recalled() -> Iterator[None]:
    """Have any borrower give way, wait until it has, and lend nothing for as long as the block lasts."""
    with ExitStack() as held:
        try:
            with _request(Priority.EXCLUSIVE).acquire(_RECALL_S, _POLL_S):
                held.enter_context(_loan_lock().acquire(_RECALL_S, _POLL_S))
        except Timeout:
            raise UserError("A chat or a scoring does not give its memory back. Close it, then try again.") from None
        with suppress(OSError):
            _note_file().unlink()
        yield


def recall_loan() -> None:
    """Have any borrower give way, and wait until it has freed its memory and closed the model's files."""
    with loan_recalled():
        pass


def dismiss_idle_borrower() -> None:
    """Have a borrower give way if it is idle, for work that needs memory but no device. One that is at work stays."""
    with (
        suppress(Timeout),
        _request(Priority.BACKGROUND).acquire(_DISMISS_S, _POLL_S),
        _loan_lock().acquire(_DISMISS_S, _POLL_S),
    ):
        pass


def is_lent() -> bool:
    """Return whether a borrower would have to wait for the loan."""
    return _is_held(_loan_lock())


def lent_ram_bytes() -> int:
    """Return the RAM that recalling the loan from another process would add to what the system calls available."""
    if not (note := _borrowers_note()):
        return 0
    try:
        memory = psutil.Process(note["pid"]).memory_info()
    except psutil.Error:
        return 0
    private = memory.rss - getattr(memory, "shared", 0)  # Linux counts mapped files as available already
    return int(private if traits_of(note["device"]).has_own_memory else max(private, note["device_bytes"]))


def lent_gpu_bytes(device: str) -> int:
    """Return the memory that recalling the loan from another process would free on a GPU that has its own."""
    note = _borrowers_note()
    return int(note["device_bytes"]) if note and note["device"] == device else 0


def _borrowers_note() -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        note: dict[str, Any] = json.loads(_note_file().read_bytes())
        if note["pid"] != os.getpid() and is_lent():
            return note
    return None


def _is_held(lock: FileLock) -> bool:
    """Try a lock. That holds it for a moment, so only the loan's holder may try a request, or it could see a ghost."""
    try:
        with lock.acquire(timeout=0):
            return False
    except Timeout:
        return True


def _request(priority: Priority) -> FileLock:
    return _lock(f"request-{priority.name.lower()}")


def _loan_lock() -> FileLock:
    return _lock("loan")


def _lock(name: str) -> FileLock:
    (own_folder() / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(own_folder() / "locks" / name)  # only devices' locks end in .lock


def _note_file() -> Path:
    return own_folder() / "locks" / "loan.json"
