"""From a finished run to its exports, in Chromium."""

import re
import zipfile

import gguf
import pytest
from playwright.sync_api import expect
from trickletune.engine.projects.registry import create_project
from trickletune.engine.runs.folder import Run
from trickletune.ui.visit import address_of

from tests.support.browser import (
    click,
    expect_in_view,
    first_project,
    open_page,
    open_tab,
    reload,
    running_app,
    type_in,
)
from tests.support.commands import EXACT, events, started, trickletune
from tests.support.exports import save_chat_model
from tests.support.ggufs import save_gguf
from tests.support.hub import TOKEN
from tests.support.hub_uploads import ACCOUNT, writable_hub
from tests.support.overfitting import train_until_it_overfits
from tests.support.programs import create_from_modelfile, ollama
from tests.support.slow_tier import PLANNER, PRODUCT, READERS, TRAINER

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS)
WEIGHTS = "adapter_model.safetensors"
CAPTAIN = "\u041a\u0430\u043f\u0438\u0442\u0430\u043d"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def checkpoint(page):
    return page.get_by_role("combobox", name="Checkpoint")


def pick_checkpoint(page, words):
    checkpoint(page).click()
    page.get_by_role("option", name=re.compile(rf"{words}\b")).click()


def downloaded_weights(page, name):
    with page.expect_download() as download:
        click(page, name)
    with zipfile.ZipFile(download.value.path()) as archive:
        return archive.read(WEIGHTS)


def export_the_adapter(page):
    page.get_by_role("radio", name="PEFT adapter").check()
    expect(page.get_by_label("Precision")).to_be_hidden()
    click(page, "Export")


