"""The destination, the adapter and its card, and the command."""

import os
import shutil
import signal
import subprocess
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import ModelCard
from peft import PeftModel
from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.export import ollama
from trickletune.engine.export.destination import atomic_export
from trickletune.engine.export.exporting import export
from trickletune.engine.export.request import Request, plain_name
from trickletune.engine.hardware import ollama_server
from trickletune.engine.places import exports_folder
from trickletune.engine.projects.storage import stored_things
from trickletune.engine.runs.fingerprint import pin_model
from trickletune.engine.tasks import no_progress

from tests.support.commands import COMMAND, trickletune
from tests.support.exports import export_here, save_chat_model, untrained_run
from tests.support.models import stock_base
from trickletune import Settings, TrainingJob

SYSTEM = "Be ```brief```.\n# Not a heading"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, questions):
    folder = tmp_path_factory.mktemp("private place")
    model = save_chat_model(folder / "tiny instruct \u00e9")
    (model / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRICKLETUNE_HOME", str(folder / "home"))
        flags = {"steps": 4, "save_every": 2, "eval_every": 2, "system_prompt": SYSTEM, "device": "cpu"}
        return TrainingJob(Settings(model=str(model), data=str(questions), out=str(folder / "run"), **flags)).train()


@pytest.fixture
def desktop(tmp_path):
    """Make an empty folder to export into, which unlike `tmp_path` does not hold the app folder."""
    (folder := tmp_path / "desktop").mkdir()
    return folder


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_adapter_loads_and_has_a_card_but_no_private_path(trained, tmp_path):
    before = everything_in(trained.folder.parent)
    exported = trained.export("adapter", tmp_path / "new" / "out")
    assert exported.size == sum(path.stat().st_size for path in exported.path.iterdir())
    PeftModel.from_pretrained(stock_base(trained.settings.model), exported.path)
    card = ModelCard.load(exported.path / "README.md")
    assert card.data.license == "apache-2.0"
    last = [event for event in trained.events if event["kind"] == "eval"][-1]
    for fact in (
        "`tiny instruct \u00e9`",
        f"update 4 | {last['loss']:.4f}",
        "| rank | 16 |",
        f"````text\n{SYSTEM}\n````",
    ):
        assert fact in card.text
    assert not [path for path in exported.path.iterdir() if b"private place" in path.read_bytes()]
    assert everything_in(trained.folder.parent) == before


def test_an_earlier_checkpoint_as_a_zip(trained, desktop):
    result = trickletune("export", trained.folder, "--format", "adapter", "--step", 2, "--out", "a b.zip", cwd=desktop)
    assert "equal the run's" in result.stdout
    assert [path.name for path in desktop.iterdir()] == ["a b.zip"]
    with zipfile.ZipFile(desktop / "a b.zip") as archive:
        [checkpoint] = trained.folder.glob("checkpoints/*2/adapter_model.safetensors")
        assert archive.read(checkpoint.name) == checkpoint.read_bytes()
        assert b"| Updates | 2 |" in archive.read("README.md")


def test_the_command_writes_a_gguf_into_the_empty_working_directory(trained, tmp_path):
    (out := tmp_path / "My $(model) \u00e9").mkdir()
    result = trickletune("export", trained.folder, "--format", "gguf", "--quant", "Q8_0", "--out", ".", cwd=out)
    assert sorted(path.name for path in out.iterdir()) == ["Modelfile", "README.md", "my-model-e-q8_0.gguf"]
    assert "Writing" in result.stderr
    assert "tensors equal the base model plus its tuning" in result.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": "taken"}, "nothing is ever overwritten"),
        ({"out": "taken/mine.zip"}, "nothing is ever overwritten"),
        ({"out": "model.gguf", "format": "gguf"}, "Give a folder's name"),
        ({"quant": "q8_0"}, "gguf format only"),
        ({"format": "onnx"}, "Choose one of adapter, merged, gguf"),
        ({"step": 3}, "update 3 was not kept. Choose one of the others: 2, 4"),
        ({"run": "taken"}, "is not a run"),
    ],
)
def test_a_mistake_is_explained_and_touches_nothing(trained, tmp_path, change, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "mine.zip").write_text("mine")
    asked, before = {"run": trained.folder, "format": "adapter", "out": "out"} | change, everything_in(tmp_path)
    with pytest.raises(UserError, match=message):
        export(Request(**asked | {name: tmp_path / asked[name] for name in ("run", "out")}))
    assert everything_in(tmp_path) == before


