"""The real app in its own process, and Chromium pointed at it."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import COMMAND, assume_speed_tested

_BROWSERS = (
    "chromium",
    "google-chrome",
    "chromium-browser",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "C:/Program Files/Google/Chrome/Application/chrome.exe",
)

expect.set_options(timeout=60_000)  # generous, since nothing here tests speed


@contextlib.contextmanager
def running_app(command=(*COMMAND, "--no-browser"), stop_runs=True, speed_tested=True, environment=None):
    """Yields the address and the process. Fails if the app, or a worker, prints a traceback."""
    if speed_tested:
        assume_speed_tested()
    environment = os.environ | (environment or {})
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Trickletune is open at http://127.0.0.1:"), line
            yield line.split()[-1], process
        finally:
            log.seek(0)
            print(printed := log.read())
            for run in Path(environment["TRICKLETUNE_HOME"]).glob("runs/*"):
                if stop_runs:  # a worker would outlive the app
                    (run / "stop").touch()
            process.terminate()
    logs = Path(environment["TRICKLETUNE_HOME"]).glob("runs/*/worker.log")
    assert "Traceback" not in printed + "".join(path.read_text(errors="replace") for path in logs)


@contextlib.contextmanager
def open_page(address, **context):
    """Fails if the page logs an error or asks another host for anything."""
    chromium = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 1280, "height": 720}, **context)
        faults = page.faults = []

        def refuse(route):
            faults.append(f"request to {route.request.url}")
            route.abort()

        page.route(lambda url: not url.startswith((address, "blob:", "data:")), refuse)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda note: note.type == "error" and faults.append(f"{note.text} {note.location}"))
        page.goto(address)
        yield page
        browser.close()
    assert not faults, faults


def reload(page, address=None):
    """Gradio logs the requests that leaving a page cuts off. Those of the old page are not faults."""
    assert not page.faults, page.faults
    page.goto(address or page.url, wait_until="commit")
    page.faults.clear()


def chart_points(page, chart="loss-chart", trace=0):
    return page.evaluate(f"document.querySelector('#{chart} .plot')?.data?.[{trace}]?.y ?? []")


def wait_for_points(page, count, timeout=120_000):
    page.wait_for_function(
        f"document.querySelector('#loss-chart .plot')?.data?.[0].y.length >= {count}", timeout=timeout
    )


def type_in(box, text):
    """Gradio resets a tab's or a section's boxes one frame after it first draws them. A click outwaits that frame."""
    box.click()
    box.fill(text)


def choose_model(page, model):
    expect(page.locator("#estimate")).to_contain_text("Fits")
    type_in(page.get_by_label("Model", exact=True), str(model))
    page.get_by_label("Model", exact=True).press("Enter")


def pick(page, label, option):
    page.locator(f'input[aria-label="{label}"]').click()
    page.get_by_role("option", name=option, exact=True).click()
    page.keyboard.press("Escape")
