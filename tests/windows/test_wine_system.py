"""The code that only Windows runs, under Wine: its disk calls, its registry and its processes."""

import json
import re

import pytest
from trickletune.engine.hardware.computer import cpu_name

from tests.support.slow_tier import CHAT, ENGINE, EXPORT, READERS, TRAINER

pytestmark = [
    pytest.mark.slow(
        inputs=(*ENGINE, "tests/windows/conftest.py", "scripts/installed_layout.py"),
        ignores=TRAINER + READERS + CHAT + EXPORT,
    ),
    pytest.mark.xdist_group("wine"),
]

DIRECT_READ = """
import ctypes, json, msvcrt, sys
from pathlib import Path
from trickletune.engine.hardware.disk import open_uncached
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.direct import direct_bytes, page_buffer, read_direct

FILE_MODE_INFORMATION, FILE_NO_INTERMEDIATE_BUFFERING = 16, 8
path, mode = Path(sys.argv[1]), ctypes.c_ulong()
with open_uncached(path) as file:
    handle, status = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.create_string_buffer(16)
    assert not ctypes.windll.ntdll.NtQueryInformationFile(handle, status, ctypes.byref(mode), 4, FILE_MODE_INFORMATION)
span = Span(path=path, start=5000, dtype="U8", shape=(path.stat().st_size - 5000,))
values = read_direct(span, page_buffer(direct_bytes([span]))).tolist()
path.unlink()  # which fails if a handle was left open
try:
    open_uncached(path)
except FileNotFoundError as error:
    print(json.dumps([bool(mode.value & FILE_NO_INTERMEDIATE_BUFFERING), values, Path(error.filename).name]))
"""

KILLED_PROCESS = """
import os, subprocess, sys, psutil
from trickletune.engine import tasks

command = [*tasks.python_command(print)[:-1], "import os, sys; print(os.getpid(), sys.prefix, flush=True); input()"]
pipe = subprocess.PIPE
with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=tasks.python_environment(), encoding="utf-8") as process:
    pid, prefix = process.stdout.readline().strip().split(" ", 1)
    process.kill()
print(int(pid) == process.pid, prefix == sys.prefix, tasks.run_task(os.getppid) == os.getpid())
"""

ORPHANED_TASK = """
import os, threading, time, psutil
from trickletune.engine.tasks import run_task

threading.Thread(target=run_task, args=(time.sleep, 3600), daemon=True).start()
while not (tasks := [each for each in psutil.Process().children(recursive=True) if each.num_threads() > 1]):
    time.sleep(0.02)
print(tasks[0].pid, flush=True)
os._exit(0)
"""
WAIT_FOR_END = "import psutil, sys; psutil.wait_procs([p for p in psutil.process_iter() if p.pid == int(sys.argv[1])])"


def test_direct_reads_bypass_windows_cache(windows):
    path, content = windows.documents / "poids 重み.bin", bytes(range(251)) * 60
    path.write_bytes(content)
    assert json.loads(windows.script(DIRECT_READ, path)) == [True, list(content[5000:]), path.name]


def test_the_computer_is_described_and_its_speed_is_tested(windows):
    found = json.loads(windows.trickletune("hardware", "--json").stdout)
    assert found["system"] == "Windows AMD64"
    assert re.sub(r"\s+", " ", found["cpu"]) == re.sub(r"\s+", " ", cpu_name())
    assert found["rates"]["disk_bytes"] > 0
    assert not list(windows.app_folder.glob("tmp*"))


def test_our_processes_are_python_itself_and_not_the_environments_launcher(windows):
    """Otherwise a killed process would still hold its files, locks and memory when the wait for it ended."""
    assert windows.script(KILLED_PROCESS).split() == ["True"] * 3


def test_a_task_ends_with_its_caller(windows):
    task = windows.script(ORPHANED_TASK).strip()
    windows.script(WAIT_FOR_END, task)  # the task would sleep for longer than a test may take
