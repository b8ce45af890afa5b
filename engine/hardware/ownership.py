"""Gives a device one owner at a time, because two would each plan for the same free memory.

A run or a command takes the device for itself. A loaded chat or a scoring in the background only borrows it, and gives
way when it is asked to. `loans.py` says how.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from filelock import FileLock, Timeout
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.loans import Loan, Priority, borrow, loan_recalled
from trickletune.engine.hardware.target import Target, speed_tested
from trickletune.engine.places import own_folder

_WAIT_S = 3  # long enough for a worker that is just ending


@contextmanager
def exclusive_device(device: str) -> Iterator[None]:
    """Hold a device, once any borrower has given way. Refuse if another owner keeps it for more than a moment."""
    with ExitStack() as held:
        with loan_recalled():
            held.enter_context(_acquire(device))
        yield


@contextmanager
def borrowed_device(device: str, priority: Priority = Priority.BACKGROUND) -> Iterator[Loan]:
    """Use a device until `is_wanted()` of the value says to free the memory and leave the block.

    This waits for another borrower that is at work, unless that has a lower priority and so gives way. It refuses if a
    run or a command has the device. Do not take `exclusive_device` inside the block, which would wait for itself.
    """
    with borrow(device, priority) as loan:
        with _acquire(device):  # no owner can come after this without recalling the loan
            pass
        yield loan


def _acquire(device: str) -> AbstractContextManager[object]:
    try:
        return FileLock(own_folder() / "locks" / f"{device.replace(':', '-')}.lock").acquire(timeout=_WAIT_S)
    except Timeout:
        raise UserError(f"Another run or chat is using {device}. Let it finish or pause it, then try again.") from None


def any_device_in_use() -> bool:
    """Return whether a run or a command holds any device, whether or not the app started it. A loan does not count."""
    try:
        for path in (own_folder() / "locks").glob("*.lock"):
            FileLock(path).acquire(timeout=0).lock.release()
    except Timeout:
        return True
    return False


def tested_when_idle(target: Target) -> Target:
    """Run the speed test, unless a device is in use: beside a run it would measure what the run leaves over."""
    with loan_recalled():
        if any_device_in_use():
            raise UserError("The speed cannot be tested while a run or a chat is at work. Test it again afterwards.")
        return speed_tested(target)
