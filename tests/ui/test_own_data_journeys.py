"""A newcomer's own data, from the first tab to the last, in Chromium."""

import pytest
from playwright.sync_api import expect
from trickletune.assets import ASSETS
from trickletune.engine.projects.registry import project_named

from tests.support.browser import (
    chart_points,
    choose_folder,
    choose_model,
    click,
    new_project,
    open_page,
    open_tab,
    running_app,
    set_advanced,
    set_up_project,
    wait_for_points,
)
from tests.support.exports import save_chat_model
from tests.support.programs import ollama
from tests.support.slow_tier import PLANNER, PRODUCT, TRAINER

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER)


def test_a_semicolon_csv_from_excel_to_a_model_that_answers_in_ollama(tmp_path):
    rows = "".join(f'Où est {number}?;"the sea"\r\n' for number in range(30))
    (table := tmp_path / "Classeur 1.csv").write_bytes(f"Question;Réponse\r\n{rows}".encode("cp1252"))
    with ollama(tmp_path / "ollama") as post, running_app() as (address, _), open_page(address) as page:
        set_up_project(page, "Où est", table, save_chat_model(tmp_path / "tiny-instruct"), rows=30)
        set_advanced(page, lr=0.01)  # for a random model
        expect(page.locator("#plan")).to_contain_text("You have changed: Learning rate 0.01.")
        click(page, "Start training")
        click(page, "Next: try it")
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        click(page, "Next: export it")
        click(page, "Add to Ollama")
        expect(page.locator("#export-status")).to_contain_text("Choose ou-est there")
        asked = {"messages": [{"role": "user", "content": "Où est 99?"}], "options": {"temperature": 0}}
        assert post("/api/chat", model="ou-est", stream=False, **asked)["message"]["content"] == "the sea"


def test_a_folder_of_documents_by_elevator_with_a_pause_and_a_restart(chat_model, tmp_path, gate):
    gate.close_after_update(2)
    text = (ASSETS / "samples" / "lighthouse.txt").read_text(encoding="utf-8")
    for name, content in {"a/notes.txt": text[:3000], "b/notes.txt": text[3000:6000], "photo.jpg": "x"}.items():
        (path := tmp_path / "documents" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    with running_app() as (address, app), open_page(address) as page:
        new_project(page, "Notes")
        choose_folder(page, tmp_path / "documents")
        expect(page.locator("#data")).to_contain_text("2 of 2 rows are used")
        expect(page.locator("#data")).to_contain_text("Not used: the file 'photo.jpg'")
        click(page, "Next: choose a model")
        choose_model(page, chat_model)
        page.get_by_role("radio", name="Elevator").check()
        expect(page.get_by_text("Choose it for documents.")).to_be_visible()
        expect(page.locator("#estimate")).to_contain_text("The elevator trains 2 of them at a time, in 2 stages")
        click(page, "Next: train")
        set_advanced(page, steps=40)
        page.get_by_role("button", name="Start training").click()
        wait_for_points(page, 2)
        expect(page.locator("#strip i.elevator")).to_have_count(2)
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#status")).to_contain_text("Paused after")
        seen = chart_points(page)
        page.get_by_role("button", name="Quit").click()
        expect(page.get_by_text("Trickletune has closed.")).to_be_visible()
        assert app.wait(60) == 0

    gate.open()
    with running_app() as (address, _), open_page(address) as page:
        expect(page.locator("#context")).to_contain_text(f"Data documentsModel {chat_model.name}")
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#notes")).to_contain_text("The new model is in")
        wait_for_points(page, 40)
        assert chart_points(page)[: len(seen)] == seen
        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        click(page, "Next: export it")
        expect(page.get_by_role("radio", name="Merged model")).to_be_visible()
        expect(page.get_by_role("radio", name="Adapter")).to_have_count(0)

        [run] = (tmp_path / "home" / "runs").iterdir()
        page.get_by_role("tab", name="Train").click()
        page.get_by_role("button", name="Teach it conversations next").click()
        click(page, "Use a sample instead")
        expect(page.locator("#data")).to_contain_text("80 of 80 rows are used")
        open_tab(page, "Train")
        expect(page.locator("#plan")).to_contain_text("Ready to train: tiny-instruct-é-tuned on captain.jsonl (LoRA).")
        assert project_named("Notes").settings.model == str(run / "model")
