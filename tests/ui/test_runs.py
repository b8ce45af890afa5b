"""The Train tab in Chromium, on runs that exist already."""

import json

import pytest
from playwright.sync_api import expect
from trickletune.engine.runs.folder import Run
from trickletune.ui.train.curves import MOST_POINTS

from tests.support.browser import (
    chart_points,
    choose_model,
    click,
    first_project,
    open_page,
    open_tab,
    project_page,
    running_app,
    setting,
    toggle_advanced,
    type_in,
    wait_for_points,
)
from tests.support.commands import EXACT, events, started, trickletune
from tests.support.hub import TOKEN, stub_hub
from tests.support.slow_tier import EXPORT, PLANNER, PRODUCT, READERS, TRAINER

pytestmark = pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS + EXPORT)


@pytest.fixture
def finished(chat_model, questions, tmp_path):
    run = tmp_path / "home" / "runs" / "first"
    flags = ("--steps", 40, "--rank", 8, "--lr", 0.01, "--batch", 4, *EXACT)
    trickletune("train", "--model", chat_model, "--data", questions, "--out", run, *flags)
    return run


def test_train_more_for_as_long_as_was_chosen_then_compare_rename_reuse_and_delete(finished, gate):
    adapter = (finished / "adapter" / "adapter_model.safetensors").read_bytes()
    hostile, rows = '<a href="x">${window.ran=1}', "#runs tbody tr"
    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        expect(page.get_by_role("radio", name="As long again, about")).to_be_checked()
        page.get_by_role("radio", name="Quick test, about").check()
        gate.close_after_update(1)
        click(page, "Train more")
        expect(page.locator(rows).first).to_contain_text("Run 2 showntraining at 1 of 10questions.jsonl")
        gate.open()
        expect(page.locator(rows).first).to_contain_text("finished")
        [second] = set(finished.parent.iterdir()) - {finished}
        assert len(events(second, "step")) == 10
        assert events(second, "eval")[0]["loss"] == pytest.approx(events(finished, "eval")[-1]["loss"], rel=1e-4)
        assert (finished / "adapter" / "adapter_model.safetensors").read_bytes() == adapter
        assert Run(second).settings.skip_updates == 40

        click(page, "Rename Run 2")
        type_in(page.get_by_label("New name").last, hostile)
        click(page, "Rename it")
        expect(page.locator("#context")).to_contain_text(f"{hostile}, finished")
        click(page, "Compare first")
        expect(page.locator("#run-comparison")).to_contain_text("on the same test")
        expect(page.locator("#run-comparison")).to_contain_text("Updates1040")
        expect(page.locator("#comparison-chart .legend")).to_contain_text(hostile)
        expect(page.locator("#comparison-chart .legend a, #runs a, #context a")).to_have_count(0)
        assert page.evaluate("window.ran") is None

        click(page, "Open first")
        expect(page.locator("#notes")).to_contain_text(str(finished / "adapter"))
        click(page, "Start from its result")
        expect(page.locator("#plan")).to_contain_text("Starting adapter")
        toggle_advanced(page)
        expect(setting(page, "lr")).to_have_value("0.01")
        expect(setting(page, "holdout")).to_have_value("")
        expect(setting(page, "from_adapter")).to_have_value(str(finished / "adapter"))

        click(page, "Delete first")
        expect(page.locator("#run-question")).to_contain_text("Delete first?")
        assert finished.exists()
        click(page, "Delete it for good")
        expect(page.locator("#run-question")).to_contain_text("first is deleted")
        assert list(finished.parent.iterdir()) == [second]
        expect(page.locator(rows)).to_have_count(1)


