"""The strength on the Export tab, and the score after Add to Ollama, in Chromium."""

import pytest
from playwright.sync_api import expect
from trickletune.engine.files import read_json_object
from trickletune.engine.places import exports_folder

from tests.support.browser import click, expect_in_view, first_project, open_page, open_tab, running_app, type_in
from tests.support.commands import as_flags, trickletune
from tests.support.exports import save_chat_model
from tests.support.ggufs import save_gguf
from tests.support.programs import create_chat_model, ollama
from tests.support.slow_tier import PLANNER, PRODUCT, READERS, TRAINER
from tests.support.sorting import LEARNING, notes, write_csv

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama" / "models"))
    with ollama(tmp_path / "ollama"):
        yield


def test_a_classifier_is_scored_in_ollama_and_exported_at_the_strength_that_was_tried(tmp_path):
    data, run = write_csv(tmp_path / "notes.csv", [("text", "label"), *notes(120)]), tmp_path / "home" / "runs" / "one"
    save_gguf(tmp_path / "base.gguf", save_chat_model(tmp_path / "model"))
    create_chat_model(tmp_path, "base")
    trickletune("train", "--model", "ollama:base", "--data", data, "--out", run, "--alpha", 32, *as_flags(LEARNING))
    trickletune("score", run)
    with running_app() as (address, _), open_page(address + first_project("export")) as page:
        status, box = page.locator("#export-status"), page.get_by_role("spinbutton", name="number input for Strength")
        expect(box).to_have_value("1")
        click(page, "Add to Ollama")
        expect(status).to_contain_text("in its scorecard. It does as well there")
        expect_in_view(page, page.get_by_role("button", name="Open folder"))

        type_in(box, "57")
        expect(status).to_contain_text("at a strength of 2:")
        expect(page.get_by_role("button", name="Open folder")).to_be_hidden()
        page.get_by_role("button", name="Reset to default value").click()
        expect(status).to_contain_text("Added to Ollama")
        page.get_by_role("slider", name="range slider for Strength").press("ArrowLeft")
        expect(status).to_contain_text("at a strength of 0.95:")

        open_tab(page, "Try")
        page.get_by_role("button", name="Chat options").click()
        expect(box).to_have_value("0.95")
        type_in(box, "0.5")
        open_tab(page, "Export")
        expect(status).to_contain_text("at a strength of 0.5:")
        page.get_by_role("radio", name="PEFT adapter").check()
        type_in(page.get_by_label("Name", exact=True), "half")
        click(page, "Export")
        expect(status).to_contain_text("Exported half")
        assert read_json_object(exports_folder() / "half" / "adapter_config.json")["lora_alpha"] == 16
