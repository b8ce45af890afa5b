"""Check this computer: each check can fail, and the report gives nothing away. tests/ui has the check that passes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from unittest import mock

import pytest
from trickletune.engine.check import checking
from trickletune.engine.check.report import Check, Checking, without_paths
from trickletune.engine.check.trial_runs import judge_memory, judge_resume, judge_speed
from trickletune.engine.events import Ending, Step
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import TaskKilled

import trickletune as package
from tests.support.commands import trickletune
from tests.support.simulated.profiles import environment
from tests.support.slow_tier import CHAT, ENGINE, EXPORT
from tests.support.waiting import wait_until


def steps(*losses):
    fields = {"tokens": 100, "seconds": 2, "peak_gib": 0.5, "lr": 0, "grad_norm": 1, "reading_s": 0, "optimizer_s": 0}
    return [Step(step=step, loss=loss, steps=9, **fields) for step, loss in enumerate(losses, 1)]


@pytest.mark.parametrize(
    ("resumed", "uninterrupted", "passed"),
    [
        (steps(5, 4, 3), steps(5, 4, 3.001), True),
        (steps(5, 4, 3), steps(5, 4, 3.02), False),
        (steps(5, 5, 5), steps(5, 5, 5), False),
        (steps(5, None, 3), steps(5, None, 3), False),
        ([*steps(5, 4), steps(5, 4)[1]], steps(5, 4, 3), False),
    ],
)
def test_a_resumed_run_must_learn_and_match_the_other(resumed, uninterrupted, passed):
    assert judge_resume(resumed, uninterrupted, 1, "fp32").passed == passed


def test_the_peak_must_be_measured_and_within_the_limit():
    peaks = (0.6, 0.61, 0)
    assert [judge_memory([replace(steps(1)[0], peak_gib=peak)], 0.6, 0).passed for peak in peaks] == [
        True,
        False,
        False,
    ]


def test_a_crawl_fails():
    assert [judge_speed(steps(3, 2, 1), estimated).passed for estimated in (100, 300)] == [True, False]


def test_a_windows_path_is_hidden_however_it_is_spelled(monkeypatch):
    class Folder(PureWindowsPath):
        def resolve(self):
            return self

    monkeypatch.setattr("trickletune.engine.check.report.homes", lambda: [Folder("D:/Zoë Müller/Trickletune")])
    said = r"D:\Zoë Müller\Trickletune\a, 'd:\\zoë müller\\trickletune\\b' and D:/Zoë Müller/Trickletune/c"
    assert without_paths(said) == r"<folder>\a, '<folder>\\b' and <folder>/c"


def test_a_crash_and_an_error_are_failed_checks_and_name_no_folder(monkeypatch, tmp_path):
    def stream(task, scratch, target):
        (scratch / "model").mkdir(exist_ok=True)
        if task is checking.tasks.check_gradients:
            yield Checking("Checking", [Check("Gradients in fp32", True, "Close enough.")])
            raise TaskKilled("check_gradients ended with status -11")
        raise RuntimeError(f"Traceback:\nValueError: {scratch / 'model'} and {Path.home() / '.cache'} are odd")

    monkeypatch.setattr(checking, "stream_task", stream)
    monkeypatch.setattr(checking, "speed_tested", lambda target: target)
    report = package.check_computer("cpu")
    assert [(check.name, check.passed) for check in report.checks] == [
        ("Gradients in fp32", True),
        ("Gradients", False),
        ("Training", False),
    ]
    assert (report.passed, report.verdict) == (False, "2 of 3 checks failed on the processor: Gradients; Training.")
    assert "ValueError: <folder>" in report.text
    assert not any(str(folder) in report.text for folder in (tmp_path, Path.home()))
    assert not (tmp_path / "home" / checking.SCRATCH).exists()


def test_a_trial_worker_ends_with_the_check_that_is_killed(chat_model, questions, gate):
    run = Run.create(Settings(model=str(chat_model), data=str(questions)))
    code = (
        "import sys, pathlib; from trickletune.engine.check.trial_runs import Run, _train_until; "
        "_train_until(Run(pathlib.Path(sys.argv[1])), lambda event: False)"
    )
    gate.close_before_torch()
    with subprocess.Popen([sys.executable, "-P", "-c", code, run.folder]) as check:
        wait_until(run.has_worker, "the worker to start")
        check.kill()
    wait_until(lambda: not run.has_worker(), "the worker to end")
    assert not run.event_log.of(Ending)


def test_it_refuses_beside_a_run_and_for_an_unknown_device():
    with exclusive_device("cpu"):
        assert "while a run or a chat is at work" in trickletune("check", status=2).stderr
    assert "must be auto, cpu" in trickletune("check", "--device", "tpu", status=2).stderr


@pytest.mark.slow(inputs=ENGINE, ignores=CHAT + EXPORT)
def test_a_gpu_that_multiplies_wrongly_fails_the_check(tmp_path):
    with mock.patch.dict(os.environ, environment("t4", fault="wrong products")):
        printed = trickletune("check", "--json", status=1).stdout
    found = json.loads(printed)
    assert {check["name"]: check["passed"] for check in found["checks"]} == {
        "Gradients in fp32": False,
        "Gradients in fp16": False,
        "Gradients with 4-bit weights": False,
        "Gradients of the base weights": False,
        "Training": False,
    }
    assert "passes on the processor but not on" in found["checks"][0]["detail"]
    assert "Tesla T4" in found["verdict"]
    assert str(tmp_path) not in printed
