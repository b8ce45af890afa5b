"""Runs venv and pip for an environment, with their output in the log and a progress bar on the screen."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.pip_failures import PipFailure, read_pip_failure

from .console import ProgressBar, is_terminal, say
from .environment import Environment
from .pip_progress import UNPACKING, PipProgress

_REDRAW_S = 0.25
_TAIL_LINES = 30


class PipRunner:
    """Runs the commands of one set-up. The log starts empty, and holds them all."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        # Downloads wait on the environment's own drive. The system's temporary folder may be small, or held in RAM.
        self._temporary_folder = environment.folder / "tmp"
        self._variables: dict[str, str] = {}
        environment.log.write_bytes(b"")

    def make_environment(self) -> None:
        """Make an empty environment that has pip, in place of any that is there."""
        base_python = getattr(sys, "_base_executable", sys.executable)  # this process may be running in the old one
        command = [base_python, "-X", "utf8", "-m", "venv", "--clear", str(self._environment.folder)]
        status, output = self._run(command, {}, lambda line: None, lambda: (0.0, "Preparing"))
        if status:
            advice = read_pip_failure(output).advice
            raise self.error(f"Python could not make an environment in {self._environment.folder}. {advice}")

    def output_of(self, *arguments: str) -> str | None:
        """Return what the environment's Python prints for these arguments, or None if it fails."""
        with suppress(OSError, subprocess.CalledProcessError):
            command = [str(self._environment.python), "-X", "utf8", *arguments]
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            return result.stdout.decode(errors="replace").strip()
        return None

    def cache_folder(self) -> Path | None:
        """Return the folder in which pip keeps a copy of each download, or None if it keeps none."""
        folder = self.output_of("-m", "pip", "cache", "dir")
        return Path(folder) if folder else None

    def keep_no_cache(self) -> None:
        self._variables["PIP_NO_CACHE_DIR"] = "1"

    def install(self, *arguments: str, expected_download: float) -> PipFailure | None:
        """Run `pip install`, and return why it failed if it did."""
        failure = self._install(arguments, expected_download)
        if failure and failure.cause == "certificate" and "PIP_USE_FEATURE" not in self._variables:
            # A company's proxy signs with a certificate that only the system trusts. Before version 24.2, pip consults
            # the system only on request, and before 23.3 it cannot.
            self._variables["PIP_USE_FEATURE"] = "truststore"
            second_failure = self._install(arguments, expected_download)
            if not second_failure or second_failure.cause != "unknown":
                return second_failure
            del self._variables["PIP_USE_FEATURE"]
        return failure

    def _install(self, arguments: tuple[str, ...], expected_download: float) -> PipFailure | None:
        environment = self._environment
        pip = [str(environment.python), "-X", "utf8", "-m", "pip", "install"]
        quietly = ["--disable-pip-version-check", "--no-input", "--progress-bar", "off"]
        variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._temporary_folder)) | self._variables
        progress = PipProgress(self._temporary_folder, environment.packages, expected_download)
        self._temporary_folder.mkdir(exist_ok=True)
        environment.unfinished_marker.touch()
        try:
            status, output = self._run([*pip, *quietly, *arguments], variables, progress.read, progress.state)
        finally:
            shutil.rmtree(self._temporary_folder, ignore_errors=True)
        if status == 0 or UNPACKING not in output:  # otherwise a package may be half unpacked
            environment.unfinished_marker.unlink()
        return read_pip_failure(output) if status else None

    def _run(
        self,
        command: list[str],
        variables: dict[str, str],
        on_line: Callable[[str], None],
        state: Callable[[], tuple[float, str]],
    ) -> tuple[int, str]:
        """Run a command, and return its exit status and its output. `state` gives the progress bar its content."""
        self._log(f"> {subprocess.list2cmdline(command)}\n")
        process = subprocess.Popen(
            command,
            cwd=self._environment.checkout,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # and not the log itself, where a full disk would swallow the news of it
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        lines: list[str] = []

        def listen() -> None:
            for line in process.stdout or ():
                lines.append(line)
                self._log(line)
                on_line(line)

        listener, bar = threading.Thread(target=listen, daemon=True), ProgressBar()
        listener.start()
        try:
            while listener.is_alive():
                if is_terminal():
                    bar.show(*state())
                listener.join(_REDRAW_S)
            return process.wait(), "".join(lines)
        finally:
            process.kill()  # after Ctrl-C, it must not go on installing once the lock is released
            process.wait()
            bar.erase()

    def _log(self, text: str) -> None:
        with suppress(OSError), self._environment.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(text)

    def error(self, message: str) -> UserError:
        """Return the error that ends set-up, naming the log. In CI no one can open that, so its end is printed."""
        log = self._environment.log
        if not is_terminal():
            say("\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-_TAIL_LINES:]))
        return UserError(f"{message}\nThe details are in {log}")
