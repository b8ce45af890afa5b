"""The main journeys under Windows' rules for files, with a deep app folder and long names.

The `windows_rules` fixture fails a test in which anything was refused for good, even if the error was swallowed.
"""

import os
import shutil

import pytest
from playwright.sync_api import expect
from trickletune.engine.places import choose_home, home
from trickletune.engine.projects.storage import stored_things
from trickletune.engine.runs.folder import Run, past_runs

from tests.support.browser import click, open_page, pause_and_finish, running_app, set_advanced, set_up_project
from tests.support.commands import EXACT, as_flags, events, started, trickletune
from tests.support.exports import save_chat_model
from tests.support.slow_tier import ENGINE, PRODUCT

OWN_FOLDER = r"C:\Users\Marie-Hélène Lefebvre\AppData\Local\trickletune"
CHOSEN_FOLDER = r"D:\OneDrive - Université de Nulle Part\Documents\Projets de recherche\Grands modèles"
MODEL_NAME = "DeepSeek-R1-Distill-Llama-8B-abliterated-multilingual-instruct-long-context-v2.5"
DATA_NAME = "Questions fréquentes du service client, janvier à décembre (version finale, corrigée) - Copie (2).jsonl"
SETTINGS = {"steps": 12, "batch": 4, "save_every": 1, "eval_every": 6, "device": "cpu"}
STREAMED = {"window": 1}  # two of the three blocks are mapped anew for each use
METHODS = {"lora": STREAMED, "qlora": STREAMED, "elevator": STREAMED | {"elevator_blocks": 1, "sweeps": 2}, "full": {}}


@pytest.fixture
def inputs(windows_rules, questions, tmp_path, tmp_path_factory):
    """Give the app's own folder and a chosen one the lengths of those above, and return a model and a data file."""
    drive = tmp_path_factory.mktemp("c")
    os.environ["TRICKLETUNE_HOME"] = str(windows_rules.folder_of_length(len(OWN_FOLDER), drive))
    choose_home(str(windows_rules.folder_of_length(len(CHOSEN_FOLDER), drive)))
    return save_chat_model(tmp_path / MODEL_NAME), shutil.copy(questions, tmp_path / DATA_NAME)


def delete_everything():
    for thing in stored_things():
        if thing.folder.is_relative_to(home()):  # and so not a model in the developer's own cache
            thing.delete()
    assert [path for path in home().glob("*/*") if path.suffix != ".lock"] == []


@pytest.mark.slow(inputs=ENGINE)
@pytest.mark.parametrize("method", METHODS)
def test_train_pause_kill_resume_chat_export_and_delete(inputs, gate, method):
    model, data = inputs
    flags = as_flags(SETTINGS | METHODS[method])
    gate.close_after_update(3)
    with started("train", "--model", model, "--data", data, "--method", method, *EXACT, *flags) as process:
        gate.wait_until_reached()
        [run] = past_runs()
        run.request("pause")
        assert process.wait() == 130, process.printed()
    gate.close_before_writing("*/.step-00000008.draft/*state.json*")  # which is after the elevator has stored a block
    with started("resume", run.folder):
        gate.wait_until_reached()
    gate.open()
    trickletune("resume", run.folder)
    assert [event["step"] for event in events(run.folder, "step")] == list(range(1, 13))
    assert run.is_finished
    assert all(map(run.checkpoints.read, run.checkpoints.steps()))
    assert not list(home().rglob(".*"))

    trickletune("chat", run.folder, "--prompt", "What is number 99?", "--max-new-tokens", 4)
    exports = {"lora": [("adapter", ""), ("adapter", ".zip"), ("gguf", "")], "qlora": [("merged", "")]}
    for format, suffix in exports.get(method, [("gguf", "")]):
        out = home() / "exports" / f"{format}-{MODEL_NAME[:55]}{suffix}"
        trickletune("export", run.folder, "--format", format, "--out", out)
        if suffix:
            out.unlink()
    delete_everything()


@pytest.mark.slow(inputs=PRODUCT)
def test_the_app_trains_tries_exports_and_deletes(inputs, gate):
    model, data = inputs
    gate.close_after_update(3)
    with running_app() as (address, _), open_page(address) as page:
        set_up_project(page, "Service client: questions/réponses?", data, model)
        set_advanced(page, steps=20)
        click(page, "Start training")
        pause_and_finish(page, gate)
        with page.expect_download():
            page.get_by_role("button", name="Download the adapter").click()
        [run] = map(Run, (home() / "runs").iterdir())
        assert run.is_finished
        expect(page.locator("#score-figures")).to_contain_text("held-out examples")  # which moves the list of runs down

        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        click(page, "Next: export it")
        page.get_by_role("button", name="Export", exact=True).click()
        expect(page.locator("#export-status")).to_contain_text(str(home() / "exports"))

        page.get_by_role("tab", name="Train").click()
        click(page, "Delete Run 1")
        page.get_by_role("button", name="Delete it for good").click()
        expect(page.locator("#run-question")).to_contain_text("is deleted")
        assert not run.folder.exists()
    delete_everything()
