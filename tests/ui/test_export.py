"""From a finished run to its exports, in Chromium."""

import zipfile

import gguf
import pytest
from playwright.sync_api import expect

from tests.support.browser import open_page, pick, reload, running_app, type_in
from tests.support.commands import trickletune
from tests.support.exports import save_chat_model
from tests.support.hub import TOKEN
from tests.support.hub_uploads import ACCOUNT, writable_hub
from tests.support.programs import ollama
from tests.support.slow_tier import PLANNER, PRODUCT, READERS, TRAINER

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS)


def test_an_adapter_a_gguf_ollama_lm_studio_and_the_hub(questions, tmp_path, monkeypatch, gate):
    run, exports = tmp_path / "home" / "runs" / "first", tmp_path / "home" / "exports"
    flags = ("--steps", 40, "--save-every", 10, "--rank", 8, "--lr", 0.01, "--batch", 4, "--out", run)
    trickletune("train", "--model", save_chat_model(tmp_path / "tiny-instruct"), "--data", questions, *flags)
    (tmp_path / ".lmstudio" / "models").mkdir(parents=True)
    with (
        ollama(tmp_path / "ollama") as post,
        writable_hub(monkeypatch, tmp_path / "cache") as hub,
        running_app(environment={"HOME": str(tmp_path)}) as (address, _),
        open_page(address) as page,
    ):
        status, name = page.locator("#export-status"), page.get_by_label("Name", exact=True)
        page.get_by_role("tab", name="Try").click()
        expect(name).to_have_value("questions-tiny-instruct")
        expect(page.locator("#try-status")).to_contain_text("Before and after")
        gate.close_before_torch()
        page.get_by_role("button", name="Export", exact=True).click()
        page.get_by_role("button", name="Cancel the export").click()
        expect(status).to_contain_text("Cancelled")
        gate.open()
        assert not exports.exists()

        type_in(name, "<b>Sea</b> ../dog")
        expect(page.locator("#export-plan")).to_contain_text(str(exports / "b-sea-b-dog"))
        page.get_by_role("button", name="Add to Ollama").dblclick()
        expect(status).to_contain_text("Added to Ollama. Choose b-sea-b-dog there")
        assert len(gguf.GGUFReader(exports / "b-sea-b-dog" / "b-sea-b-dog-q8_0.gguf").tensors) == 30
        question = [{"role": "user", "content": "What is number 99?"}]
        answer = post("/api/chat", model="b-sea-b-dog", messages=question, stream=False, options={"temperature": 0})
        assert (answer["message"]["content"], answer["done_reason"]) == ("the sea", "stop")
        page.get_by_role("button", name="Export", exact=True).click()
        expect(status).to_contain_text("nothing is ever overwritten")

        gate.close_before_torch()
        page.get_by_role("button", name="Add to LM Studio").click()
        expect(status).to_contain_text("Opening the model")
        reload(page)
        gate.open()
        page.get_by_role("tab", name="Try").click()
        expect(status).to_contain_text("LM Studio lists it")
        assert len(list(tmp_path.glob(".lmstudio/models/trickletune/b-sea-b-dog/*.gguf"))) == 1

        page.get_by_role("radio", name="Adapter").check()
        earlier = sorted(run.glob("checkpoints/step-*"))[-2]
        pick(page, "Checkpoint", f"Try and export update {int(earlier.name[5:])}")
        page.get_by_role("button", name="Export", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download it as a zip").click()
        with zipfile.ZipFile(download.value.path()) as archive:
            assert archive.read("adapter_model.safetensors") == (earlier / "adapter_model.safetensors").read_bytes()

        assert not hub.repositories
        page.get_by_role("button", name="Upload this export").click()
        type_in(page.get_by_label("Token with write access"), TOKEN)
        page.get_by_role("button", name="Upload", exact=True).click()
        expect(status).to_contain_text("Only you can see it")
        assert hub.private == {f"{ACCOUNT}/questions-tiny-instruct"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
