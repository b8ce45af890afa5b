"""Check this computer, and the offer to unload Ollama's model, in Chromium."""

import re

import pytest
from playwright.sync_api import expect
from trickletune.engine.check.checking import SCRATCH
from trickletune.engine.hardware.ollama_server import loaded_models
from trickletune.engine.hardware.ownership import any_device_in_use

from tests.support.browser import open_page, project_page, running_app
from tests.support.exports import export_here, save_chat_model, untrained_run
from tests.support.programs import create_from_modelfile, ollama
from tests.support.slow_tier import CHAT, PRODUCT, READERS, TRAINER

WHOLE_CHECK_MS = 540_000


@pytest.mark.slow(inputs=PRODUCT, ignores=CHAT)
@pytest.mark.timeout(900)
def test_the_check_can_be_stopped_and_then_passes(tmp_path):
    home = tmp_path / "home"
    with running_app() as (address, _), open_page(address + "?tab=hardware") as page:
        start, result = page.get_by_role("button", name="Check this computer"), page.locator("#check")
        start.click()
        expect(result).to_contain_text("Training, and then killing the run", timeout=WHOLE_CHECK_MS)
        expect(result).to_contain_text("Gradients in fp16")
        page.get_by_role("button", name="Stop checking").click()
        expect(start).to_be_visible()
        assert not (home / SCRATCH).exists()
        assert not any_device_in_use()

        start.click()
        report = page.locator("#check-report textarea")
        expect(report).to_have_value(re.compile("Speed: It trained at"), timeout=WHOLE_CHECK_MS)
        text = report.input_value()
    passed = re.findall(r"^passed  (.*?):", text, re.MULTILINE)
    assert [name for name in passed if name != "Speed"] == [  # the speed depends on what else this computer is doing
        "Gradients in fp32",
        "Gradients in bf16",
        "Gradients in fp16",
        "Gradients with 4-bit weights",
        "Gradients of the base weights",
        "Memory limit",
        "Kill and resume",
        "Export",
    ], text
    assert int(re.search(r"with (\d+) blocks kept in memory", text)[1]) < 8, "Most of the 16 are to be streamed."
    assert str(tmp_path) not in text
    assert not any((home / name).exists() for name in (SCRATCH, "runs", "tokens"))


@pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + READERS + CHAT)
def test_the_real_ollamas_model_is_unloaded_from_either_tab(tmp_path):
    export_here(untrained_run(tmp_path / "run", save_chat_model(tmp_path / "model", "llama")), "gguf", tmp_path / "out")
    with ollama(tmp_path / "ollama") as post:
        create_from_modelfile(tmp_path / "out", "captain")
        post("/api/generate", model="captain", keep_alive="1h")
        with running_app() as (address, _), open_page(address + project_page("hardware", tmp_path / "model")) as page:
            for tab in ("Hardware", "Train"):
                if tab == "Train":
                    post("/api/generate", model="captain", keep_alive="1h")
                    page.get_by_role("tab", name=tab).click()
                notice = page.locator(f"#{tab.lower()}-ollama")
                expect(notice).to_contain_text("of the memory that training uses, for captain:latest")
                page.get_by_role("button", name="Unload Ollama's model").click()
                expect(notice).to_contain_text("Ollama has given its memory back.")
                assert loaded_models() == []
