"""The Try tab in Chromium, on runs that exist already."""

import pytest
from playwright.sync_api import expect
from trickletune.engine.projects.registry import create_project
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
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
from tests.support.commands import EXACT, started, trickletune
from tests.support.slow_tier import EXPORT, PLANNER, PRODUCT, READERS, TRAINER

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS + EXPORT)


@pytest.fixture
def finished(chat_model, questions, tmp_path):
    run = tmp_path / "home" / "runs" / "first"
    flags = ("--steps", 40, "--rank", 8, "--lr", 0.01, "--batch", 4, *EXACT)
    trickletune("train", "--model", chat_model, "--data", questions, "--out", run, *flags)
    return run


def ask(page, question):
    type_in(page.get_by_placeholder("Ask both models"), question)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_side_by_side_chat(finished, gate):
    base = trickletune("chat", finished, "--prompt", "What is number 99?", "--base").stdout.removesuffix("\n")
    assert len(base.strip()) > 20
    gate.close_before_torch()
    with running_app() as (address, _), open_page(address + first_project("try")) as page:
        status, box = page.locator("#try-status"), page.get_by_placeholder("Ask both models")
        expect(status).to_contain_text("Opening the model")
        expect_in_view(page, status, button(page, "Skip"), button(page, "Next: export it"), box)
        click(page, "Skip")
        expect(button(page, "Skip")).to_be_hidden()
        gate.open()
        type_in(box, "What is number 99?")
        click(page, "Send")
        expect(page.locator("#chat .learned")).to_have_text("After (tuned)the sea")
        expect(button(page, "Skip")).to_be_hidden()
        assert not (finished / "answers.json").exists()
        shown = page.locator("#chat .base").text_content().removeprefix("Before (base model)")
        assert shown == base
        assert not shown.startswith("the sea")

        gate.close_before_torch()
        ask(page, "<b>And</b> 98?")
        asked = ["<b>And</b> 98?", "What is number 99?"]
        expect(page.locator("#chat .asked")).to_have_text(asked)
        ask(page, "Sent while it replies")
        expect(page.locator("#chat .asked")).to_have_text(["Sent while it replies", *asked])
        gate.open()
        expect(button(page, "Skip")).to_be_hidden()
        expect(page.locator("#chat .learned")).to_contain_text(["the sea"] * 3)

        ask(page, too_long := "why " * 3000)
        expect(status).to_contain_text("Shorten it")
        expect(box).to_have_value(too_long)
        click(page, "Compare them")
        expect(status).to_contain_text("Before and after")
        expect_in_view(page, status, button(page, "Next: export it"), box)

        open_tab(page, "Train")
        gate.close_after_update(1)
        page.get_by_role("button", name="Train more").click()
        expect(button(page, "Pause")).to_be_visible()
        gate.open()
        click(page, "Next: try it")
        expect(page.locator("#chat .asked")).to_have_count(0)
        expect(status).to_contain_text("Before and after")


def test_neither_a_question_nor_a_reload_loses_the_comparison(finished, gate):
    gate.close_before_torch()
    with running_app() as (address, _), open_page(address + first_project("try")) as page:
        status = page.locator("#try-status")
        gate.wait_until_reached()
        ask(page, "What is number 99?")
        expect(status).to_contain_text("Your question is next")
        reload(page)
        expect(status).to_contain_text("Your question is next")
        gate.open()
        expect(status).to_contain_text("Before and after")
        expect(page.locator("#chat .learned")).to_have_text("After (tuned)the sea")
        expect(page.locator("#held-out .learned").first).to_have_text("After (tuned)the sea")


def test_another_projects_run_is_named_while_it_trains_and_no_longer(finished, chat_model, questions, gate):
    other, run = create_project("Pirates", settings=Settings(model=str(chat_model))), finished.with_name("second")
    empty = create_project("Empty")
    with running_app() as (address, _), open_page(address + address_of(empty, "try")) as page:
        status = page.locator("#try-status")
        expect(status).to_contain_text("nothing to try yet")
        expect_in_view(page, status, button(page, "Go to the Train tab"))
        gate.close_after_update(1)
        with started("train", "--model", chat_model, "--data", questions, "--out", run, "--steps", 2) as training:
            gate.wait_until_reached()
            other.adopt(Run(run), "Parrot")
            reload(page, address + first_project("try"))
            expect(status).to_contain_text("Training is using the memory: Parrot of the project Pirates.")
            expect(button(page, "Send")).to_be_disabled()
            gate.open()
            training.wait()
        expect(status).to_contain_text("Before and after")
        expect(button(page, "Send")).to_be_enabled()
