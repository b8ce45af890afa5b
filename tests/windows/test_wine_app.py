"""The app on Windows' own Python, under Wine, driven by Linux's Chromium."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    click,
    open_page,
    open_tab,
    pause_and_finish,
    set_advanced,
    set_up_project,
    type_in,
    wait_for_points,
)
from tests.support.ports import free_port
from tests.support.slow_tier import PRODUCT
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.slow(inputs=(*PRODUCT, "tests/windows/conftest.py", "scripts/installed_layout.py")),
    pytest.mark.xdist_group("wine"),
]


def address_of(app):
    assert app.poll() is None, app.printed()
    return re.search(r"^Trickletune is open at (http://127\.0\.0\.1:\d+/)\n", app.printed()[0], re.MULTILINE)


def test_from_a_file_to_a_tuned_model(windows, model, data, gate):
    gate.close_after_update(3)
    with (
        windows.started("--no-browser", "--port", free_port(), HF_HUB_OFFLINE="1") as app,
        open_page(wait_until(lambda: address_of(app), "the app to open")[1]) as page,
    ):
        expect(page.locator("#computer")).to_contain_text("Ready to train on")
        open_tab(page, "Hardware")
        expect(page.get_by_text("Windows AMD64")).to_be_visible()
        set_up_project(page, "Numbers", data, windows.computer.path(model))
        set_advanced(page, steps=40, lr=0.01)
        click(page, "Start training")
        pause_and_finish(page, gate)
        wait_for_points(page, 40)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the adapter").click()
        [run] = (windows.app_folder / "runs").glob("*petit-modèle")
        with zipfile.ZipFile(download.value.path()) as archive:
            name = "adapter_model.safetensors"
            assert archive.read(name) == (run / "adapter" / name).read_bytes()

        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        type_in(page.get_by_placeholder("Type a message"), "What is number 99?")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#chat .learned .markdown")).to_have_text("the sea")
    assert "Traceback" not in "".join([*app.printed(), (run / "worker.log").read_text(errors="replace")])
