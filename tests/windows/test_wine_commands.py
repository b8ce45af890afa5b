"""The commands on Windows' own Python and torch, under Wine, checked against the same commands on Linux."""

import functools
import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from trickletune.engine.runs.folder import Run

from tests.support.commands import EXACT, as_flags, events, started, trickletune
from tests.support.ggufs import gguf_contents, in_types, write_gguf
from tests.support.shelves import put_in_ollama
from tests.support.slow_tier import ENGINE
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.slow(inputs=(*ENGINE, "tests/windows/conftest.py", "scripts/installed_layout.py")),
    pytest.mark.xdist_group("wine"),
]

STEPS = 16
SETTINGS = {"steps": STEPS, "batch": 4, "save_every": 2, "eval_every": 8, "device": "cpu", "window": 1}
METHODS = {
    "lora": {"rank": 8, "lr": 0.01},
    "qlora": {"rank": 8, "lr": 0.01},
    "elevator": {"elevator_blocks": 1, "sweeps": 2, "lr": 0.003},
}
ROUNDING = {"rel": 2e-3, "abs": 1e-4}  # the two builds of torch add numbers up in different orders


def training(method, model, data, run):
    flags = as_flags(SETTINGS | METHODS[method])
    return ("train", "--model", model, "--data", data, "--out", run, "--method", method, *EXACT, *flags)


def losses(run):
    assert [event["step"] for event in events(run, "step")] == list(range(1, STEPS + 1))
    return [event["loss"] for kind in ("step", "eval") for event in events(run, kind)]


def weights(run):
    [file] = Run(run).tuned_weights.glob("*.safetensors")
    return file.read_bytes()


def hold_after(update, gate, process):
    def is_held():
        assert process.poll() is None, process.printed()
        return gate.is_reached()

    wait_until(is_held, f"update {update}")


def pause_after(update, gate, command, run):
    gate.close_after_update(update)
    with command as process:
        hold_after(update, gate, process)
        Run(run).request("pause")
        assert process.wait() == 130, process.printed()
    gate.open()
    assert (len(events(run, "paused")), Run(run).is_finished) == (1, False)


@pytest.fixture(scope="module")
def on_windows(windows, model, data):
    """Give a function that returns a method's uninterrupted run."""

    @functools.cache
    def run(method):
        windows.trickletune(*training(method, model, data, windows.documents / f"{method} entier"))
        return windows.documents / f"{method} entier"

    return run


@pytest.fixture(scope="module")
def on_linux(model, data, tmp_path_factory):
    @functools.cache
    def run(method):
        folder = tmp_path_factory.mktemp(method)
        trickletune(*training(method, model, data, folder))
        return folder

    return run


@pytest.fixture(scope="module")
def paused_runs():
    """The runs that have been paused on Windows so far. Each start of torch under Wine takes many seconds."""
    return {}


@pytest.fixture
def paused_on_windows(windows, model, data, paused_runs, gate, method):
    """Return a paused run, for the test to copy."""
    if method not in paused_runs:
        run = windows.documents / f"{method} en pause"
        pause_after(5, gate, windows.started(*training(method, model, data, run)), run)
        paused_runs[method] = run
    return paused_runs[method]


def test_data_is_read_as_on_linux(windows):
    table = windows.documents / "Café crème.csv"
    table.write_bytes('question;answer\r\nOù est Zoë ?;"À la mer,\r\nprès du phare"\r\n'.encode("cp1252"))
    text = windows.documents / "日記.txt"
    text.write_text("灯台は海のそばにある。\n", encoding="utf-8")
    printed = windows.trickletune("data", table, text).stdout
    assert "près du phare" in printed
    assert "灯台" in printed
    assert printed == trickletune("data", table, text).stdout


@pytest.mark.parametrize("method", METHODS)
def test_losses_agree_with_linux(on_windows, on_linux, method):
    expected = losses(on_linux(method))
    assert losses(on_windows(method)) == pytest.approx(expected, **ROUNDING)
    assert events(on_windows(method), "plan")[0]["layout"]["resident"] == 1, "the other blocks are to be streamed"
    assert expected[STEPS - 1] < 0.8 * expected[0]


@pytest.mark.parametrize("method", ["lora", "elevator"])
def test_a_pause_and_a_kill_change_nothing(windows, paused_on_windows, on_windows, gate, method):
    run = shutil.copytree(paused_on_windows, windows.documents / f"{method} interrompu")
    gate.close_before_writing("*/.step-00000010.draft/*state.json*")
    with windows.started("resume", run) as process:
        hold_after(10, gate, process)
        if method == "lora":
            assert "being trained right now" in windows.trickletune("resume", run, status=2).stderr
    for output in process.outputs:  # the launcher was killed, and the pipes close when its child has gone too
        output.join()
    assert list(run.glob("checkpoints/.*.draft"))
    windows.trickletune("resume", run)
    assert losses(run) == losses(on_windows(method))
    assert weights(run) == weights(on_windows(method))
    assert not list(run.rglob(".*"))


