"""How work reports its progress, and learns that it should stop."""

from typing import Any, Protocol

from engine.tasks import Progress


class Observer(Protocol):
    def emit(self, kind: str, **fields: Any) -> None:
        """Record an event."""

    def check(self) -> None:
        """Raise `Stopped` if the user has asked to stop."""


class Unobserved:
    def emit(self, kind: str, **fields: Any) -> None: ...
    def check(self) -> None: ...


def phase(observer: Observer, name: str, message: str, stoppable: bool = True) -> Progress:
    """Announce a phase of the run, and return the callback for its progress."""
    check = observer.check if stoppable else lambda: None
    check()
    observer.emit("phase", phase=name, message=message)
    reported = -1.0

    def on_progress(done: float, total: float) -> None:
        nonlocal reported
        check()
        if done > reported and (done == total or done - reported >= total / 200):
            reported = done
            observer.emit("progress", done=done, total=total)

    return on_progress
