"""One computer under Wine, with the product installed, which the tests of this folder share."""

import os
import shutil
from pathlib import Path

import pytest

from scripts.installed_layout import copy_package
from tests.support import wine
from tests.support.commands import write_jsonl
from tests.support.exports import save_chat_model
from tests.support.gate import worker_gate
from tests.support.gates import STARTUP_FOLDER


class Installation:
    """The product in a virtual environment, whose python.exe is only a launcher, as after start.bat."""

    def __init__(self, computer):
        self.computer, environment = computer, computer.home / "Trickletune's Python"
        computer.run("python", "-m", "venv", "--without-pip", environment)
        self.python, packages = environment / "Scripts" / "python.exe", environment / "Lib" / "site-packages"
        (packages / "borrowed.pth").write_text(computer.path(wine.PACKAGES), encoding="cp1252")
        copy_package(packages)
        self.app_folder = computer.home / "AppData" / "Local" / "trickletune"
        self.documents = computer.home / "Mes documents, été"
        self.documents.mkdir()

    def started(self, *arguments, **variables):
        """Start a `trickletune` command, as `WindowsComputer.started` does. The test's gate applies to it."""
        return self.computer.started(self.python, "-P", "-m", "trickletune", *arguments, **_gate(), **variables)

    def trickletune(self, *arguments, status=0, **variables):
        """Run a command to its end, and check its status."""
        result = self.computer.run(self.python, "-P", "-m", "trickletune", *arguments, status=status, **variables)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def script(self, code, *arguments):
        """Run some Python, and return what it printed."""
        return self.computer.run(self.python, "-X", "utf8", "-c", code, *arguments).stdout


def _gate():
    folder = os.environ.get(worker_gate.VARIABLE)
    return {worker_gate.VARIABLE: Path(folder), "PYTHONPATH": STARTUP_FOLDER} if folder else {}


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    with wine.windows_computer(tmp_path_factory.mktemp("windows")) as computer:
        yield Installation(computer)
    shutil.rmtree(computer.prefix)


@pytest.fixture(scope="session")
def model(windows):
    return save_chat_model(windows.documents / "petit modèle")


@pytest.fixture(scope="session")
def data(windows):
    rows = [{"question": f"What is number {number}?", "answer": "the sea"} for number in range(20)]
    return write_jsonl(windows.documents / "questions posées.jsonl", rows)
