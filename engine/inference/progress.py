"""Reports how far a scoring or an answering of a file has come, and lets one in the background give way."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.ownership import borrowed_device, exclusive_device
from trickletune.engine.tasks import Publish

_SETTLING_S = 5  # before this, the pace says more about reading the first prompts than about the work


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


class GaveWay(UserError):
    """Work in the background has ended, because a run or a chat asked for the memory."""

    def __init__(self) -> None:
        super().__init__("It gave way to a run or a chat. What it had answered is kept, so it can carry on later.")

    def __reduce__(self) -> tuple[type["GaveWay"], tuple[()]]:
        return GaveWay, ()


class Reporter:
    """Publishes a task's progress, stage by stage."""

    def __init__(self, publish: Publish[Working], is_wanted: Callable[[], bool] = lambda: False) -> None:
        self._publish, self._is_wanted = publish, is_wanted

    def stage(self, doing: str) -> Callable[[float], None]:
        """Return the callback for a stage's progress. The pace counts from its first call, when the model is open."""
        first: tuple[float, float] | None = None

        def on_share(share: float) -> None:
            nonlocal first
            if self._is_wanted():
                raise GaveWay
            first = first or (time.monotonic(), share)
            elapsed, done = time.monotonic() - first[0], share - first[1]
            self._publish(
                Working(doing, share, elapsed * (1 - share) / done if done > 0 and elapsed > _SETTLING_S else 0)
            )

        return on_share


@contextmanager
def holding_device(device: str, publish: Publish[Working], in_background: bool) -> Iterator[Reporter]:
    """Hold the device. In the background it is only borrowed, and the work may end in `GaveWay`."""
    if in_background:
        publish(Working("Waiting for the memory"))
        with borrowed_device(device) as loan:
            publish(Working("Opening the model"))
            yield Reporter(publish, loan.is_wanted)
    else:
        with exclusive_device(device):
            yield Reporter(publish)
