"""One worker to a device: two would each plan for the same free memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from engine.errors import UserError
from engine.files import home

_WAIT_S = 3  # for a worker that is just ending


@contextmanager
def device_to_ourselves(device: str) -> Iterator[None]:
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(home() / "locks" / f"{device.replace(':', '-')}.lock").acquire(timeout=_WAIT_S)
    except Timeout:
        raise UserError(f"Another run or chat is using {device}. Let it finish or pause it, then try again.") from None
    with lock:
        yield
