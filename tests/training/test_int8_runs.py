"""Runs in int8: the gradient check, what it decides, and resuming."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.rates import TYPICAL
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.planner import Planner
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.training import int8_check
from trickletune.engine.training.checkpoints import Int8Choice
from trickletune.engine.training.replica import Replica
from trickletune.engine.units import GIB
from trickletune.engine.weights.int8 import Int8Matrix
from trickletune.engine.workers.measuring import measure
from trickletune.engine.workers.training import _in_earlier_format

from tests.support.commands import events, trickletune
from tests.support.exports import save_chat_model
from tests.support.ggufs import gguf_contents, in_types, write_gguf
from tests.support.observer import Recorder, trainer
from tests.support.outliers import with_outlier

UNMEASURED = [f"model.layers.0.self_attn.{name}_proj" for name in "kqv"]  # they have no backward product
SENSITIVE = UNMEASURED + [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up")]


def trained(folder, scratch, **values):
    scratch.mkdir(exist_ok=True)
    model, recorder = StreamedModel(folder, Layout(), Device(), AdapterSpec(rank=4)), Recorder()
    run, _ = trainer(model, scratch, recorder, **{"dtype": "int8", "holdout": 0} | values)
    run.train()
    return run, model, recorder


def test_a_sound_model_passes_and_learns_as_the_exact_run_does(tiny, tmp_path):
    run, model, recorder = trained(tiny("llama"), tmp_path / "int8")
    _, _, exact = trained(tiny("llama"), tmp_path / "exact", dtype="fp32")
    assert run.state.int8.exact_layers == ()
    assert isinstance(model.head.pieces[0], Int8Matrix)
    assert "passed its check" in recorder.of("note", "message")[0]
    for field, tolerance in (("loss", 0.01), ("grad_norm", 0.05)):  # so the check's gradient was not left behind
        assert recorder.of("step", field) == pytest.approx(exact.of("step", field), rel=tolerance)
        assert recorder.of("step", field) != exact.of("step", field)


def test_the_layers_that_spoil_the_gradient_are_kept_exact(tiny, tmp_path):
    run, model, recorder = trained(with_outlier(tiny("llama"), tmp_path / "model", [1]), tmp_path / "run")
    assert sorted(run.state.int8.exact_layers) == SENSITIVE
    mlp = model.blocks[1].mlp
    assert [isinstance(each.forward.matrix, Int8Matrix) for each in (mlp.up_proj, mlp.down_proj)] == [False, True]
    assert "5 of its layers, the most sensitive, stay in fp32" in recorder.of("note", "message")[0]


def test_a_model_that_int8_does_not_suit_trains_exactly_and_says_so(tiny, tmp_path):
    folder = with_outlier(tiny("llama"), tmp_path / "model", [0, 1, 2])
    run, _, recorder = trained(folder, tmp_path / "int8")
    _, _, exact = trained(folder, tmp_path / "exact", dtype="fp32")
    assert run.state.int8.exact_layers is None
    assert "so the run computes in fp32" in recorder.of("note", "message")[0]
    assert recorder.of("step", "loss") == exact.of("step", "loss")


def test_a_device_without_a_kernel_trains_exactly_and_makes_no_copy(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_check, "integer_kernel", lambda device: None)
    _, model, recorder = trained(tiny("llama"), tmp_path / "run")
    assert model.int8 is None
    assert "no fast and exact products in int8" in recorder.of("note", "message")[0]
    assert not (tmp_path / "home" / "int8").exists()


@pytest.mark.parametrize("damage", ["deleted", "one file deleted", "zeroed"])
def test_a_resumed_run_keeps_its_layers_and_ends_with_the_same_bytes(chat_model, questions, tmp_path, damage):
    model, run = with_outlier(chat_model, tmp_path / "model", [1]), tmp_path / "run"
    common = "--model", model, "--data", questions, "--dtype", "int8", "--steps", 4, "--batch", 2, "--save-every", 2
    trickletune("train", *common, "--eval-every", 2, "--dropout", 0.1, "--out", run)
    unbroken = (run / "adapter" / "adapter_model.safetensors").read_bytes()
    choice = json.loads((run / "checkpoints" / "step-00000002" / "state.json").read_text())["state"]["int8"]
    assert (Run(run).settings.dtype, sorted(choice["exact_layers"])) == ("int8", SENSITIVE)

    for lost in (run / "checkpoints" / "step-00000004", run / "adapter"):
        shutil.rmtree(lost)
    (copy,) = (tmp_path / "home" / "int8").glob("*/int8.safetensors")
    if damage == "deleted":
        shutil.rmtree(copy.parent)
    elif damage == "one file deleted":
        copy.unlink()
    else:
        copy.write_bytes(copy.read_bytes()[:-20_000] + bytes(20_000))
    trickletune("resume", run)
    assert (run / "adapter" / "adapter_model.safetensors").read_bytes() == unbroken
    assert sum("passed its check" in note["message"] for note in events(run, "note")) == 1
    trickletune("chat", run, "--prompt", "Hello", "--max-new-tokens", 2)


@pytest.mark.slow
def test_two_processes_both_compute_in_int8(chat_model, questions, tmp_path):
    def losses(name, *more):
        common = "--model", chat_model, "--data", questions, "--steps", 1, "--batch", 4, "--device", "cpu"
        trickletune("train", *common, *more, "--out", tmp_path / name)
        return events(tmp_path / name, "step")[0]["loss"]

    alone, exact = losses("alone", "--dtype", "int8"), losses("exact")
    assert abs(losses("two", "--dtype", "int8", "--processes", 2) - alone) < abs(exact - alone) / 10


@pytest.mark.parametrize(
    ("device", "began_in", "dtypes", "said"),
    [
        ("cuda", "fp32", ("int8", "fp32"), ""),
        ("cuda", "bf16", ("int8", "fp32"), "The run began in bf16, which It lacks"),
        ("mps", "fp32", ("fp32", "fp32"), "It has no products in int8"),
    ],
)
def test_a_run_goes_on_with_what_another_device_has(tiny, device, began_in, dtypes, said):
    there, recorder = replace(target(None, device), fast_dtype="fp16"), Recorder()
    planner = Planner(Settings(model="m", dtype="int8"), load_shape(str(tiny("llama"))), there)
    plan = _in_earlier_format(planner, planner.settings, Int8Choice(began_in, ()), recorder).require_fit()
    assert (plan.settings.dtype, plan.layout.dtype) == dtypes
    assert [note[: len(said)] for note in recorder.of("note", "message")] == ([said] if said else [])


def test_a_plain_loop_can_be_estimated_for_settings_that_ask_for_the_fastest(chat_model):
    trickletune("estimate", "--model", chat_model, "--dtype", "fastest", "--stack", "peft")


def target(int8_gain, device="cpu"):
    rates = replace(TYPICAL[device], source="speed test", int8_gain=int8_gain)
    return Target(device, "It", 16 * GIB, 16 * GIB, "fp32", 0, rates=rates)


def plan(int8_gain=2.0, model="HuggingFaceTB/SmolLM2-1.7B-Instruct", device="cpu", **values):
    settings = Settings(model=model, **{"dtype": "fastest", "seq_len": 256} | values)
    return Planner(settings, load_shape(model), target(int8_gain, device), np.full(100, 256)).plan()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ({}, "int8"),
        ({"int8_gain": 1.3}, "int8"),
        ({"int8_gain": 1.29}, "auto"),
        ({"int8_gain": None}, "auto"),
        ({"dtype": "auto"}, "auto"),
        ({"method": "qlora"}, "auto"),
        ({"method": "elevator"}, "auto"),
        ({"method": "qlora", "dtype": "int8", "int8_gain": None}, "int8"),
    ],
)
def test_fastest_is_int8_only_where_that_gains_and_needs_no_larger_copy(values, dtype):
    assert plan(**values).settings.dtype == dtype


def test_fastest_stays_exact_where_only_that_fits():
    least = plan(dtype="auto", memory_gib=0.01).peak_gib + 0.001
    assert {"dtype": "auto"} in plan(dtype="int8", memory_gib=least).remedies
    assert (plan(memory_gib=least).fits, plan(memory_gib=least).settings.dtype) == (True, "auto")


def test_the_plan_names_the_copy_and_keeps_its_own_speed_correction():
    integer, exact = plan(), plan(dtype="auto")
    assert "Faster arithmetic (int8) keeps a 3.2 GiB copy of the model on the disk." in integer.notes
    assert (integer.kind_of_work, exact.kind_of_work) == ("train int8", "train lora")
    assert 1.4 < integer.tokens_per_s / exact.tokens_per_s < 2


def test_the_time_includes_the_check():
    integer, exact = (plan(dtype=dtype, steps=1, batch=2, holdout=0) for dtype in ("int8", "auto"))
    assert integer.tokens_per_s > exact.tokens_per_s
    assert integer.seconds > exact.seconds


def test_a_gguf_has_a_speed_correction_of_its_own_and_int8_only_when_asked(tmp_path):
    folder = save_chat_model(tmp_path / "folder", hidden_size=1024, intermediate_size=2048, num_hidden_layers=2)
    metadata, tensors = gguf_contents(folder)
    model = str(write_gguf(tmp_path / "model.gguf", metadata, in_types(tensors, ["Q8_0"])))
    kinds = [plan(model=model, seq_len=64, dtype=dtype).kind_of_work for dtype in ("fastest", "int8")]
    assert kinds == ["train lora gguf", "train int8"]
    assert plan(model=str(folder), seq_len=64).kind_of_work == "train int8"


def test_measuring_measures_int8(chat_model, questions, monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.imports.prepare_for_torch", lambda: None)
    monkeypatch.setattr("trickletune.engine.hardware.heap.reuse_freed", lambda reuse: None)
    used, real = {}, Replica.accumulate

    def accumulate(self, samples, key, scale):
        metrics = real(self, samples, key, scale)
        used[key] = self.model.int8 is not None
        return metrics

    monkeypatch.setattr(Replica, "accumulate", accumulate)
    assert measure(lambda latest: None, Settings(model=str(chat_model), data=str(questions), dtype="int8")).tokens_per_s
    assert used["measuring"]


@pytest.mark.parametrize(
    ("values", "message"),
    [({"method": "full"}, "the method full trains them. Turn it off"), ({"device": "mps"}, "has no faster arithmetic")],
)
def test_int8_is_refused_where_it_cannot_work(values, message):
    with pytest.raises(UserError, match=message):
        plan(dtype="int8", **values)
