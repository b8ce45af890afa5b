"""A self-check that has passed is not repeated, until something changes that could change its outcome."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from trickletune.engine.errors import UserError
from trickletune.engine.events import SelfCheckPassed
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.observer import Unobserved
from trickletune.engine.places import home
from trickletune.engine.planning.estimate import planner_for
from trickletune.engine.settings import Settings
from trickletune.engine.streaming import conditions, opening
from trickletune.engine.streaming.check_record import CheckRecord, PassedCheck
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.selfcheck import Variant
from trickletune.engine.units import MIB
from trickletune.engine.weights.source import open_source

pytestmark = pytest.mark.usefixtures("no_bf16_probe")
PASSED = PassedCheck(1e-6, 7)


@pytest.fixture
def open_tiny(tiny, monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.heap.reuse_freed", lambda reuse: None)

    def open_it(observer=None, **settings):
        planner, *_ = planner_for(Settings(model=str(tiny("llama")), device="cpu", seq_len=16, **settings))
        return opening.open_model(planner, tiny("llama"), observer or Unobserved())

    return open_it


def refuse(*arguments):
    raise UserError("The check has run, and failed.")


def test_the_second_run_is_not_checked_and_reports_the_first_ones_error(open_tiny, monkeypatch):
    seen, observer = [], Unobserved()
    monkeypatch.setattr(Unobserved, "emit", lambda self, event: seen.append(event))
    open_tiny(observer)
    monkeypatch.setattr(opening, "self_check", refuse)
    open_tiny(observer)
    first, second = (event.error for event in seen if isinstance(event, SelfCheckPassed))
    assert 0 < first == second


@pytest.mark.parametrize("failing", ["self_check", "check_16_bits"])
def test_a_failure_is_never_recorded(open_tiny, monkeypatch, failing):
    monkeypatch.setattr(opening, "self_check", lambda *arguments: 0.0)
    monkeypatch.setattr(opening, failing, refuse)
    for _ in range(2):
        with pytest.raises(UserError, match="has run"):
            open_tiny(dtype="bf16")


def test_a_run_that_is_not_checked_is_planned_with_the_size_of_one_that_is(open_tiny, monkeypatch):
    loaded = []
    monkeypatch.setattr(opening, "self_check", lambda *arguments: loaded.append(b"x" * 200 * MIB) or 0.0)
    checked = open_tiny().library_bytes
    loaded.clear()
    assert open_tiny().library_bytes == pytest.approx(checked, abs=50 * MIB)
    assert not loaded


def test_a_damaged_record_is_replaced(open_tiny, monkeypatch):
    errors = [0.25, 0.5]
    monkeypatch.setattr(opening, "self_check", lambda *arguments: errors.pop())
    open_tiny()
    [file] = home().glob("self-checks/*/*")
    file.write_text(file.read_text().replace("[0.5", "[0.1"))
    open_tiny()
    open_tiny()
    assert not errors
    assert "[0.25" in file.read_text()


CHANGES = ["config", "variant", "engine", "package", "torch", "processor", "threads", "variable"]


@pytest.mark.parametrize("change", CHANGES)
def test_a_record_is_void_after_a_change(tiny, tmp_path, monkeypatch, change):
    model, engine, packages = tmp_path / "model", tmp_path / "engine", tmp_path / "site-packages"
    for folder in (model, engine / "streaming", packages / "peft-1.0.dist-info"):
        folder.mkdir(parents=True)
    config, variant = shutil.copy(tiny("llama") / "config.json", model / "config.json"), Variant()
    (engine / "streaming" / "linear.py").write_text("scale = 1")
    monkeypatch.setattr(conditions, "_ENGINE", engine)
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    CheckRecord(open_source(model), Device(), variant).write(PASSED)
    assert CheckRecord(open_source(model), Device(), variant).read() == PASSED

    if change == "config":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "gelu"}))
    elif change == "variant":
        variant = replace(variant, matmul="onednn")
    elif change == "engine":
        (engine / "streaming" / "linear.py").write_text("scale = 2")
    elif change == "package":
        (packages / "peft-1.0.dist-info").rename(packages / "peft-1.1.dist-info")
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", "9.0")
    elif change == "processor":
        monkeypatch.setattr(conditions, "cpu_name", lambda: "another")
    elif change == "threads":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    else:
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert CheckRecord(open_source(model), Device(), variant).read() is None


def test_a_gpu_is_checked_every_time(tiny):
    gpu = Device()
    gpu.traits = traits_of("cuda:0")
    record = CheckRecord(open_source(tiny("llama")), gpu, Variant())
    record.write(PASSED)
    assert record.read() is None
