"""Run the real command, and read what it leaves behind."""

import contextlib
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from trickletune.engine.hardware.rates import TYPICAL
from trickletune.engine.hardware.records import record_rates
from trickletune.engine.hardware.target import find_target

from tests.support import warm_start

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-P", "-m", "trickletune"]
EXACT = ("--dtype", "fp32")
"""For comparing with fp32 results. Left to itself, a CPU that is fast in bf16 would use that."""


@contextlib.contextmanager
def started(*arguments, cold=False, cwd=None):
    """Yield the running command, and kill it afterwards. Its `printed()` gives its stdout and stderr so far.

    It gets a warm start (see warm_start.py) unless `cold` asks for a new Python.
    """
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        logs = Path(folder) / "stdout", Path(folder) / "stderr"
        with logs[0].open("wb") as stdout, logs[1].open("wb") as stderr:
            if cold or not warm_start.is_possible():
                process = subprocess.Popen([*COMMAND, *arguments], stdout=stdout, stderr=stderr, cwd=cwd)
            else:
                process = warm_start.WarmProcess(arguments, *logs, cwd=cwd)
        process.printed = lambda: [log.read_text(encoding="utf-8") for log in logs]
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def trickletune(*arguments, status=0, cold=False, cwd=None, prefix=(), **options):
    """Run the command to its end, and check its status. `prefix`, and options of `subprocess.run`, imply `cold`."""
    if prefix or options:
        command = [*prefix, *COMMAND, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False, cwd=cwd, **options)
    else:
        with started(*arguments, cold=cold, cwd=cwd) as process:
            result = subprocess.CompletedProcess(arguments, process.wait(), *process.printed())
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def as_flags(settings):
    """Spell a mapping of settings as the command's flags."""
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", value]
    return flags


def events(run, kind):
    """Read a run's events of one kind. A last line that is still being written is left out."""
    path = run / "events.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def assume_speed_tested(**changes):
    """Record typical rates, which spares a test the seconds that the real speed test takes."""
    rates = {name: rate for name, rate in asdict(TYPICAL["cpu"]).items() if name not in ("source", "correction")}
    for device in ("auto", "cpu"):
        record_rates(find_target(device).name, rates | changes)
