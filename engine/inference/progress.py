"""Reports how far a scoring or an answering of a file has come, and lets one in the background give way."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.ownership import borrowed_device, exclusive_device
from trickletune.engine.tasks import Publish

_SETTLING_S = 5  # before this, the pace says more about reading the first prompts than about the work
_POLL_S = 0.2
_NOTICEABLE_GROWTH = 1.05


@dataclass(frozen=True)
class Working:
    """What is being done."""

    doing: str
    share: float = 0
    """The share of it that is done, from 0 to 1."""
    seconds_left: float = 0
    """The time that the rest will take at the pace so far, or 0 while that is unknown."""


OnWorking = Callable[[Working], None]
"""Is told of the progress at least twice a second. It may raise to cancel the work."""
OnShare = Callable[[float], None]
"""Is told after each pass over the weights what share of a stage is done."""

OPENING = Working("Opening the model")
_GIVING_WAY = Working("Giving way")


class GaveWay(UserError):
    """Work in the background has ended, because a run or a chat asked for the memory."""


def stage(publish: Publish[Working], doing: str) -> OnShare:
    """Return the callback for a stage's progress. The pace counts from its first call, when the model is open."""
    first: tuple[float, float] | None = None

    def on_share(share: float) -> None:
        nonlocal first
        first = first or (time.monotonic(), share)
        elapsed, done = time.monotonic() - first[0], share - first[1]
        publish(Working(doing, share, elapsed * (1 - share) / done if done > 0 and elapsed > _SETTLING_S else 0))

    return on_share


@contextmanager
def holding_device(
    device: str, publish: Publish[Working], in_background: bool, device_bytes: Callable[[], int]
) -> Iterator[None]:
    """Hold the device in a task. In the background it is only borrowed, until a run or a chat asks for it.

    A thread then tells the caller, which ends this process. A pass of a streamed model may take minutes, so waiting for
    its end would be too slow, and all that is finished is in the journal already. It also tells other processes'
    plans of the `device_bytes` that giving way would free.
    """
    if not in_background:
        with exclusive_device(device):
            yield
        return
    publish(Working("Waiting for the memory"))
    with borrowed_device(device) as loan:
        is_over = threading.Event()

        def watch() -> None:
            noted = 0
            while not is_over.wait(_POLL_S):
                if device_bytes() > _NOTICEABLE_GROWTH * noted:
                    loan.note_memory(noted := device_bytes())
                if loan.is_wanted():
                    publish(_GIVING_WAY)

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        publish(OPENING)
        try:
            yield
        finally:
            is_over.set()
            watcher.join()


def following(on_working: OnWorking) -> Callable[[Working | None], None]:
    """Return the caller's callback for such a task. It raises `GaveWay`, which ends the task, if that is asked for."""

    def on_published(working: Working | None) -> None:
        if working == _GIVING_WAY:
            raise GaveWay(
                "It gave way to a run or a chat. What it had answered is kept, so it can carry on from there."
            )
        on_working(working or OPENING)

    return on_published
