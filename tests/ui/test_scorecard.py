"""The scorecard and the answering of a file, in Chromium."""

import csv
import random
import re

import pytest
from playwright.sync_api import expect
from trickletune.assets import ASSETS
from trickletune.engine.hardware.ownership import borrowed_device
from trickletune.engine.projects.corrections import corrections_of
from trickletune.engine.projects.registry import all_projects
from trickletune.engine.runs.folder import past_runs
from trickletune.engine.runs.scorecard import latest_scorecard

from tests.support.browser import (
    click,
    drop_file,
    expect_in_view,
    leave_by,
    open_page,
    open_tab,
    pick,
    project_page,
    reload,
    running_app,
    type_in,
)
from tests.support.slow_tier import PRODUCT
from tests.support.sorting import LEARNING, notes, read_csv, write_csv

MARKUP = "<img src=x onerror=alert(1)> ${1}"
LONG_WAIT_MS = 900_000
NEW_TICKETS = {
    "billing": [
        "Two payments left my account for one chair.",
        "Where can I download last year's invoices?",
        "Your price rise was never announced.",
        "The promo code took nothing off.",
        "Do I owe you anything for February?",
    ],
    "delivery": [
        "No sign of my order and it's been ten days.",
        "The courier rang once and drove off.",
        "Which day does the lorry come?",
        "The box went to my old office.",
        "Tracking claims it is in Belgium.",
    ],
    "returns": [
        "These trousers aren't for me, how do I send them back?",
        "Still no refund for the kettle I returned.",
        "May I swap the red one for black?",
        "I regret buying the treadmill.",
        "Is there a drop-off point for unwanted items?",
    ],
    "account": [
        "My password isn't accepted.",
        "Remove me from your database.",
        "I need to update my login e-mail.",
        "Somebody hacked my profile.",
        "The sign-in code never reaches me.",
    ],
    "fault": [
        "The mixer smokes when it runs.",
        "My headphones only play on one side.",
        "The handle came off in my hand.",
        "The display is dead.",
        "The pump rattles and then stops.",
    ],
    "advice": [
        "Is the sofa available in velvet?",
        "Which pillow suits a side sleeper?",
        "How many litres does the rucksack hold?",
        "Do you have anything for a wine lover?",
        "Does the lamp take ordinary bulbs?",
    ],
}
SECOND_FILE = [(text, label) for label, texts in NEW_TICKETS.items() for text in texts]


def score_file(page, file):
    page.get_by_role("button", name=re.compile("^Score it on a test file")).click()
    page.locator("#test-file input[type=file]").set_input_files(file)
    expect(page.locator("#test-file .file-preview")).to_contain_text(file.stem)
    click(page, "Score it this way")


def answer_file(page, file):
    open_tab(page, "Try")
    page.get_by_role("button", name=re.compile("^Use it on a file")).click()
    page.locator("#apply-file input[type=file]").set_input_files(file)
    expect(page.locator("#apply-file .file-preview")).to_contain_text(file.stem)
    click(page, "Answer the file")


def download_answers(page, path, timeout=None):
    expect(page.locator("#apply-status")).to_contain_text("Labelled", timeout=timeout)
    with page.expect_download() as download:
        page.locator("#apply").get_by_role("button", name="Download", exact=True).click()
    download.value.save_as(path)
    return read_csv(path)


@pytest.mark.slow(inputs=PRODUCT)
def test_a_run_is_scored_corrected_and_put_to_work(chat_model, tmp_path):
    data = write_csv(tmp_path / "notes.csv", [("text", "label"), *notes(120)])
    test = write_csv(tmp_path / "more.csv", [("text", "label"), *notes(9, seed=1), (f"{MARKUP} zzzz", MARKUP)])
    unnamed = write_csv(
        tmp_path / "new.csv",
        [("north", "south", "west"), *(("It is up there.", text, "It is over there.") for text, _ in notes(6, 2))],
    )
    with (
        running_app() as (address, _),
        open_page(address + project_page("train", chat_model, data, **LEARNING)) as page,
    ):
        click(page, "Start training")
        expect(page.locator("#status .good")).to_contain_text("It worked: it now sorts")
        [run] = past_runs()
        expect(page.locator("#runs")).to_contain_text(latest_scorecard(run).in_brief)
        expect_in_view(page, page.locator("#status"), page.locator("#score-figures"))
        page.wait_for_function("document.querySelector('#confusion-chart .plot')?.data?.[0].z.length == 3")

        score_file(page, test)
        expect(page.locator("#score-figures")).to_contain_text("10 examples of more.csv")
        expect(page.locator("#score-figures")).to_contain_text("labels that the run was never taught")
        mistake = page.locator("#score-examples tr", has_text=MARKUP)
        mistake.get_by_role("button").click()
        expect(page.get_by_label("The right reply")).to_have_value(MARKUP)
        type_in(page.get_by_label("The right reply"), "")
        click(page, "Keep as an example")
        expect(page.locator("#correction")).to_contain_text("cannot be learned")
        type_in(page.get_by_label("The right reply"), "Brid")
        click(page, "Keep as an example")
        expect(page.locator("#correction .info")).to_contain_text("'Brid' is a new label. If you meant 'bird'")
        mistake.get_by_role("button").click()
        expect(page.get_by_label("The right reply")).to_have_value(MARKUP)
        type_in(page.get_by_label("The right reply"), "bird")
        click(page, "Keep as better than its reply")
        expect(page.locator("#correction")).to_contain_text("Kept.")
        [kept] = corrections_of(all_projects()[0])
        assert (kept.messages[0]["content"], kept.reply["content"], kept.rejected["content"]) == (
            f"{MARKUP} zzzz",
            "bird",
            "fish",
        )

        answer_file(page, unnamed)
        expect(page.locator("#apply-status")).to_contain_text("not clear which column")
        pick(page, "The column of questions", "south")
        click(page, "Answer the file")
        labelled = download_answers(page, tmp_path / "labelled.csv")
        assert [(row["south"], row["answer"]) for row in labelled] == notes(6, 2)


