"""The queue and Find good settings, in Chromium."""

import pytest
from playwright.sync_api import expect
from trickletune.engine.runs.queue_file import read_queue

from tests.support.browser import click, expect_in_view, open_page, project_page, running_app, set_advanced, type_in
from tests.support.commands import events
from tests.support.slow_tier import EXPORT, PLANNER, PRODUCT, READERS, STREAMING
from tests.support.waiting import wait_until
from trickletune import Project

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=STREAMING + PLANNER + READERS + EXPORT)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_runs_are_queued_reordered_paused_and_finished_after_quit(chat_model, questions, gate):
    query = project_page("train", chat_model, questions, steps=8, dtype="fp32")
    gate.close_after_update(2)
    with running_app(stop_runs=False) as (address, app), open_page(address + query) as page:
        queued = page.locator("#queue tbody th")
        expect(page.locator("#plan")).to_contain_text("Ready to train")
        click(page, "Start training")
        expect(page.locator("#status")).to_contain_text("update 2 of 8")
        for place, planning in enumerate(("Queue another", "Plan a new run", "Plan a new run"), start=1):
            click(page, planning)
            set_advanced(page, rank=place)
            expect(page.locator("#plan")).to_contain_text(f"Rank {place},")
            expect(page.locator("#plan")).to_contain_text("by itself after Run 1 of Test, which is training")
            expect_in_view(page, page.locator("#plan"), button(page, "Add to queue"))
            click(page, "Add to queue")
            expect(page.locator("#status")).to_contain_text(f"in place {place}" if place > 1 else "it is next")
        expect(page.locator("#context .notice")).to_contain_text("3 queued")
        expect(page.locator("#runs tbody tr").first).to_contain_text("Run 4 shownqueued")

        click(page, "Earlier Run 4")
        expect(queued).to_have_text(["Run 1", "Run 2", "Run 4", "Run 3"])
        click(page, "Remove Run 2")
        expect(page.locator("#queue-answer")).to_contain_text("it is deleted")
        expect(page.locator("#runs tbody tr")).to_have_count(3)

        click(page, "Open Run 1")
        click(page, "Pause")
        expect(page.locator("#queue")).to_contain_text("The queue is paused")
        expect(button(page, "Resume")).to_be_visible()
        gate.close_after_update(5)
        click(page, "Resume")
        expect(page.locator("#status")).to_contain_text("update 5 of 8")
        click(page, "Stop and keep")
        expect(page.locator("#context .notice")).to_contain_text("Training Run 4")
        click(page, "Queue to resume")
        expect(queued).to_have_text(["Run 4", "Run 3", "Run 1"])
        click(page, "Quit")
        app.wait()
        page.faults.clear()  # of the requests that Quit has cut off
    gate.open()
    wait_until(lambda: not read_queue().entries, "the queue to empty itself")
    runs = Project.open("Test").runs
    assert [(run.name, run.state, run.settings.rank) for run in runs] == [
        *(("Run 1", "finished", 16), ("Run 3", "finished", 2), ("Run 4", "finished", 3))
    ]
    assert all(len(events(run.folder, "step")) == 8 for run in runs)


def test_a_run_that_the_queue_is_scoring_says_so(chat_model, questions, gate):
    query = project_page("train", chat_model, questions, steps=4, dtype="fp32")
    gate.close_after_update(2)
    with running_app() as (address, _), open_page(address + query) as page:
        click(page, "Start training")
        expect(page.locator("#status")).to_contain_text("update 2 of 4")
        click(page, "Queue another")
        click(page, "Add to queue")
        expect(page.locator("#status")).to_contain_text("it is next")
        click(page, "Open Run 1")
        gate.close_before_writing("*/scores/answers.jsonl")
        expect(page.locator("#scoring")).to_contain_text("The queue is scoring it")
        expect(button(page, "Score it")).to_be_hidden()
        gate.open()
        expect(page.locator("#score-figures")).to_contain_text("examples")
        wait_until(lambda: not read_queue().entries, "the queue to empty itself")


def test_find_good_settings_says_what_it_needs_and_charts_its_rates(chat_model, questions, gate):
    query = project_page("train", chat_model, questions, preset="quick", holdout=0.25, batch=2, dtype="fp32")
    with running_app() as (address, _), open_page(address + query) as page:
        plan = page.locator("#plan")
        expect(plan).to_contain_text("Ready to train")
        page.get_by_label("Find good settings").check()
        expect(plan).to_contain_text("Choose a longer run")
        page.get_by_role("radio", name="Balanced").check()
        type_in(page.get_by_label("Minutes in all"), "soon")
        expect(plan).to_contain_text("needs a time")
        type_in(page.get_by_label("Minutes in all"), "600")
        expect(plan).to_contain_text("Ready to train")
        gate.close_before_writing("*/trials/*/checkpoints/.step-00000008*")
        click(page, "Start training")
        expect(page.locator("#status")).to_contain_text("round 2 of 3")
        expect(page.locator("#search-chart .legend .traces").filter(has_text="dropped")).to_have_count(2)
        gate.open()
        expect(page.locator("#status")).to_contain_text("Finished")
        [run] = Project.open("Test").runs
        expect(page.locator("#search")).to_contain_text(f"Of 5 learning rates, {run.settings.lr:g} did best")
        expect(page.locator("#search-chart .legend")).to_contain_text(f"{run.settings.lr:g}, chosen")
        assert run.settings_as_given.search_minutes == 600
