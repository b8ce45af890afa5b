"""Several projects in Chromium: each keeps its own data, model and runs, whatever happens in another."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from trickletune.engine.data.store import TokenStore
from trickletune.engine.projects.registry import all_projects, project_named

from tests.support.browser import (
    chart_points,
    choose_model,
    click,
    drop_file,
    expect_in_view,
    leave_by,
    new_project,
    open_page,
    open_tab,
    pick,
    project_page,
    reload,
    running_app,
    set_advanced,
    set_up_project,
    setting,
    toggle_advanced,
    type_in,
    wait_for_points,
)
from tests.support.commands import events, trickletune, write_jsonl
from tests.support.exports import save_chat_model
from tests.support.slow_tier import EXPORT, PLANNER, PRODUCT, READERS, TRAINER
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS + EXPORT)

# Headless Chromium shows no notifications, so the page is given a class that records them.
RECORD_NOTIFICATIONS = """window.told = [];
window.Notification = class {
    static permission = 'default';
    static requestPermission() { this.permission = 'granted'; }
    constructor(title, { body }) { told.push(`${title} / ${body}`); }
}; null"""
HIDE_THE_TAB = """Object.defineProperty(document, 'hidden', {value: true, configurable: true});
Object.defineProperty(document, 'visibilityState', {value: 'hidden', configurable: true}); null"""


@pytest.fixture
def colours(tmp_path):
    return write_jsonl(tmp_path / "colours.jsonl", [{"question": f"Colour {n}?", "answer": "blue"} for n in range(30)])


def expect_line(page, *parts):
    expect(page.locator("#context span[title]")).to_have_text(list(parts))


def expect_step_in_view(page, verdict, words, action):
    expect(page.locator(verdict)).to_contain_text(words)
    button = page.get_by_role("button", name=action, exact=True)
    expect_in_view(page, page.locator("#context"), page.locator(f"{verdict} .verdict"), button)


def test_a_second_project_is_set_up_while_the_first_trains_and_trained_after_a_restart(
    chat_model, questions, colours, tmp_path, gate
):
    other_model = save_chat_model(tmp_path / "other-model")
    gate.close_after_update(3)
    with running_app(stop_runs=False) as (address, _), open_page(address) as page:
        expect_step_in_view(page, "#projects", "What would you like to teach", "New project")
        set_up_project(page, "Numbers", questions, chat_model)
        set_advanced(page, steps=8)
        click(page, "Start training")
        expect_step_in_view(page, "#status", "Training: update 3 of 8", "Pause")

        new_project(page, "Colours")
        expect_step_in_view(page, "#data", "Add the examples", "Use a sample instead")
        expect_line(page, "Project Colours", "Data none yet", "Model SmolLM2-135M-Instruct", "Run Run 1, not started")
        expect(page.locator("#context .notice")).to_have_text("Training Run 1 of Numbers: 38% done")
        drop_file(page, colours)
        expect_step_in_view(page, "#data", "30 of 30 rows are used", "Next: choose a model")
        click(page, "Next: choose a model")
        choose_model(page, other_model)
        expect_line(page, "Project Colours", "Data colours.jsonl", "Model other-model", "Run Run 1, not started")
        expect_step_in_view(page, "#estimate", re.compile("Fits. About .*All . of the model"), "Next: train")
        click(page, "Next: train")
        expect_step_in_view(page, "#plan", "after Run 1 of Numbers, which is training", "Add to queue")
        expect(page.locator("#runs tr")).to_have_count(0)
        page.get_by_role("radio", name="Quick test, about").check()
        wait_until(lambda: project_named("Colours").settings.preset == "quick", "the choice to be saved")

    with running_app() as (address, _), open_page(address) as page:
        expect(page.locator("#plan")).to_contain_text("after Run 1 of Numbers, which is training")
        gate.open()
        expect_step_in_view(page, "#plan", "Ready to train: other-model on colours.jsonl", "Start training")
        open_tab(page, "Try")
        expect(page.locator("#try-status")).to_contain_text("nothing to try")
        open_tab(page, "Train")
        click(page, "Start training")
        expect_step_in_view(page, "#status", "Finished", "Next: try it")
        expect(page.locator("#runs tbody tr")).to_have_text([re.compile("Run 1 shownfinishedcolours.jsonlother-model")])
        click(page, "Next: try it")
        expect_step_in_view(page, "#try-status", "Chat with your tuned model", "Next: export it")
        expect(page.locator("#chat button").first).to_contain_text("Colour")
        click(page, "Next: export it")
        expect_step_in_view(page, "#export-status", "Run 1", "Export")

        open_tab(page, "Projects")
        leave_by(page, page.get_by_role("link", name="Numbers"))
        expect(page.locator("#status")).to_contain_text("The result is update 8")
        expect_line(page, "Project Numbers", "Data questions.jsonl", f"Model {chat_model.name}", "Run Run 1, finished")
        open_tab(page, "Data")
        expect(page.locator("#data")).to_contain_text("20 of 20 rows are used")
        click(page, "Next: choose a model")
        click(page, "Next: train")  # which leads to the next run, and not to the one that has finished
        expect_step_in_view(page, "#plan", "You have changed: Updates 8.", "Start training")
        expect(page.locator("#status")).to_be_hidden()

    expected = {"Numbers": (questions, chat_model, 20, 8), "Colours": (colours, other_model, 30, 10)}
    for name, (data, model, examples, updates) in expected.items():
        [run] = project_named(name).runs
        [source] = run.settings.all_sources
        assert (Path(source.path).read_bytes(), run.settings.model) == (data.read_bytes(), str(model))
        assert (len(TokenStore(run.data_folder)), len(events(run.folder, "step"))) == (examples, updates)


def test_two_tabs_do_not_disturb_each_other_and_a_hidden_one_tells_when_a_run_ends(
    chat_model, questions, colours, gate
):
    first, second = (
        project_page("train", chat_model, questions, "One", steps=4),
        project_page("data", chat_model, name="Two"),
    )
    with running_app() as (address, _), open_page(address + first) as page:
        other = page.context.new_page()
        other.goto(address + second)
        page.evaluate(RECORD_NOTIFICATIONS)
        gate.close_after_update(2)
        click(page, "Start training")
        expect(page).to_have_title("50% · One · Trickletune")
        drop_file(other, colours)
        set_advanced(other, lr=0.02)
        expect_line(other, "Project Two", "Data colours.jsonl", f"Model {chat_model.name}", "Run Run 1, not started")
        expect(other.locator("#data")).to_contain_text("30 of 30 rows are used")
        expect(page.locator("#status")).to_contain_text("Training: update 2 of 4")

        page.evaluate(HIDE_THE_TAB)
        gate.open()
        expect(page).to_have_title("✓ Run 1 finished · One · Trickletune")
        [told] = page.evaluate("told")
        assert told.startswith("✓ Run 1 finished / One")

        reload(page)  # although the other project was used since
        expect_line(page, "Project One", "Data questions.jsonl", f"Model {chat_model.name}", "Run Run 1, finished")
        expect(other.locator("#data")).to_be_visible()

        trickletune("project", "change", "Two", "--data", questions)
        expect(other.locator("#data")).to_contain_text("20 of 20 rows are used")
    one, two = project_named("One"), project_named("Two")
    assert (one.settings.lr, one.settings.steps, len(one.runs)) == (None, 4, 1)
    assert (two.settings.lr, two.settings.steps, len(two.runs)) == (0.02, None, 0)


def test_advanced_shows_the_automatic_values_and_only_real_changes_and_the_computer_is_remembered(
    chat_model, questions
):
    with running_app() as (address, _), open_page(address + project_page("data", chat_model, questions)) as page:
        title = page.get_by_role("button", name=re.compile("^Advanced"))
        expect(page.locator("#data")).to_contain_text("20 of 20 rows are used")
        page.get_by_role("radio", name="A format").check()
        toggle_advanced(page)
        expect(setting(page, "rank")).to_have_value("8")
        expect(setting(page, "alpha")).to_have_attribute("placeholder", "automatic: 16")
        expect(page.locator("#setting-chat_format")).to_contain_text("Automatic: template.")
        expect(title).not_to_contain_text("changed")  # the rank is the goal's doing
        updates = int(setting(page, "steps").get_attribute("placeholder").removeprefix("automatic: about "))

        type_in(setting(page, "rank"), "4")
        expect(title).to_contain_text("you have changed Rank")
        expect(page.locator("#setting-rank")).to_contain_text("Rank (changed)")
        page.get_by_role("radio", name="Documents").check()
        wait_until(lambda: project_named("Test").goal == "documents", "the goal to be saved")
        expect(setting(page, "rank")).to_have_value("4")
        click(page, "Undo my changes")
        expect(setting(page, "rank")).to_have_value("32")
        expect(title).not_to_contain_text("changed")

        click(page, "Next: choose a model")
        pick(page, "Computer", "GeForce RTX 3060, 12 GiB")
        expect(page.locator("#needs")).to_contain_text("from a data sheet")
        verdict = page.locator("#estimate strong").inner_text()
        wait_until(lambda: project_named("Test").settings.computer, "the computer to be saved")
        reload(page, address)
        expect(page.locator("#estimate strong")).to_have_text(verdict)
        click(page, "Next: train")
        expect(page.locator("#plan")).to_contain_text("It trains on this computer")
        click(page, "Start training")
        expect(page.locator("#status")).to_contain_text("Finished")
    [run] = project_named("Test").runs
    assert len(events(run.folder, "step")) == pytest.approx(updates, rel=0.15)  # the split is by chance


def test_a_project_is_renamed_copied_packed_and_deleted_and_resumes_under_another_home(
    chat_model, questions, tmp_path, monkeypatch, gate
):
    questions = Path(shutil.copy(questions, tmp_path))  # other tests share the fixture's file, and this one deletes it
    name, answer = "<b>Кот</b> ${window.ran=1}", "#project-question"
    gate.close_after_update(3)
    with running_app() as (address, _), open_page(address) as page:
        set_up_project(page, "Numbers", questions, chat_model)
        set_advanced(page, steps=8)
        click(page, "Start training")
        wait_for_points(page, 3)
        click(page, "Pause")
        expect(page.locator("#status")).to_contain_text("Paused after")
        seen = chart_points(page)

        open_tab(page, "Projects")
        click(page, "Copy Numbers")
        expect(page.locator("#project-list tbody tr")).to_have_count(2)
        click(page, "Rename Numbers")
        type_in(page.get_by_label("New name").first, name)
        page.keyboard.press("Enter")
        expect(page.locator("#context")).to_contain_text(name)
        with page.expect_download() as download:
            click(page, f"Pack {name}")
        download.value.save_as(pack := tmp_path / download.value.suggested_filename)
        click(page, f"Delete {name}")
        expect(page.locator(answer)).to_contain_text("Run 1")
        leave_by(page, page.get_by_role("button", name="Delete it for good"))
        expect(page.locator("#project-list tbody tr")).to_have_text([re.compile("^Numbers, copyquestions.jsonl")])
        expect(page.get_by_role("tab", name="Train")).to_be_disabled()
        assert page.evaluate("window.ran") is None
    assert not list((tmp_path / "home" / "runs").iterdir())
    assert Path(all_projects()[0].settings.sources[0].path).exists()  # the copy still uses it

    shutil.rmtree(tmp_path / "home")
    questions.unlink()
    monkeypatch.setenv("TRICKLETUNE_HOME", str(tmp_path / "another home"))
    gate.open()
    (not_a_pack := tmp_path / "notes.trickletune").write_text("notes")
    with running_app() as (address, _), open_page(address) as page:
        for file, outcome in ((not_a_pack, ".verdict.bad"), (pack, ".verdict.good")):
            with page.expect_file_chooser() as chooser:
                click(page, "Open a packed project")
            chooser.value.set_files(file)
            expect(page.locator(f"{answer} {outcome}")).to_be_visible()
            expect(page.locator(answer)).not_to_contain_text("in-transit")
        leave_by(page, page.get_by_role("link", name=name))
        click(page, "Resume")
        expect(page.locator("#status")).to_contain_text("The result is update 8")
        assert chart_points(page)[: len(seen)] == seen
        open_tab(page, "Data")
        expect(page.locator("#data")).to_contain_text("20 of 20 rows are used")
