"""Learning from preferences and rewards, in Chromium."""

import re

import pytest
from playwright.sync_api import expect
from trickletune.engine.projects.corrections import keep_preference
from trickletune.engine.projects.registry import project_named
from trickletune.engine.settings import Source

from tests.support.browser import (
    chart_points,
    click,
    drop_file,
    open_page,
    open_tab,
    project_page,
    running_app,
    setting,
    type_in,
)
from tests.support.commands import events
from tests.support.slow_tier import EXPORT, PRODUCT

SHORT = {"steps": 12, "batch": 4, "lr": 0.003, "holdout": 0.4, "device": "cpu", "dtype": "fp32"}


def start_training(page, about):
    open_tab(page, "Train")
    expect(page.locator("#plan")).to_contain_text(about)
    click(page, "Start training")


@pytest.mark.slow(inputs=PRODUCT, ignores=EXPORT)
def test_a_table_of_pairs_is_shown_side_by_side_and_learned_as_a_preference(chat_model, tmp_path):
    rows = "".join(f"What is number {n}?,the sea {n},<b>xqz</b> {n}\n" for n in range(40))
    (table := tmp_path / "pairs.csv").write_text(f"Question,Better,Worse\n{rows}")
    place = project_page("data", chat_model, **SHORT)
    with running_app() as (address, _), open_page(address + place) as page:
        drop_file(page, table)
        expect(page.locator("#data")).to_contain_text("only the better ones are being copied")
        click(page, "Learn the preference")
        expect(page.locator("#preview .pair").first).to_have_text("betterthe sea 0worse<b>xqz</b> 0")
        expect(page.locator("#data")).to_contain_text("40 of 40 rows are used")
        expect(page.locator("#data")).not_to_contain_text("being copied")
        start_training(page, "it leans to the better (DPO)")
        expect(page.locator("#status")).to_contain_text(re.compile(r"It worked.* prefers the better answer \d+% of"))
        [run] = project_named("Test").runs
        assert chart_points(page, "feedback-chart") == [step["accuracy"] for step in events(run.folder, "step")]


@pytest.mark.slow(inputs=PRODUCT, ignores=EXPORT)
def test_a_finished_run_is_refined_with_the_preferences_from_its_chat(chat_model, questions):
    place = project_page("train", chat_model, Source(path=questions), **SHORT | {"steps": 2})
    project = project_named("Test")
    keep_preference(project, [{"role": "user", "content": "Who?"}], "the sea", "xqz")
    with running_app() as (address, _), open_page(address + place) as page:
        start_training(page, "Ready to train")
        expect(page.locator("#status")).to_contain_text("Finished")
        [first] = project.runs
        click(page, "Refine with preferences")
        expect(page.locator("#preview .pair")).to_have_text("betterthe seaworsexqz")
        start_training(page, "corrections.jsonl")
        expect(page.locator("#status")).to_contain_text(re.compile("prefers the better answer .* not tested on unseen"))
    second = project.runs[0]
    assert (second.settings.objective, second.settings.from_adapter) == ("dpo", str(first.adapter))
    assert events(second.folder, "step")[0]["loss"] == pytest.approx(0.693147)


@pytest.mark.slow(inputs=PRODUCT, ignores=EXPORT)
def test_rewards_are_picked_by_clicking_and_the_run_shows_what_it_tries(chat_model, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"What is number {n}?\n" for n in range(20)))
    place = project_page("data", chat_model, Source(path=prompts), **SHORT, reply_tokens=8)
    with running_app() as (address, _), open_page(address + place) as page:
        page.get_by_role("button", name="How it learns").click()
        page.get_by_label("Earn rewards").click()
        expect(page.locator("#data")).to_contain_text("No reward is chosen")
        page.get_by_label("A pattern").click()
        expect(page.locator("#data")).to_contain_text("needs a pattern to look for")
        type_in(setting(page, "reward_pattern"), "[aeiou]")
        start_training(page, "Rewarded: A pattern.")
        expect(page.locator("#status")).to_contain_text("Finished")
        expect(page.locator("#status")).to_contain_text("earns a reward of")
        expect(page.locator("#compared-replies")).to_contain_text(
            re.compile("update 12.*best reply.*worst reply", re.S)
        )
        steps = events(project_named("Test").runs[0].folder, "step")
        assert chart_points(page) == [step["reward"] for step in steps]
        assert chart_points(page, "feedback-chart") == [step["reply_tokens"] for step in steps]
