"""Runs the checks in turn: the gradients, the memory limit, a kill and a resume, an export, and the speed.

Nothing is downloaded. The checks train a model of random weights in a scratch folder, which also serves their processes
as the app's folder, so that the user's runs, caches and speed corrections stay as they are.
"""

import shutil
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from trickletune.engine.check import tasks
from trickletune.engine.check.report import Check, Checking, CheckReport, failing_as, without_paths
from trickletune.engine.errors import UserError
from trickletune.engine.files import require_space
from trickletune.engine.hardware.computer import describe_computer
from trickletune.engine.hardware.diagnoses import diagnose
from trickletune.engine.hardware.ownership import any_device_in_use, exclusive_device
from trickletune.engine.hardware.target import Target, find_target, speed_tested
from trickletune.engine.places import home
from trickletune.engine.runs.diagnostics import diagnostics
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import Publish, stream_task
from trickletune.engine.units import GIB
from trickletune.engine.workers.launch import POLL_S

SCRATCH = "computer-check"
_DISK_BYTES = GIB


def check_computer(device: str = "auto") -> CheckReport:
    """Check that this computer trains correctly, which takes about two minutes, and return the report."""
    *_, report = run_checks(device)
    assert isinstance(report, CheckReport)
    return report


def run_checks(device: str = "auto") -> Generator[Checking | CheckReport, None, None]:
    """Yield the progress a few times a second, and at last the report. Closing this stops the check and tidies up."""
    device = Settings(model="none", device=device).device  # which refuses a name that is no device's
    if any_device_in_use():
        raise UserError("The computer cannot be checked while a run or a chat is at work. Check it afterwards.")
    require_space(home(), _DISK_BYTES, "The check")
    yield Checking("Looking at this computer")
    target = find_target(device)
    checks: list[Check] = []
    with exclusive_device(target.device), _scratch_folder() as scratch:
        if not target.rates:  # repeating the test would discard the corrections that real runs have shown
            yield Checking("Testing this computer's speed")
            with failing_as("Speed test", checks):
                target = speed_tested(target)
        for name, task in (("Gradients", tasks.check_gradients), ("Training", tasks.check_training)):
            with failing_as(name, checks):
                yield from _follow(task, scratch, target, checks)
    advice = [without_paths(found.problem) for found in diagnose(describe_computer(), target)]
    checks = [replace(check, detail=without_paths(check.detail)) for check in checks]
    yield CheckReport("the processor" if target.traits.is_cpu else target.name, checks, advice, diagnostics(None))


def _follow(
    task: Callable[[Publish[Checking], Path, Target], None], scratch: Path, target: Target, checks: list[Check]
) -> Iterator[Checking]:
    """Run a task, and add the checks that it finishes to `checks`, even if it then crashes."""
    earlier = list(checks)
    with closing(stream_task(task, scratch, target)) as stream:
        for published in stream:
            checks[:] = [*earlier, *(published.checks if published else ())]
            yield Checking(published.doing if published else "Starting the next check", tuple(checks))


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    scratch = home() / SCRATCH
    _remove(scratch)  # what a check left that was killed
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
    finally:
        _remove(scratch)


def _remove(scratch: Path) -> None:
    """Delete the scratch folder, once any worker in it has followed its task in ending."""
    for run in (Run(file.parent) for file in scratch.glob("*/run.json")):
        while run.has_worker():
            time.sleep(POLL_S)
    shutil.rmtree(scratch, ignore_errors=True)
