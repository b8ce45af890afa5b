"""Call a function in a process of its own, so that its imports and its memory leave with it.

A task is named "module:function", takes JSON keyword arguments and returns JSON. It may call `progress`, and a
`UserError` that it raises is raised again in the caller.
"""

import contextlib
import importlib
import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import IO, Any

import psutil

from engine.errors import UserError, explain_os_error

Progress = Callable[[float, float], None]
"""Told how much is done, and of what total (0 when unknown). It may raise to cancel the work."""

_PACE_S = 0.25  # a page that is sent every token falls behind, and is deaf until it has caught up
_channel: IO[str] | None = None


class TaskKilled(RuntimeError):
    """The task's process was ended from outside, or crashed without a traceback."""


def no_progress(done: float, total: float) -> None:
    """The `Progress` for callers with nothing to show."""


def as_typed(words: list[str]) -> str:
    """A command, quoted for this system's terminal."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working directory off the path, so a user's own engine.py cannot shadow ours.
    return [sys.executable, "-P", "-X", "utf8", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    root = Path(__file__).resolve().parents[1]
    if (root / "pyproject.toml").exists():  # a checkout, which need not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    return environment


def run_task(task: str, on_progress: Progress = no_progress, /, **arguments: object) -> Any:
    """Run a task and return its result. `on_progress` is called at least twice a second."""
    return _to_the_end(task, arguments, "progress", lambda latest: on_progress(*latest or (0.0, 0.0)))


def watch_task(task: str, on_published: Callable[[Any], None], /, **arguments: object) -> Any:
    """As `run_task`, for a task that publishes more than two numbers."""
    return _to_the_end(task, arguments, "published", on_published)


def _to_the_end(task: str, arguments: dict[str, object], kind: str, on_latest: Callable[[Any], None]) -> Any:
    latest = result = None
    with contextlib.closing(_messages(task, arguments)) as messages:
        for message in messages:
            latest, result = message.get(kind, latest), message.get("result")
            on_latest(latest)
    return result


def stream_task(task: str, /, **arguments: object) -> Generator[Any, None, None]:
    """Yield what a task last published (at first None), a few times a second and at its end. Closing this ends it."""
    latest, due = None, time.monotonic()
    try:
        with contextlib.closing(_messages(task, arguments)) as messages:
            for message in messages:
                latest = message.get("published", latest)
                if time.monotonic() >= due:
                    yield latest
                    due = time.monotonic() + _PACE_S
    except TaskKilled:
        yield latest
        raise
    yield latest


def _messages(task: str, arguments: dict[str, object]) -> Generator[dict[str, Any], None, None]:
    """The task's messages, ending with its result; and an empty one for each half second of silence."""
    command = python_command("engine.tasks", task, str(os.getpid()))
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=python_environment()) as process,
    ):
        assert process.stdin and process.stdout
        inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        try:  # once the thread reads, the pipe cannot be closed until the process has been ended
            threading.Thread(target=_listen, args=(process.stdout, inbox), daemon=True).start()
            with process.stdin:
                process.stdin.write(json.dumps(arguments).encode())
            message: dict[str, Any] = {}
            while "result" not in message:
                try:
                    message = inbox.get(timeout=0.5)
                except queue.Empty:
                    message = {}
                if "error" in message:
                    raise UserError(message["error"])
                if "ended" in message:
                    status = process.wait()
                    log.seek(0)
                    fault = RuntimeError if status == 1 else TaskKilled
                    raise fault(f"{task} ended with status {status}:\n{log.read().decode(errors='replace')}")
                yield message
        finally:
            process.kill()  # it has nothing more to say, and unloading torch takes a while


def _listen(stdout: IO[bytes], inbox: queue.SimpleQueue[dict[str, Any]]) -> None:
    with contextlib.suppress(ValueError):  # the pipe was closed, or cut mid-line
        for line in stdout:
            inbox.put(json.loads(line))
    inbox.put({"ended": True})


def publish(value: object) -> None:
    """From inside a task, hand `stream_task` the work so far."""
    _send({"published": value})


def progress(done: float, total: float) -> None:
    """Report from inside a task. Does nothing when the function is called directly."""
    _send({"progress": [done, total]})


def _send(message: dict[str, object]) -> None:
    if _channel:
        _channel.write(json.dumps(message) + "\n")
        _channel.flush()


def end_with(caller: int) -> None:
    """Have this process end as soon as that one has."""

    def watch(process: psutil.Process) -> None:
        process.wait()
        os._exit(1)

    threading.Thread(target=watch, args=(psutil.Process(caller),), daemon=True).start()


def serve(task: str, caller: int) -> None:
    global _channel
    _channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library's prints must not reach the channel
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C means
    end_with(caller)
    arguments = json.load(sys.stdin)
    module, function = task.split(":")
    try:
        _send({"result": getattr(importlib.import_module(module), function)(**arguments)})
    except UserError as error:
        _send({"error": str(error)})
    except OSError as error:
        _send({"error": explain_os_error(error)})


if __name__ == "__main__":
    # Tasks import this module by name, so serve from that copy and not from __main__.
    importlib.import_module("engine.tasks").serve(sys.argv[1], int(sys.argv[2]))