def finish_after_a_move(command, folder, expected):
    """Resume the run in `folder` with the model that lies beside it, and check it against an uninterrupted run."""
    run, model = folder / "run", folder / "petit modèle"
    assert "--model FOLDER" in command("resume", run, status=2).stderr
    command("resume", run, "--model", model)
    assert losses(run) == pytest.approx(losses(expected), **ROUNDING)
    assert Run(run).is_finished
    if adapter := Run(run).adapter:  # which must not give away the path on either computer
        assert json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"] == model.name


@pytest.mark.parametrize("method", ["lora", "elevator"])
def test_a_run_paused_on_windows_resumes_on_linux(paused_on_windows, model, on_linux, tmp_path, method):
    assert Run(paused_on_windows).settings.model.startswith("C:\\users\\")
    shutil.copytree(paused_on_windows, tmp_path / "run")
    shutil.copytree(model, tmp_path / model.name)
    finish_after_a_move(trickletune, tmp_path, on_linux(method))


@pytest.mark.parametrize("method", ["lora", "elevator"])
def test_a_run_paused_on_linux_resumes_on_windows(windows, model, data, on_linux, gate, tmp_path, method):
    stick = tmp_path / f"clé USB {method}"
    model, data = shutil.copytree(model, stick / model.name), shutil.copy(data, stick)
    pause_after(5, gate, started(*training(method, model, data, stick / "run")), stick / "run")
    moved = shutil.move(stick, windows.documents / stick.name)  # Wine could otherwise still follow the Linux paths
    finish_after_a_move(windows.trickletune, moved, on_linux(method))


def test_a_quantised_model_in_ollama_trains_as_on_linux(windows, model, data, tmp_path):
    """Windows has its own build of ggml, and its own place for Ollama's store."""
    metadata, tensors = gguf_contents(model)
    file = write_gguf(tmp_path / "model.gguf", metadata, in_types(tensors, ["Q4_0", "Q5_1", "IQ4_NL"]))
    put_in_ollama(windows.computer.home / ".ollama" / "models", "petit:1b", model=file)
    run = windows.documents / "sur Ollama"
    windows.trickletune(*training("lora", "ollama:petit:1b", data, run), TRICKLETUNE_USER_FOLDER=None)
    trickletune(*training("lora", file, data, tmp_path / "run"))
    assert losses(run) == pytest.approx(losses(tmp_path / "run"), **ROUNDING)


def test_chat_replies_as_on_linux(windows, on_windows, on_linux):
    asking = ("--prompt", "What is number 99?", "--max-new-tokens", 8)
    reply = windows.trickletune("chat", on_windows("lora"), *asking).stdout
    assert reply.strip()
    assert reply == trickletune("chat", on_linux("lora"), *asking).stdout
    lines = "What is number 99?\r\n/new\r\n" * 2
    assert windows.trickletune("chat", on_windows("lora"), *asking[2:], typed=lines).stdout == reply * 2


def tensors_in(folder):
    found = {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}
    return found | {each.name: each.data for file in folder.glob("*.gguf") for each in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("format", ["adapter", "merged", "gguf"])
def test_exports_equal_linuxs(windows, model, on_windows, tmp_path, format):
    ours, expected = windows.documents / format / "prêt à servir", tmp_path / "prêt à servir"
    windows.trickletune("export", on_windows("lora"), "--format", format, "--out", ours)
    copy = shutil.copytree(on_windows("lora"), tmp_path / "run")
    trickletune("resume", copy, "--model", model)
    trickletune("export", copy, "--format", format, "--out", expected)

    assert list(ours.parent.iterdir()) == [ours]
    assert sorted(path.name for path in ours.iterdir()) == sorted(path.name for path in expected.iterdir())
    tensors, expected_tensors = tensors_in(ours), tensors_in(expected)
    assert tensors
    assert tensors.keys() == expected_tensors.keys()
    for name, values in expected_tensors.items():
        np.testing.assert_allclose(tensors[name], values, rtol=2e-3, atol=1e-6, err_msg=name)
    for path in expected.iterdir():
        if path.suffix not in (".safetensors", ".gguf"):
            assert (ours / path.name).read_bytes() == path.read_bytes(), path.name
