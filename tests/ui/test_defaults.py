"""In Chromium: the page tries what it exports, tells the truth, and leaves nothing lying about."""

import re
import shutil
import stat
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect
from trickletune.engine.places import choose_home
from trickletune.ui.charts import PLOTLY_JS

from benchmarks import lessons
from tests.support.browser import choose_model, open_page, pick, running_app
from tests.support.commands import COMMAND, EXACT, ROOT, events, started, write_jsonl
from tests.support.data import exchange
from tests.support.overfitting import train_until_it_overfits
from tests.support.slow_tier import PRODUCT, READERS

pytestmark = pytest.mark.slow(inputs=(*PRODUCT, "benchmarks/lessons.py"), ignores=READERS)
WEIGHTS = "adapter_model.safetensors"


def downloaded_weights(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    with zipfile.ZipFile(download.value.path()) as archive:
        return archive.read(WEIGHTS)


def test_try_export_and_both_zips_mean_the_same_checkpoint_and_never_an_old_one(chat_model, tmp_path, gate):
    runs = tmp_path / "home" / "runs"
    run, _ = train_until_it_overfits(chat_model, runs / '<a href="x">link', "--system-prompt", "The code is <b>7731")
    best = min(events(run.folder, "eval")[1:], key=lambda event: event["loss"])["step"]
    weights, words = (run.checkpoints.folder(best) / WEIGHTS).read_bytes(), f"update {best} of 120"
    with running_app() as (address, _), open_page(address) as page:
        page.get_by_role("tab", name="Train").click()
        expect(page.locator("#status")).to_contain_text(f"The result is {words}")
        assert not list(tmp_path.rglob("*.zip"))
        assert downloaded_weights(page, "Download the adapter") == weights
        page.get_by_role("button", name="Past runs").click()
        pick(page, "Also draw on the chart", run.folder.name)
        expect(page.locator("#loss-chart .legend")).to_contain_text(run.folder.name)
        expect(page.locator("#loss-chart .legend a")).to_have_count(0)

        page.get_by_role("tab", name="Try").click()
        expect(page.locator("#try-status")).to_contain_text("Before and after")
        assert words in page.get_by_label("Checkpoint").input_value()
        page.get_by_role("radio", name="Adapter").check()
        page.get_by_role("button", name="Export", exact=True).click()
        expect(page.locator("#export-status")).to_contain_text(f"It holds {words}")
        assert downloaded_weights(page, "Download it as a zip") == weights
        page.get_by_role("button", name="Upload this export").click()
        expect(page.locator("#published")).to_contain_text("The code is <b>7731")
        pick(page, "Checkpoint", "Try and export update 120")
        expect(page.get_by_role("button", name="Download it as a zip")).to_be_hidden()
        assert len(list(tmp_path.rglob("*.zip"))) == 1


def test_an_export_is_no_longer_offered_once_its_run_has_trained_on(chat_model, questions, tmp_path, gate):
    run = tmp_path / "home" / "runs" / "first"
    gate.close_after_update(3)
    with started("train", "--model", chat_model, "--data", questions, "--out", run, "--steps", 8, *EXACT) as training:
        gate.wait_until_reached()
        (run / "stop").touch()
        training.wait()
    gate.open()
    with running_app() as (address, _), open_page(address) as page:
        page.get_by_role("tab", name="Try").click()
        expect(page.locator("#try-status")).to_contain_text("Before and after")
        page.get_by_role("radio", name="Adapter").check()
        page.get_by_role("button", name="Export", exact=True).click()
        expect(page.get_by_role("button", name="Download it as a zip")).to_be_visible()
        page.get_by_role("tab", name="Train").click()
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#status")).to_contain_text("The result is update 8")
        page.get_by_role("tab", name="Try").click()
        expect(page.get_by_label("Checkpoint")).to_have_value("Try and export update 8, the run's last")
        expect(page.get_by_role("button", name="Download it as a zip")).to_be_hidden()
        expect(page.get_by_role("button", name="Upload this export")).to_be_hidden()


def test_facts_are_learned_and_judged_by_recall_and_nothing_goes_to_the_temporary_folder(chat_model, tmp_path):
    data = write_jsonl(tmp_path / "facts.jsonl", [exchange(*pair) for pair in lessons.facts(12).taught])
    (temporary := tmp_path / "temporary").mkdir()
    (left_behind := tmp_path / "home" / "in-transit" / "old.zip").parent.mkdir(parents=True)
    left_behind.touch()
    with running_app(environment={"TMPDIR": str(temporary)}) as (address, _), open_page(address) as page:
        page.get_by_role("tab", name="Estimate").click()
        choose_model(page, chat_model)
        expect(page.locator("#estimate")).to_contain_text("All 3 of")
        page.get_by_role("tab", name="Data").click()
        page.locator("#upload input[type=file]").set_input_files(data)
        expect(page.locator("#data")).to_contain_text("Examples learned: 12. None is kept aside")
        page.get_by_role("tab", name="Train").click()
        page.get_by_role("button", name="Start training").click()
        expect(page.locator("#status .verdict.info")).to_contain_text("Asked 12 of the questions that it was taught")
        downloaded_weights(page, "Download the adapter")
        page.get_by_role("tab", name="Try").click()
        expect(page.locator("#try-status")).to_contain_text("how it starts to answer what it was taught")
    assert not [path for path in temporary.rglob("*") if path.is_file()]
    assert [path.parent.parent.name for path in (tmp_path / "home").rglob("facts.jsonl")] == ["added"]
    assert (left_behind.exists(), stat.S_IMODE(left_behind.parent.stat().st_mode)) == (False, 0o700)


def test_a_typed_id_wins_and_a_missing_drive_is_not_ready(tmp_path):
    (tmp_path / "drive").mkdir()
    drive = choose_home(str(tmp_path / "drive"))
    with running_app(environment={"HF_HUB_OFFLINE": "1"}) as (address, _), open_page(address) as page:
        page.get_by_role("tab", name="Estimate").click()
        choose_model(page, "Qwen/Qwen2.5-7B")
        page.get_by_role("button", name="Save, load or copy").click()
        expect(page.locator("textarea:disabled").last).to_have_value(re.compile(r"model='Qwen/Qwen2\.5-7B',"))
        shutil.rmtree(drive)
        page.get_by_role("tab", name="Train").click()
        expect(page.locator("#plan .verdict.bad")).to_contain_text("Connect its drive")


def test_the_public_estimator_names_no_folder_of_its_host():
    with running_app((*COMMAND, "--no-browser", "--estimator-only")) as (address, _), open_page(address) as page:
        expect(page.locator("#memory-chart .bars .point").first).to_be_visible()
        for route in ("", "config"):
            with urlopen(address + route) as response:
                served = response.read().decode()
            assert not [folder for folder in (PLOTLY_JS.parents[2], ROOT, Path.home()) if f"{folder}/" in served]
