"""Prints set-up's lines, its progress bar and its questions. All go to stderr, since stdout belongs to the command."""

import select
import shutil
import sys
import time

_BAR_CELLS = 24


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def is_terminal() -> bool:
    """Return whether the output is shown to a person, and not written to a file or to CI's log."""
    return sys.stderr.isatty()


def can_ask() -> bool:
    return is_terminal() and sys.stdin is not None and sys.stdin.isatty()


def ask(question: str, seconds: float) -> bool | None:
    """Ask for yes or no, where Enter means yes. Return None if no answer comes in time."""
    _discard_keys()  # those pressed during the long wait before were not meant for this question
    print(f"{question} [Y/n] ", end="", file=sys.stderr, flush=True)
    answer = _read_answer(seconds)
    if answer is None:
        say("")
        return None
    return answer.strip().lower() in ("", "y", "yes")


if sys.platform == "win32":
    import msvcrt

    def _discard_keys() -> None:
        while msvcrt.kbhit():
            msvcrt.getwch()

    def _read_answer(seconds: float) -> str | None:
        """Wait for one key. Windows' console cannot wait for a whole line with a time limit."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if msvcrt.kbhit() and (key := msvcrt.getwch()) in "yYnN\r":
                say(key.strip())
                return key
            time.sleep(0.05)
        return None

else:
    import termios

    def _discard_keys() -> None:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def _read_answer(seconds: float) -> str | None:
        is_ready = select.select([sys.stdin], [], [], seconds)[0]
        return (sys.stdin.readline() or None) if is_ready else None


class ProgressBar:
    """Redraws one line of a terminal, in plain ASCII that every console shows. Elsewhere it prints nothing."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._fraction = 0.0

    def show(self, fraction: float, activity: str) -> None:
        self._fraction = max(self._fraction, min(fraction, 1.0))
        cells = "#" * int(self._fraction * _BAR_CELLS)
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        self._draw(f"  [{cells:-<{_BAR_CELLS}}] {self._fraction:4.0%} {minutes}:{seconds:02}  {activity}")

    def erase(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if is_terminal():
            width = shutil.get_terminal_size().columns - 1  # a full line would wrap, and could not be redrawn
            print(f"\r{line:<{width}.{width}}\r", end="", file=sys.stderr, flush=True)
