"""The Train tab in Chromium, on runs whose files have been moved or damaged."""

import shutil

import pytest
from playwright.sync_api import expect
from trickletune.engine.runs.folder import Run

from tests.support.browser import first_project, open_page, running_app, type_in
from tests.support.release import copy_release
from tests.support.slow_tier import PLANNER, PRODUCT, READERS, TRAINER

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS)


def test_a_run_whose_model_has_moved_is_resumed_from_the_page(tmp_path):
    stored = copy_release(tmp_path.resolve() / "stored")
    run = Run(shutil.copytree(stored / "runs" / "qlora-paused", tmp_path / "home" / "runs" / "paused"))
    moved = (stored / "tiny-instruct").rename(tmp_path / "moved")
    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        expect(page.locator("#moved-model")).to_contain_text(f"no longer in {stored / 'tiny-instruct'}")
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#answer")).to_contain_text("give its new place")

        for folder, answer in ((stored, "has no config.json"), (moved, "It is the same model")):
            type_in(page.get_by_placeholder("Its full path"), str(folder))
            page.get_by_role("button", name="Use this model").click()
            expect(page.locator("#answer")).to_contain_text(answer)
        expect(page.get_by_role("button", name="Use this model")).to_be_hidden()

        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#status")).to_contain_text("Finished")
        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
    assert run.is_finished


def test_a_damaged_run_opens_with_its_adapter_rebuilt_and_names_what_is_beyond_repair(tmp_path):
    stored = copy_release(tmp_path.resolve() / "stored")
    run = Run(shutil.copytree(stored / "runs" / "lora-finished", tmp_path / "home" / "runs" / "finished"))
    (run.adapter / "adapter_model.safetensors").write_bytes(b"")
    shutil.rmtree(run.data_folder)
    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        expect(page.locator("#notes")).to_contain_text("The adapter was rebuilt from the checkpoint of update 12.")
        page.get_by_role("button", name="Train more").click()
        expect(page.locator("#answer")).to_contain_text("tokenised examples")
        page.get_by_role("tab", name="Try").click()
        expect(page.locator("#try-status")).to_contain_text("tokenised examples")
    assert list(run.folder.parent.iterdir()) == [run.folder]
