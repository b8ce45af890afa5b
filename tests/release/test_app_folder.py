"""The app folder and the settings files that version 0.1.0 stored are still understood."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from trickletune.engine.api.recipes import as_file
from trickletune.engine.data.store import TokenStore
from trickletune.engine.projects.labels import label_of
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.settings import read_settings_file

from tests.support.browser import click, leave_by, open_page, running_app, type_in
from tests.support.commands import events, trickletune
from tests.support.release import STORED
from tests.support.slow_tier import PLANNER, PRODUCT, READERS, TRAINER
from trickletune import Settings

SHOWS_LOSSES = "losses => String(document.querySelector('#loss-chart .plot')?.data?.[0].y) === String(losses)"


def test_the_remembered_choices_train_again_on_the_chosen_drive(release, app_folder):
    runs = release / "drive" / "Trickletune" / "runs"
    [released] = runs.iterdir()
    trickletune("train", "--settings", app_folder / "choices.json", "--dtype", "fp32")
    [run] = set(runs.iterdir()) - {released}
    # A new run is split by content, so its losses are other ones. It must still have the same settings and examples.
    ours, theirs = Run(run), Run(released)
    same = {"out": None, "dtype": "auto", "data": None, "sources": theirs.settings.all_sources}
    assert replace(ours.settings_as_given, **same) == replace(theirs.settings_as_given, **same)
    assert list(TokenStore(ours.data_folder).batches()) == list(TokenStore(theirs.data_folder).batches())
    assert len(events(run, "step")) == len(events(released, "step")) == 10


def test_the_speed_test_is_remembered_until_it_is_repeated(app_folder):
    [stored] = json.loads((app_folder / "measurements.json").read_text(encoding="utf-8")).values()
    estimating = ("estimate", "--settings", app_folder / "choices.json", "--device", "cpu", "--json")
    plan = json.loads(trickletune(*estimating).stdout)
    assert plan["tokens_per_s"] > 0
    assert 0 < plan["seconds"][0] < plan["seconds"][1]
    assert json.loads(trickletune("hardware", "--json").stdout)["rates"]["flop"] == stored["rates"]["flop"]
    assert json.loads(trickletune("hardware", "--json", "--retest").stdout)["rates"]["flop"] != stored["rates"]["flop"]


def test_a_settings_file_with_several_sources_is_read_whole():
    path = STORED / "mixed-sources.json"
    saved_again = as_file(Settings(**read_settings_file(path)))
    assert json.loads(saved_again) == json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.slow(inputs=(*PRODUCT, "tests/stored", "tests/release/conftest.py"), ignores=TRAINER + PLANNER + READERS)
def test_the_page_opens_every_run_and_the_remembered_choices(release, app_folder):
    shutil.copytree(release / "runs", app_folder / "runs")
    with running_app(speed_tested=False) as (address, _), open_page(address) as page:
        expect(page.locator("#computer")).to_contain_text("Ready to train on")
        expect(page.locator("#project-list tbody tr")).to_have_count(1)
        leave_by(page, page.get_by_role("link", name="First project"))
        expect(page.locator("#runs tbody tr")).to_have_count(len(past_runs()))
        click(page, "Plan a new run")
        expect(page.locator("#plan")).to_contain_text("tiny-instruct on boats.csv")
        expect(page.locator("#plan")).to_contain_text("Rank 2, Learning rate 0.01")
        expect(page.get_by_role("radio", name="Quick test").first).to_be_checked()

        def open_run(run, status):
            click(page, f"Open {label_of(Run(run)).name}")
            logged = [event["loss"] for event in events(run, "step")]
            page.wait_for_function(SHOWS_LOSSES, arg=logged)
            expect(page.locator("#status")).to_contain_text(status)

        open_run(app_folder / "runs" / "elevator-killed", "Training was interrupted")
        for method in ("lora", "qlora", "elevator", "full"):
            open_run(app_folder / "runs" / f"{method}-finished", "Finished. On examples it never saw, the loss fell")
            open_run(app_folder / "runs" / f"{method}-paused", "Paused after 5 updates")
        [on_the_drive] = (release / "drive" / "Trickletune" / "runs").iterdir()
        open_run(on_the_drive, "Finished")
        page.get_by_role("button", name="Next: try it").click()
        expect(page.locator("#try-status")).to_contain_text("Chat with your tuned model")
        type_in(page.get_by_placeholder("Type a message"), "Where is boat 0?")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#chat .learned .markdown")).to_have_text(re.compile(r"\S"))
