"""A GPU whose driver fails costs only that GPU: the work goes to the CPU, and the user is told why."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.hardware import probing, target
from trickletune.engine.hardware.computer import describe_computer
from trickletune.engine.hardware.diagnoses import diagnose

from tests.support.commands import events, trickletune
from tests.support.simulated.profiles import environment
from tests.support.slow_tier import ENGINE


@pytest.fixture(autouse=True)
def cuda_build(monkeypatch):
    monkeypatch.setattr(target, "torch_build", lambda: "cuda")
    probing.forget_gpus()
    yield
    probing.forget_gpus()


@pytest.mark.parametrize(("fault", "reason"), [("crash", "its driver crashed"), ("error", "CUDA unknown error")])
def test_a_failing_probe_gives_the_cpu_and_a_diagnosis(fault, reason):
    with mock.patch.dict(os.environ, environment("t4", fault=fault)):
        found = target.find_target()
    assert (found.device, reason in found.gpu_fault) == ("cpu", True)
    assert any(reason in diagnosis.problem for diagnosis in diagnose(describe_computer(), found))
    with pytest.raises(UserError, match=f"cuda is not available.*{reason}"):
        target.find_target("cuda")


@pytest.mark.parametrize("hanging", [probing.probe_gpus, probing.time_formats])
def test_a_probe_that_hangs_is_given_up(monkeypatch, hanging):
    def hang(on_progress, task, *arguments):
        while task is hanging:
            on_progress(0, 0)
            time.sleep(0.001)
        return [{"name": "Tesla T4", "device": "cuda:0", "fast_dtype": "fp16"}], []

    monkeypatch.setattr(target, "cpu_has_bf16", lambda: False)  # so that only the GPU's formats are timed
    monkeypatch.setattr(probing, "run_with_progress", hang)
    monkeypatch.setattr(probing, "_PATIENCE_S", 0.01)
    assert target.find_target().gpu_fault == "its driver does not answer"


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_two_handlers_that_ask_at_once_share_one_probe(monkeypatch, device):
    both_inside, probes = threading.Barrier(2), []

    def probe(on_progress, task, *arguments):
        probes.append(task)
        with suppress(threading.BrokenBarrierError):  # gives the other thread its chance to come in too
            both_inside.wait(timeout=0.2)
        return ([], []) if task is probing.probe_gpus else "fp32"

    monkeypatch.setattr(target, "cpu_has_bf16", lambda: device == "cpu")
    monkeypatch.setattr(probing, "run_with_progress", probe)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(target.find_target, [device] * 2)
    assert (len(probes), first.fast_dtype) == (1, second.fast_dtype)


@pytest.mark.slow(inputs=ENGINE)
def test_every_command_works_beside_a_driver_that_crashes_whoever_asks_it(chat_model, questions, tmp_path):
    run = tmp_path / "run"
    with mock.patch.dict(os.environ, environment("t4", fault="crash")):
        hardware = json.loads(trickletune("hardware", "--json").stdout)
        trickletune("train", "--model", chat_model, "--data", questions, "--steps", 2, "--out", run)
        trickletune("chat", run, "--prompt", "Hello", "--max-new-tokens", 2)
        trickletune("export", run, "--format", "merged", "--out", tmp_path / "merged")
    assert hardware["rates"]
    assert any("Tesla T4 (its driver crashed)" in found["problem"] for found in hardware["diagnoses"])
    assert any("on the processor, because" in note for note in events(run, "plan")[0]["notes"])
