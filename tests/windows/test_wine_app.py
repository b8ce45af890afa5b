"""The app on Windows' own Python, under Wine, driven by Linux's Chromium."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.browser import choose_model, open_page, type_in, wait_for_points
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
        windows.started("--no-browser", "--port", free_port()) as app,
        open_page(wait_until(lambda: address_of(app), "the app to open")[1]) as page,
    ):
        expect(page.locator("#hardware")).to_contain_text("Ready to train on")
        expect(page.get_by_text("Windows AMD64")).to_be_visible()
        page.get_by_role("button", name="Next: choose a model").click()
        choose_model(page, windows.computer.path(model))
        expect(page.locator("#estimate")).to_contain_text("of the model's blocks stay in memory")
        page.get_by_role("button", name="Next: choose the data").click()
        page.locator("#upload input[type=file]").set_input_files(data)
        expect(page.locator("#data")).to_contain_text("20 of 20 rows are used")

        page.get_by_role("button", name="Next: train").click()
        page.get_by_role("button", name="Advanced").click()
        type_in(page.get_by_role("textbox", name="Updates Stop after"), "40")
        type_in(page.get_by_role("textbox", name="Learning rate The"), "0.01")
        page.get_by_role("button", name="Start training").click()
        wait_for_points(page, 3)
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#status")).to_contain_text("Paused after")
        gate.open()
        page.get_by_role("button", name="Resume").click()
        wait_for_points(page, 40)
        expect(page.locator("#status")).to_contain_text("Finished")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the adapter").click()
        [run] = (windows.app_folder / "runs").glob("*petit-modèle")
        with zipfile.ZipFile(download.value.path()) as archive:
            name = "adapter_model.safetensors"
            assert archive.read(name) == (run / "adapter" / name).read_bytes()

        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Before and after")
        type_in(page.get_by_placeholder("Ask both models"), "What is number 99?")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#chat .learned")).to_have_text("After (tuned)the sea")
    assert "Traceback" not in "".join([*app.printed(), (run / "worker.log").read_text(errors="replace")])