def test_an_adapter_a_gguf_ollama_lm_studio_and_the_hub(questions, tmp_path, monkeypatch, gate):
    run, exports = tmp_path / "home" / "runs" / "first", tmp_path / "home" / "exports"
    flags = ("--steps", 40, "--save-every", 10, "--rank", 8, "--lr", 0.01, "--batch", 4, "--out", run)
    trickletune("train", "--model", save_chat_model(tmp_path / "tiny-instruct"), "--data", questions, *flags)
    (project := create_project(CAPTAIN)).adopt(Run(run))
    (tmp_path / ".lmstudio" / "models" / "trickletune" / "kapitan" / "theirs").mkdir(parents=True)
    with (
        ollama(tmp_path / "ollama") as post,
        writable_hub(monkeypatch, tmp_path / "cache") as hub,
        running_app(environment={"HOME": str(tmp_path)}) as (address, _),
        open_page(address + address_of(project, "export")) as page,
    ):
        status, name = page.locator("#export-status"), page.get_by_label("Name", exact=True)
        names = page.locator("#export-plan dd")
        expect(name).to_have_value(CAPTAIN.lower())
        expect(names).to_contain_text(["kapitan", "kapitan-2", f"{exports / 'kapitan'},"])
        expect_in_view(page, status, button(page, "Add to Ollama"))
        gate.close_before_torch()
        click(page, "Export")
        expect_in_view(page, button(page, "Cancel the export"), status)
        click(page, "Cancel the export")
        expect(status).to_contain_text("Cancelled")
        gate.open()
        assert not exports.exists()

        type_in(name, "<b>Sea</b> ../dog")
        expect(names.last).to_contain_text(str(exports / "b-sea-b-dog"))
        button(page, "Add to Ollama").dblclick()
        expect(status).to_contain_text("Added to Ollama. Choose b-sea-b-dog there")
        expect_in_view(page, status, button(page, "Open folder"))
        assert len(gguf.GGUFReader(exports / "b-sea-b-dog" / "b-sea-b-dog-q8_0.gguf").tensors) == 30
        question = [{"role": "user", "content": "What is number 99?"}]
        answer = post("/api/chat", model="b-sea-b-dog", messages=question, stream=False, options={"temperature": 0})
        assert (answer["message"]["content"], answer["done_reason"]) == ("the sea", "stop")
        expect(names).to_contain_text(["b-sea-b-dog-2", "b-sea-b-dog", str(exports / "b-sea-b-dog-2")])
        click(page, "Add to Ollama")
        expect(status).to_contain_text("Choose b-sea-b-dog-2 there")
        assert [path.name for path in exports.iterdir()] == ["b-sea-b-dog"]

        gate.close_before_torch()
        click(page, "Add to LM Studio")
        expect(status).to_contain_text("Opening the model")
        reload(page)
        expect(button(page, "Cancel the export")).to_be_visible()
        gate.open()
        expect(status).to_contain_text("LM Studio lists it")
        assert len(list(tmp_path.glob(".lmstudio/models/trickletune/b-sea-b-dog/*.gguf"))) == 1

        earlier = sorted(run.glob("checkpoints/step-*"))[-2]
        pick_checkpoint(page, f"Try and export update {int(earlier.name[5:])}")
        export_the_adapter(page)
        assert downloaded_weights(page, "Download it as a zip") == (earlier / WEIGHTS).read_bytes()
        assert (exports / CAPTAIN.lower() / WEIGHTS).exists()

        assert not hub.repositories
        page.get_by_role("button", name="Upload this export").click()
        expect(page.get_by_label("Name on Hugging Face")).to_have_attribute("placeholder", "kapitan")
        type_in(page.get_by_label("Token with write access"), TOKEN)
        hub.accepting.clear()
        click(page, "Upload")
        expect(status).to_contain_text(re.compile(r"Uploading .* \d+%"))
        expect_in_view(page, status, button(page, "Cancel the export"))
        hub.accepting.set()
        expect(status).to_contain_text("Only you can see it")
        assert hub.private == {f"{ACCOUNT}/kapitan"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_a_run_on_ollamas_model_goes_back_as_an_adapter_and_a_small_file_says_what_it_keeps(questions, tmp_path):
    run = tmp_path / "home" / "runs" / "first"
    save_gguf(tmp_path / "base.gguf", save_chat_model(tmp_path / "folder"))
    (tmp_path / "Modelfile").write_text("FROM ./base.gguf")
    with ollama(tmp_path / "ollama") as post:
        create_from_modelfile(tmp_path, "mine")
        flags = ("--steps", 40, "--rank", 8, "--lr", 0.01, "--batch", 4, "--holdout", 0.2, "--out", run)
        trickletune("train", "--model", "ollama:mine", "--data", questions, *flags)
        (project := create_project("Captain")).adopt(Run(run))
        with running_app() as (address, _), open_page(address + address_of(project, "export")) as page:
            status = page.locator("#export-status")
            expect(page.get_by_role("radio", name="GGUF adapter")).to_be_checked()
            expect(page.get_by_label("Precision")).to_be_hidden()
            click(page, "Add to Ollama")
            expect(status).to_contain_text(re.compile("Choose captain there.*Only the adapter was sent", re.DOTALL))
            expect_in_view(page, status, button(page, "Open folder"))
            question = [{"role": "user", "content": "What is number 99?"}]
            answer = post("/api/chat", model="captain", messages=question, stream=False, options={"temperature": 0})
            assert answer["message"]["content"] == "the sea"

            page.get_by_role("radio", name="GGUF model").check()
            page.get_by_label("Precision").click()
            page.get_by_role("option", name="Q4_K_M").click()
            click(page, "Export")
            expect(status).to_contain_text(re.compile(r"It keeps \d+% of the run's gain\. Its held-out loss is"))
            expect(status).to_contain_text("Recommended: the GGUF adapter")
            expect_in_view(page, status, button(page, "Open folder"))
    assert (tmp_path / "home" / "exports" / "captain-2" / "captain-2-q4_k_m.gguf").exists()


def test_try_export_and_both_zips_mean_the_same_checkpoint_and_never_an_old_one(chat_model, tmp_path):
    run, _ = train_until_it_overfits(
        chat_model, tmp_path / "home" / "runs" / '<a href="x">link', "--system-prompt", "The code is <b>7731"
    )
    best = min(events(run.folder, "eval")[1:], key=lambda event: event["loss"])["step"]
    weights, words = (run.checkpoints.folder(best) / WEIGHTS).read_bytes(), f"update {best} of 120"
    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        status = page.locator("#export-status")
        expect(page.locator("#status")).to_contain_text(f"The result is {words}")
        assert not list(tmp_path.rglob("*.zip"))
        assert downloaded_weights(page, "Download the adapter") == weights

        open_tab(page, "Try")
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        page.get_by_role("button", name="Chat options").click()
        assert words in checkpoint(page).input_value()
        click(page, "Next: export it")
        expect(status).to_contain_text('Ready to export <a href="x">link')
        export_the_adapter(page)
        expect(status).to_contain_text(f"It holds {words}")
        assert downloaded_weights(page, "Download it as a zip") == weights
        page.get_by_role("button", name="Upload this export").click()
        expect(page.locator("#published")).to_contain_text("The code is <b>7731")

        pick_checkpoint(page, "Try and export update 120")
        expect(button(page, "Download it as a zip")).to_be_hidden()
        expect(status).to_contain_text("Ready to export")
        assert len(list(tmp_path.rglob("*.zip"))) == 1
        open_tab(page, "Try")
        expect(page.get_by_placeholder("Type a message")).to_be_visible()
        expect(checkpoint(page)).to_have_value("Try and export update 120")
        pick_checkpoint(page, words)
        open_tab(page, "Export")
        expect(status).to_contain_text(f"It holds {words}")
        assert words in checkpoint(page).input_value()


def test_an_export_is_no_longer_offered_once_its_run_has_trained_on(chat_model, questions, tmp_path, gate):
    run = tmp_path / "home" / "runs" / "first"
    gate.close_after_update(3)
    with started("train", "--model", chat_model, "--data", questions, "--out", run, "--steps", 8, *EXACT) as training:
        gate.wait_until_reached()
        (run / "stop").touch()
        training.wait()
    gate.open()
    with running_app() as (address, _), open_page(address + first_project("export")) as page:
        export_the_adapter(page)
        expect(button(page, "Download it as a zip")).to_be_visible()
        open_tab(page, "Train")
        click(page, "Resume")
        expect(page.locator("#status")).to_contain_text("The result is update 8")
        open_tab(page, "Export")
        expect(checkpoint(page)).to_have_value("Try and export update 8, the run's last")
        expect(page.locator("#export-status")).to_contain_text("Ready to export")
        expect(button(page, "Download it as a zip")).to_be_hidden()
        expect(page.get_by_role("button", name="Upload this export")).to_be_hidden()


def test_two_pages_export_their_own_runs_and_one_does_so_while_the_other_trains(chat_model, questions, tmp_path, gate):
    runs, exports = tmp_path / "home" / "runs", tmp_path / "home" / "exports"
    train = ("train", "--model", chat_model, "--data", questions, "--steps", 2, *EXACT)
    trickletune(*train, "--out", runs / "one")
    first, second = create_project("Cats"), create_project("Dogs")
    first.adopt(Run(runs / "one"))
    with running_app() as (address, _), open_page(address + address_of(second, "export")) as dogs:
        status = dogs.locator("#export-status")
        expect(status).to_contain_text("nothing to export yet")
        expect_in_view(dogs, status, button(dogs, "Go to the Train tab"))
        gate.close_after_update(1)
        with started(*train, "--seed", 5, "--out", runs / "two") as training:
            gate.wait_until_reached()
            second.adopt(Run(runs / "two"))
            reload(dogs)
            expect(status).to_contain_text("Run 1 is still training")
            cats = dogs.context.new_page()
            cats.goto(address + address_of(first, "export"))
            export_the_adapter(cats)
            expect(cats.locator("#export-status")).to_contain_text("Exported cats")
            gate.open()
            training.wait()
        dogs.bring_to_front()
        expect(status).to_contain_text("Ready to export")
        expect(button(dogs, "Open folder")).to_be_hidden()
        export_the_adapter(dogs)
        weights = [downloaded_weights(page, "Download it as a zip") for page in (dogs, cats)]
        assert weights == [(runs / run / "adapter" / WEIGHTS).read_bytes() for run in ("two", "one")]
        assert sorted(path.name for path in tmp_path.rglob("*.zip")) == ["cats.zip", "dogs.zip"]

        (exports / "cats").rename(exports / "moved")
        click(cats, "Open folder")
        expect(cats.locator("#export-note")).to_contain_text("no longer there")
        type_in(dogs.get_by_label("Save in"), "nowhere")
        click(dogs, "Export")
        expect(status).to_contain_text("There is no folder nowhere")
        expect_in_view(dogs, status, button(dogs, "Export"))