def test_a_damaged_checkpoint_and_a_changed_model_are_refused(trained, tmp_path):
    copy = shutil.copytree(trained.folder, tmp_path / "copy")
    with next(copy.glob("checkpoints/*2/adapter_model.safetensors")).open("ab") as file:
        file.write(b" ")
    with pytest.raises(UserError, match="update 2 is damaged"):
        export(Request(run=copy, format="adapter", out=tmp_path / "out", step=2))
    run = untrained_run(tmp_path / "run", model := save_chat_model(tmp_path / "model"))
    pin_model(run, model, no_progress)
    save_chat_model(model, rms_norm_eps=0.1)
    with pytest.raises(UserError, match="model has changed"):
        export_here(run, "merged", tmp_path / "out")


@pytest.mark.parametrize("format", ["adapter", "merged", "gguf"])
def test_space_is_checked_before_anything_is_written(trained, tmp_path, monkeypatch, format):
    monkeypatch.setattr("trickletune.engine.files.disk_usage", lambda path: (10**9, 1000))
    with pytest.raises(UserError, match=r"needs \d+ MiB of disk space"):
        export_here(trained, format, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_cancelling_while_it_writes_leaves_nothing(trained, tmp_path):
    def cancel(status):
        if status.message == "Reading it back":
            raise Stopped

    (tmp_path / "exports").mkdir()  # apart from the app's folder, where an import leaves its index
    with pytest.raises(Stopped):
        export(Request(run=trained.folder, format="merged", out=tmp_path / "exports" / "new" / "out"), cancel)
    assert not list((tmp_path / "exports").iterdir())


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_ended_command_leaves_no_export_and_the_next_clears_its_draft(trained, desktop, ending):
    with subprocess.Popen(
        [*COMMAND, "export", trained.folder, "--format", "merged", "--out", desktop / "out"]
    ) as process:
        while not list(desktop.glob("*/export")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(getattr(signal, ending))
    assert [path.suffix for path in desktop.iterdir()] == [".draft"] * (ending == "SIGKILL")
    trained.export("adapter", desktop / "out")
    assert [path.name for path in desktop.iterdir()] == ["out"]


def test_what_appears_at_the_destination_meanwhile_is_kept(tmp_path):
    with pytest.raises(UserError, match="already there"), atomic_export(tmp_path / "out", is_file=True) as draft:
        (draft / "ours").write_text("ours")
        (tmp_path / "out").write_text("theirs")
    assert everything_in(tmp_path) == {tmp_path / "out": b"theirs"}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("../../Caf\u00e9: v2\nFROM x", "cafe-v2-from-x"),
        ("\u8239\u9577", "chuanzhang"),
        ("\u0421\u0442\u0430\u0440\u044b\u0439 \u043a\u043e\u0440\u043e\u043b\u044c", "staryy-korol"),
        ("?!", "tuned-model"),
        ("NUL", "nul-model"),
        ("--rm", "rm"),
    ],
)
def test_a_name_stays_a_name(typed, name):
    assert plain_name(typed) == name


@pytest.mark.parametrize(
    ("named", "used"),
    [
        ("", "127.0.0.1:11434"),
        ("0.0.0.0:99", "127.0.0.1:99"),
        ("http://[::1]:7", "[::1]:7"),
        ("big.example:5", "127.0.0.1:11434"),
    ],
)
def test_only_this_computers_ollama_is_used(monkeypatch, named, used):
    monkeypatch.setenv("OLLAMA_HOST", named)
    assert ollama_server.local_address() == f"http://{used}"


def test_without_ollama_it_says_where_to_get_it():
    with pytest.raises(UserError, match="Ollama is not running"):
        ollama.require_new("captain")


def test_an_ollama_that_is_slow_to_answer_is_running(monkeypatch):
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(1.5)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"models": []}')

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        assert ollama_server.is_running()


def test_storage_offers_exports_but_not_the_users_own_folders(trained):
    exported = trained.export("adapter", exports_folder() / "captain")
    (exports_folder() / "mine").mkdir()
    (exports_folder() / "mine" / "README.md").write_text("My notes")
    [thing] = [thing for thing in stored_things() if thing.name.startswith("Export")]
    assert (thing.folder, thing.size) == (exported.path, exported.size)
    thing.delete()
    assert [path.name for path in exports_folder().iterdir()] == ["mine"]