@pytest.mark.slow(inputs=PRODUCT)
def test_a_cancelled_scoring_leaves_no_green_verdict_and_waits_to_be_asked(chat_model, questions):
    with (
        running_app() as (address, _),
        open_page(address + project_page("train", chat_model, questions, steps=2)) as page,
    ):
        click(page, "Start training")
        expect(page.locator("#status")).to_contain_text("Finished")
        expect(page.locator("#score-figures")).to_contain_text("Free text")
        with borrowed_device("cpu"):
            page.get_by_role("button", name=re.compile("^Score it on a test file")).click()
            pick(page, "What the replies are", "Free text")
            click(page, "Score it this way")
            expect(page.locator("#scoring")).to_contain_text("Waiting for the memory")
            reload(page)
            expect(page.locator("#scoring")).to_contain_text("Waiting for the memory")
            page.locator("#shown-run").get_by_role("button", name="Cancel").click()
            expect(page.locator("#scoring")).to_contain_text("Cancelled")
        expect(page.locator("#status .good")).to_have_count(0)


@pytest.mark.slow(inputs=PRODUCT)
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("shuffled", [False, True])
def test_smollm2_learns_to_sort_tickets_unless_their_labels_are_shuffled(tmp_path, shuffled):
    with (ASSETS / "samples" / "tickets.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert (len(rows), len({label for _, label in rows}), sorted(rows, key=lambda row: row[1])) == (600, 6, rows)
    with running_app() as (address, _), open_page(address) as page:
        leave_by(page, page.get_by_role("button", name=re.compile("^A shop's inbox")))
        if shuffled:
            labels = random.Random(0).sample([label for _, label in rows], len(rows))
            mixed = [(text, label) for (text, _), label in zip(rows, labels, strict=True)]
            open_tab(page, "Data")
            drop_file(page, write_csv(tmp_path / "shuffled.csv", [header, *mixed]))
            expect(page.locator("#context")).to_contain_text("shuffled.csv")
        open_tab(page, "Train")
        expect(page.locator("#plan")).to_contain_text("shuffled.csv" if shuffled else "tickets.csv")
        click(page, "Start training")
        expect(page.locator("#score-figures")).to_contain_text("Sorting into labels", timeout=LONG_WAIT_MS)
        if shuffled:
            expect(page.locator("#status .bad")).to_contain_text("It did not work")
            return
        expect(page.locator("#status .good")).to_contain_text("It worked: it now sorts")
        second = write_csv(tmp_path / "second.csv", [header, *SECOND_FILE])
        score_file(page, second)
        expect(page.locator("#score-figures")).to_contain_text("examples of second.csv", timeout=LONG_WAIT_MS)
        said = re.search(r"sorts (\d+) of (\d+)", page.locator("#status").inner_text())
        answer_file(page, second)
        labelled = download_answers(page, tmp_path / "labelled.csv", LONG_WAIT_MS)
        right = sum(row["answer"] == row["label"] for row in labelled)
        assert (right, len(labelled)) == (int(said[1]), int(said[2]))
        assert right > len(labelled) / 2

        open_tab(page, "Train")
        expect(page.locator("#score-offers")).to_contain_text("general questions, down from")
        click(page, "Mix in the base model's answers")
        expect(page.locator("#scoring")).to_contain_text("have joined your data", timeout=LONG_WAIT_MS)
        click(page, "Plan a new run")
        expect(page.locator("#plan")).to_contain_text("tickets.csv and general-answers.jsonl")