def test_a_question_goes_when_its_tab_is_reopened_but_one_asked_while_the_tab_loads_stays(finished):
    held = []

    def loads_the_tab(request):
        return '{"value":"Train","index":3}' in (request.post_data or "")

    def hold_up_the_tab(route):
        if loads_the_tab(route.request) and not held:
            held.append(route)
        else:
            route.continue_()

    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        question, confirm = page.locator("#run-question"), page.get_by_role("button", name="Delete it for good")
        expect(page.locator("#score-figures")).to_contain_text("held-out examples")  # which moves the list of runs down
        click(page, "Delete first")
        expect(confirm).to_be_visible()
        open_tab(page, "Projects")

        page.route("**/queue/join*", hold_up_the_tab)
        with page.expect_request(loads_the_tab):
            open_tab(page, "Train")
        expect(question).to_have_text("")
        expect(confirm).to_be_hidden()
        click(page, "Delete first")
        expect(confirm).to_be_visible()

        # The tab's last listener, which redraws the runs, is the only one that is off the queue.
        with page.expect_response(lambda answer: loads_the_tab(answer.request) and "/queue/" not in answer.url):
            held[0].continue_()
        confirm.click()
        expect(question).to_contain_text("first is deleted")


def test_a_run_that_a_command_starts_joins_the_list_of_a_page_that_is_open(finished, chat_model, questions, gate):
    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        expect(page.locator("#runs tbody tr")).to_have_count(1)
        gate.close_after_update(1)
        with started("train", "--model", chat_model, "--data", questions, "--steps", 4) as training:
            expect(page.locator("#runs tbody tr").first).to_contain_text("training at 1 of 4")
            gate.close_after_update(2)  # its row moves on, although the tab shows the other run
            expect(page.locator("#runs tbody tr").first).to_contain_text("training at 2 of 4")
            expect(page.locator("#context .notice")).to_contain_text("50% done")
            gate.open()
            assert training.wait() == 0
        expect(page.locator("#runs tbody tr").first).to_contain_text("finished")
        expect(page.locator("#context .notice")).to_have_count(0)


def test_a_history_of_100000_updates_sends_the_page_few_points(finished):
    step = events(finished, "step")[0]
    lines = (finished / "events.jsonl").read_text().splitlines()
    steps = [json.dumps(step | {"step": n, "steps": 100_000, "loss": 3 - n / 1e5}) for n in range(1, 100_001)]
    others = [line for line in lines if json.loads(line)["kind"] != "step"]
    (finished / "events.jsonl").write_text("\n".join([*others[:-1], *steps, others[-1]]) + "\n")
    with running_app() as (address, _), open_page(address + first_project("train")) as page:
        expect(page.locator("#status")).to_contain_text("Finished")
        wait_for_points(page, MOST_POINTS)
        points = chart_points(page)
        assert (len(points), points[0], points[-1]) == (
            MOST_POINTS,
            pytest.approx(3, abs=1e-3),
            pytest.approx(2, abs=1e-3),
        )
        page.get_by_role("tab", name="Hardware").click()
        expect(page.locator("#hardware")).to_be_visible()


def test_a_token_opens_a_gated_model_and_is_written_nowhere(chat_model, tmp_path, monkeypatch):
    repositories = {"org/gated-instruct": {path.name: path.read_bytes() for path in chat_model.iterdir()}}
    with (
        stub_hub(repositories, monkeypatch, tmp_path / "cache"),
        running_app() as (address, _),
        open_page(address + project_page("estimate", chat_model)) as page,
    ):
        choose_model(page, "org/gated-instruct")
        expect(page.locator("#estimate")).to_contain_text("is gated")
        toggle_advanced(page)
        type_in(page.get_by_label("Hugging Face access token"), f" {TOKEN} ")
        expect(page.locator("#estimate")).to_contain_text("All 3 of")
        page.get_by_role("tab", name="Train").click()
        page.get_by_role("radio", name="Quick test").check()
        page.get_by_role("button", name="Start training").click()
        expect(page.locator("#status")).to_contain_text("Finished")
    [run] = (tmp_path / "home" / "runs").iterdir()
    assert len(events(run, "step")) == 10
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
