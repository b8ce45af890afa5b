"""examples/colab.ipynb and `trickletune.launch()`, on stand-ins for Colab and Kaggle."""

import importlib.metadata
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect
from trickletune.engine.runs.folder import Run

from tests.support.browser import (
    chart_points,
    choose_model,
    click,
    drop_file,
    leave_by,
    open_page,
    open_tab,
    set_advanced,
    wait_for_points,
)
from tests.support.commands import assume_speed_tested, events, trickletune
from tests.support.exports import save_chat_model
from tests.support.hosted import colab, kaggle
from tests.support.hub import stub_hub
from tests.support.installs import copy_checkout
from tests.support.slow_tier import CHAT, PLANNER, PRODUCT, READERS, TRAINER

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Colab and Kaggle run Linux"),
    pytest.mark.slow(
        inputs=(*PRODUCT, "examples/colab.ipynb", "scripts/notebook_workspace.py"),
        ignores=TRAINER + PLANNER + READERS + CHAT,
    ),
]


@pytest.fixture
def release_zip(tmp_path):
    copy_checkout(tmp_path / "download" / "trickletune-main")
    return Path(shutil.make_archive(tmp_path / "Trickletune (1)", "zip", tmp_path / "download"))


def download_adapter(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the adapter").click()
    return zipfile.ZipFile(download.value.path()).namelist()


@pytest.mark.timeout(1200)
def test_a_run_on_colab_survives_a_disconnect(chat_model, release_zip, tmp_path, monkeypatch, gate):
    files = {path.name: path.read_bytes() for path in chat_model.iterdir()}
    with (
        stub_hub({"org/tiny": files}, monkeypatch, tmp_path / "unused") as hub,
        colab(tmp_path / "colab", monkeypatch) as machine,
    ):
        monkeypatch.setenv("STUB_UPLOAD", str(release_zip))
        gate.close_after_update(9)
        machine.start(*machine.cells("set-up", "app"))
        assert machine.framed_address() == machine.address
        with open_page(machine.address) as page:
            leave_by(page, page.get_by_role("button", name="A ship's captain"))
            open_tab(page, "Estimate")
            choose_model(page, "org/tiny")
            expect(page.locator("#estimate")).to_contain_text("All 3 of")
            click(page, "Next: train")
            set_advanced(page, steps=12, keep_every=4)
            page.get_by_role("button", name="Start training").click()
            wait_for_points(page, 9)
            seen = chart_points(page)

        [packages] = machine.local.glob("environment/lib/*/site-packages")
        installed = {package.name for package in importlib.metadata.distributions(path=[str(packages)])}
        assert ({"gradio", "trickletune"} <= installed, "torch" in installed) == (True, False)
        machine.disconnect()

        kept = machine.drive / "MyDrive" / "Trickletune"
        [run] = (kept / "runs").iterdir()
        assert {path.name for path in kept.iterdir()} == {"trickletune.zip", "runs", "exports", "added", "projects"}
        assert not [path for path in kept.rglob("*") if path.is_symlink() or path.name == "model.safetensors"]
        assert {path.stat().st_nlink for path in kept.rglob("*") if path.is_file()} == {1}
        (Run(run).checkpoints.folder(8) / "optimizer.safetensors").unlink()  # Drive had not received it yet

        monkeypatch.delenv("STUB_UPLOAD")
        machine.borrow_test_libraries(monkeypatch)
        gate.open()
        hub.requests.clear()
        machine.start(*machine.cells("set-up", "app", "without-the-app", "finish"))
        with open_page(machine.framed_address()) as page:
            leave_by(page, page.get_by_role("link", name="A ship's captain"))
            expect(page.locator("#status")).to_contain_text("Training was interrupted")
            page.get_by_role("button", name="Resume").click()
            assert "adapter_model.safetensors" in download_adapter(page)
            assert len(chart_points(page)) == 12
            assert chart_points(page)[:9] == pytest.approx(seen, rel=0.02)
            page.get_by_role("button", name="Quit").click()
            expect(page.get_by_text("Trickletune has closed.")).to_be_visible()
        assert "Drive was flushed." in machine.wait()
        assert (machine.error, Run(run).is_finished) == (None, True)
        assert [verb for verb, path in hub.requests if path.endswith("model.safetensors")].count("GET") == 1


def test_the_notebook_trains_and_exports_on_kaggle_without_the_app(questions, tmp_path, monkeypatch):
    model = save_chat_model(tmp_path / "model")
    with kaggle(tmp_path / "kaggle", monkeypatch) as machine:
        assert "Upload Trickletune's ZIP as a dataset" in machine.run(*machine.cells("set-up"))
        copy_checkout(machine.kaggle / "input" / "my-dataset" / "trickletune-main")
        kept = machine.kaggle / "working" / "Trickletune"
        shutil.copy(questions, kept / "my examples.jsonl")
        machine.borrow_test_libraries(monkeypatch)
        shown = machine.run(
            *machine.cells("set-up", "without-the-app", ACTION="train", MODEL=str(model), DATA="my examples.jsonl"),
            *machine.cells("without-the-app", ACTION="resume the last run"),
            *machine.cells("without-the-app", "finish", ACTION="export as GGUF"),
        )
        assert machine.error is None, shown
        [run] = (kept / "runs").iterdir()
        assert Run(run).is_finished
        assert len(list(kept.glob("exports/*/*.gguf"))) == 1
        shown = machine.run(*machine.cells("set-up", "without-the-app", ACTION="train", DATA="absent.jsonl"))
        assert ("Installing" in shown, shown.endswith("type that file's name as DATA.")) == (False, True)


def test_a_wrong_zip_and_an_old_torch_are_explained(release_zip, tmp_path, monkeypatch):
    with colab(tmp_path / "colab", monkeypatch) as machine:
        monkeypatch.setenv("STUB_UPLOAD", __file__)
        assert machine.run(*machine.cells("set-up")).endswith("Tick UPLOAD_A_NEW_ZIP, and run this step again.")
        assert list(machine.drive.rglob("*.zip")) == []

        (old := tmp_path / "old" / "torch-2.5.1+cu124.dist-info").mkdir(parents=True)
        (old / "METADATA").write_text("Name: torch\nVersion: 2.5.1+cu124\n")
        (old / "RECORD").write_text("torch/__init__.py,,\n")
        monkeypatch.setenv("PYTHONPATH", str(old.parent))
        shown = machine.run(*machine.cells("set-up", ZIP_ADDRESS=release_zip.as_uri()))
        assert shown.startswith("This machine has PyTorch 2.5.1+cu124, and Trickletune needs")
        assert not (machine.local / "environment").exists()


def test_launch_works_below_kaggles_path_prefix(chat_model, questions, tmp_path, monkeypatch):
    assume_speed_tested()
    trickletune("train", "--model", chat_model, "--data", questions, "--steps", 3)
    [run] = (tmp_path / "home" / "runs").iterdir()
    with kaggle(tmp_path / "kaggle", monkeypatch) as machine:
        machine.start("import time, trickletune; trickletune.launch()", "time.sleep(600)")
        assert machine.framed_address() == machine.address
        with open_page(machine.address) as page:
            leave_by(page, page.get_by_role("link", name="First project"))
            open_tab(page, "Data")
            drop_file(page, shutil.copy(questions, tmp_path / "dropped.jsonl"))
            expect(page.locator("#context")).to_contain_text("dropped.jsonl")
            expect(page.locator("#data")).to_contain_text("40 of 40 rows are used. 20 duplicate")
            page.get_by_role("tab", name="Train").click()
            page.get_by_role("button", name="Open Run of").click()
            wait_for_points(page, len(events(run, "step")))
            assert "adapter_model.safetensors" in download_adapter(page)
