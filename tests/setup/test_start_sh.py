"""`start.sh` on pretend computers, and one real install in the slow tier."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support.browser import running_app
from tests.support.commands import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

LINUX = {"uname": '[ "$1" = -s ] && echo Linux || echo x86_64', "getconf": "echo glibc 2.28"}
MAC = {"uname": '[ "$1" = -s ] && echo Darwin || echo x86_64', "sysctl": "echo 1", "sw_vers": "echo 14.0"}
SUITABLE = 'case $1 in *bootstrap.py) echo "${0##*/} ran $*";; esac'
UNSUITABLE = "echo This Python is no good.; exit 1"
UV = '[ "$2" = find ] && command -v fetched || echo "installing $4 through ${https_proxy:-no proxy}"'


def start(folder, programs, answer=""):
    """Run `start.sh hardware` on a computer that has only these programs, each given as a line of shell."""
    shutil.copy(ROOT / "start.sh", folder)
    (folder / "bin").mkdir()
    for name, body in ({"uv": UV, "fetched": SUITABLE} | programs).items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    for name in ("dirname", "awk"):
        (folder / "bin" / name).symlink_to(shutil.which(name))
    command, variables = [folder / "start.sh", "hardware"], {"PATH": str(folder / "bin")}
    return subprocess.run(command, input=answer, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("answer", ["y\n", "n\n", ""])
def test_without_python_it_offers_to_fetch_one(tmp_path, answer):
    result = start(tmp_path, LINUX | {"python3": UNSUITABLE, "python": UNSUITABLE}, answer)
    assert result.stderr.startswith("This Python is no good.\nTrickletune needs Python 3.11 to 3.14")
    fetched = (0, f"fetched ran {tmp_path}/scripts/bootstrap.py hardware\n")
    assert (result.returncode, result.stdout) == (fetched if answer == "y\n" else (2, ""))
    assert ("installing" in result.stderr) == (answer == "y\n")


def test_a_python_that_does_not_suit_is_passed_over_in_silence(tmp_path):
    result = start(tmp_path, LINUX | {"python3": UNSUITABLE, "python3.12": SUITABLE})
    assert (result.stdout.split()[0], result.stderr) == ("python3.12", "")


def test_under_rosetta_a_native_python_is_fetched_through_the_macs_proxy(tmp_path):
    proxy = "printf '  HTTPSEnable : 1\\n  HTTPSPort : 3128\\n  HTTPSProxy : 127.0.0.1\\n'"
    result = start(tmp_path, MAC | {"python3": UNSUITABLE, "scutil": proxy}, "\n")
    assert "installing cpython-3.11-macos-aarch64-none through http://127.0.0.1:3128" in result.stderr


@pytest.mark.parametrize(
    ("computer", "cause"),
    [
        (MAC | {"sysctl": "exit 1"}, "Intel processor"),
        (MAC | {"sw_vers": "echo 13.7.4"}, "macOS 13.7.4. Update to macOS 14"),
        (LINUX | {"getconf": "echo glibc 2.27"}, "glibc 2.28 or newer"),
        (LINUX | {"getconf": "exit 1", "ldd": "echo 'musl libc (x86_64)' >&2; exit 1"}, "musl"),
        (LINUX | {"uname": '[ "$1" = -s ] && echo Linux || echo armv7l'}, "armv7l processors"),
    ],
)
def test_a_computer_with_no_torch_wheel_is_told_so_before_any_download(tmp_path, computer, cause):
    result = start(tmp_path, computer | {"python3": SUITABLE}, "y\n")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert cause in result.stderr


@pytest.mark.slow(inputs=("start.sh", "start.command", "scripts", "trickletune", "engine/hardware", "ui/server.py"))
def test_a_clean_install_survives_a_kill_and_an_awkward_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "0")  # compiling every module of every library would take most of the time
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder = tmp_path / "Mes modèles" / "trickle tune"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    with subprocess.Popen([folder / "start.sh"], start_new_session=True, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not list(folder.glob(".venv/lib/*/site-packages/torch/*")):
            time.sleep(0.05)  # for as long as the download takes
        with contextlib.suppress(ProcessLookupError):  # hold it mid-install, however long the second start takes
            os.killpg(first.pid, signal.SIGSTOP)
        second = subprocess.run([folder / "start.sh"], capture_output=True, text=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(first.pid, signal.SIGKILL)
    assert first.returncode == -signal.SIGKILL
    assert "already being set up" in second.stderr

    # The repair is a step of its own, since it takes as long as the download does.
    repair = subprocess.run([folder / "start.sh", "--help"], capture_output=True, text=True)
    assert repair.returncode == 0, repair.stderr
    assert "starts afresh" in repair.stderr and len(repair.stderr.splitlines()) == 6
    with running_app([folder / "start.command", "--no-browser"]):
        pass
    again = subprocess.run([folder / "start.sh", "hardware"], capture_output=True, text=True, check=True)
    assert again.stderr == ""
    assert "PyTorch        built for" in again.stdout
    subprocess.run(
        [folder / ".venv/bin/python", "-c", "import trickletune.engine.streaming.opening"], cwd=tmp_path, check=True
    )
    shutil.rmtree(folder)
