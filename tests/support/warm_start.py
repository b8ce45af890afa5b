"""Starts the `trickletune` command as a fork of a process that has already imported torch and transformers.

Those imports take several seconds, and a tiny run takes less than one. A fork is still a process of its own, with its
own arguments, environment, signals and exit status. It cannot show what the command imports or how much memory it
needs, so tests of those ask for a cold start. Tasks and other ranks that the command starts are always cold.
"""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.support.gate import file_rules, worker_gate

_ROOT = Path(__file__).resolve().parents[2]
_PRELOADED = "tests.support.preloaded"
_READ_ON_IMPORT = re.compile(r"(HF|OMP|MKL|ATEN|CUDA|LD|XDG)_.*|PYTHON.*|HOME|TMPDIR|LANG|LC_ALL")


def _variables_read_on_import():
    variables = {name: value for name, value in os.environ.items() if _READ_ON_IMPORT.fullmatch(name)}
    folders = variables.get("PYTHONPATH", "").split(os.pathsep)
    gate_folder = str(Path(worker_gate.__file__).parent)
    return variables | {"PYTHONPATH": [folder for folder in folders if folder not in ("", gate_folder)]}


_USUAL_VARIABLES = _variables_read_on_import()


def is_possible():
    """Say whether a fork would behave as a new process. It would miss a variable that libraries read on import."""
    return sys.platform == "linux" and _variables_read_on_import() == _USUAL_VARIABLES


class WarmProcess:
    """Has those methods of `subprocess.Popen` that the tests use. `stdout` and `stderr` are the paths to write."""

    def __init__(self, arguments, stdout, stderr, cwd=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([_PRELOADED])
        details = (arguments, dict(os.environ), cwd or Path.cwd(), stdout, stderr)
        self._process = context.Process(target=_run_command, args=details)
        # The first start launches the fork server, which must leave nothing in that one test's app folder.
        with mock.patch.dict(os.environ, PYTHONPATH=str(_ROOT), TRICKLETUNE_HOME=os.devnull):
            self._process.start()
        self.args, self.pid = arguments, self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run_command(arguments, environment, cwd, stdout, stderr):
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    assert _PRELOADED in sys.modules, f"{_PRELOADED} failed to import, which the fork server does not report."
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    worker_gate.install()
    file_rules.install()
    sys.argv = ["trickletune", *arguments]
    runpy.run_module("trickletune", run_name="__main__")
