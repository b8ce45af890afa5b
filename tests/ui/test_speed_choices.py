"""In Chromium: the boxes "Faster arithmetic" and "Keep the computer usable"."""

import pytest
from playwright.sync_api import expect
from trickletune.engine.projects.registry import project_named
from trickletune.engine.runs.folder import past_runs

from tests.support.browser import click, new_project, open_page, open_tab, project_page, reload, running_app, setting
from tests.support.commands import assume_speed_tested
from tests.support.exports import save_chat_model
from tests.support.ggufs import save_gguf
from tests.support.slow_tier import PRODUCT, READERS
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=READERS)
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def box(page):
    return page.get_by_role("checkbox", name="Faster arithmetic")


def test_the_box_is_ticked_where_int8_gains_and_stays_as_the_user_leaves_it():
    assume_speed_tested(int8_gain=2.0)
    query = project_page("train", LARGE, dtype="fastest")
    elevator = project_page("train", LARGE, name="Elevator", dtype="fastest", method="elevator")
    app = running_app(speed_tested=False, environment={"HF_HUB_OFFLINE": "1"})
    with app as (address, _), open_page(address + query) as page:
        expect(box(page)).to_be_checked()
        expect(page.locator("#faster-arithmetic")).to_contain_text("times as fast here. It needs 3.2 GiB of disk space")
        faster = page.locator("#plan").inner_text()
        box(page).click()
        wait_until(lambda: project_named("Test").settings.dtype == "auto", "the choice to be saved")
        expect(page.locator("#plan")).not_to_have_text(faster, use_inner_text=True)
        reload(page)
        expect(page.locator("#faster-arithmetic")).to_contain_text("3.2 GiB")
        expect(box(page)).not_to_be_checked()

        reload(page, address + elevator)
        expect(page.locator("#faster-arithmetic")).to_contain_text("It needs the method LoRA or QLoRA.")
        expect(box(page)).to_be_disabled()

        new_project(page, "Made here")
        assert project_named("Made here").settings.dtype == "fastest"


def test_a_gguf_trains_in_int8_once_the_user_ticks_the_box(questions, tmp_path):
    assume_speed_tested(int8_gain=2.0)
    save_gguf(tmp_path / "model.gguf", save_chat_model(tmp_path / "folder"))
    query = project_page("train", tmp_path / "model.gguf", questions, dtype="fastest", steps=2)
    with running_app(speed_tested=False) as (address, _), open_page(address + query) as page:
        expect(page.locator("#faster-arithmetic")).to_contain_text("of disk space for a copy of the model")
        expect(box(page)).not_to_be_checked()
        box(page).click()
        setting(page, "keep_usable").click()
        wait_until(lambda: project_named("Test").settings.keep_usable, "the choices to be saved")
        click(page, "Start training")
        expect(page.get_by_role("button", name="Download the adapter")).to_be_visible()
        (run,) = past_runs()
        assert (run.settings.dtype, run.settings.keep_usable) == ("int8", True)
        assert "passed its check" in run.events_file.read_text(encoding="utf-8")
        open_tab(page, "Hardware")
        expect(page.get_by_text("2.0 times as fast as in")).to_be_visible()
