"""In Chromium: the page tries what it exports, tells the truth, and leaves nothing lying about."""

import re
import shutil
import stat
from pathlib import Path
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect
from trickletune.engine.places import choose_home
from trickletune.engine.projects.goals import FIRST_MODEL
from trickletune.ui.charts import PLOTLY_JS

from benchmarks import lessons
from tests.support.browser import choose_model, click, drop_file, open_page, project_page, running_app, toggle_advanced
from tests.support.commands import COMMAND, ROOT, write_jsonl
from tests.support.data import exchange
from tests.support.slow_tier import PRODUCT, READERS

pytestmark = pytest.mark.slow(inputs=(*PRODUCT, "benchmarks/lessons.py"), ignores=READERS)


def test_facts_are_learned_and_judged_by_recall_and_nothing_goes_to_the_temporary_folder(chat_model, tmp_path):
    data = write_jsonl(tmp_path / "facts.jsonl", [exchange(*pair) for pair in lessons.facts(12).taught])
    (temporary := tmp_path / "temporary").mkdir()
    (left_behind := tmp_path / "home" / "in-transit" / "old.zip").parent.mkdir(parents=True)
    left_behind.touch()
    query = project_page("data", chat_model)
    with running_app(environment={"TMPDIR": str(temporary)}) as (address, _), open_page(address + query) as page:
        drop_file(page, data)
        expect(page.locator("#data")).to_contain_text("Examples learned: 12. None is kept aside")
        page.get_by_role("tab", name="Train").click()
        page.get_by_role("button", name="Start training").click()
        expect(page.locator("#status .verdict.info")).to_contain_text("Asked 12 of the questions that it was taught")
        with page.expect_download():
            click(page, "Download the adapter")
        page.get_by_role("tab", name="Try").click()
        expect(page.locator("#chat")).to_contain_text("click one that it was taught")
    assert not [path for path in temporary.rglob("*") if path.is_file()]
    assert [path.parent.parent.name for path in (tmp_path / "home").rglob("facts.jsonl")] == ["added"]
    assert (left_behind.exists(), stat.S_IMODE(left_behind.parent.stat().st_mode)) == (False, 0o700)


def test_a_typed_id_wins_and_a_missing_drive_is_not_ready(tmp_path):
    (tmp_path / "drive").mkdir()
    drive = choose_home(str(tmp_path / "drive"))
    query = project_page("estimate", FIRST_MODEL)
    with running_app(environment={"HF_HUB_OFFLINE": "1"}) as (address, _), open_page(address + query) as page:
        choose_model(page, "Qwen/Qwen2.5-7B")
        toggle_advanced(page)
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
