"""Corrections on the Data tab, which come while the page is open."""

import pytest
from playwright.sync_api import expect
from trickletune.engine.data.preview import browse
from trickletune.engine.projects.corrections import corrections_of, keep_example, keep_preference
from trickletune.engine.projects.registry import project_named
from trickletune.engine.settings import Source
from trickletune.ui.data import corrections, edits, replacing
from trickletune.ui.remembering import save_form

from tests.support.browser import click, open_page, project_page, running_app
from tests.support.commands import write_jsonl
from tests.support.data import exchange
from tests.support.data_page import Page
from tests.support.slow_tier import CHAT, EXPORT, PRODUCT, TRAINER

PUSH_THE_TABLE_DOWN_JS = """() => {
    document.documentElement.style.overflowAnchor = 'none';
    document.querySelector('#data-details').style.paddingTop = '1500px';
}"""
"""Does what a chart that is drawn late does, where the browser does not make up for it."""


def correct(project, prompt, reply):
    keep_example(project, [{"role": "user", "content": prompt}], reply)


def replies(project):
    return [each.reply["content"] for each in corrections_of(project)]


def test_a_page_that_has_not_heard_of_a_correction_neither_loses_it_nor_trains_without_it(file):
    page = Page(file("pets.csv"))
    correct(page.project, "Who is Bo?", "A rat.")
    page.add(file("corrections.jsonl", '{"question": "Who?", "answer": "Me."}\n'))
    correct(page.project, "Who is Mo?", "A bat.")
    assert list(page.form.settings(page.values).sources) == page.stored
    save_form(page.visit, page.form, page.values)
    page.edit(edits.with_share, "70", index=0)
    assert (replies(page.project), page.shares) == (["A rat.", "A bat."], ["70", "", ""])


def test_removing_a_correction_can_be_undone_unless_a_newer_one_would_be_lost(file):
    page = Page(file("pets.csv"))
    correct(page.project, "Who is Bo?", "A rat.")
    correct(page.project, "Who is Mo?", "A bat.")
    first = edits.key_for(1, page.stored[1], browse(page.stored[1]).entries[0].id)
    for _ in range(2):
        page.edit(corrections.after_click, corrections.REMOVE, first)
        assert replies(page.project) == ["A bat."]
    page.undo()
    assert replies(page.project) == ["A rat.", "A bat."]

    assert "Undo" in page.edit(replacing.removed, index=1)
    correct(page.project, "Who is Jo?", "A hen.")
    assert "Undo" not in page.edit(edits.Edited)
    assert replies(page.project) == ["A hen."]


@pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + CHAT + EXPORT)
def test_corrections_appear_on_an_open_page_leave_the_test_set_and_can_be_removed(chat_model, questions, tmp_path):
    tests = write_jsonl(tmp_path / "test.jsonl", [exchange(f"Where is boat {n}?", "in port") for n in range(5)])
    address_of_data = project_page("data", chat_model, Source(path=questions))
    project = project_named("Test")
    with project.editing() as content:
        content.settings["sources"].append({"path": str(tests), "held_out": True})
    with running_app() as (address, _), open_page(address + address_of_data) as page:
        verdict, rows = page.locator("#data"), page.locator("#all-examples tbody tr")
        expect(verdict).to_contain_text("Examples learned: 20. Kept aside to be tested on, and not learned: 5.")
        correct(project, "Where is boat 2?", "<b>sunk</b>")
        keep_preference(project, [{"role": "user", "content": "What is number 7?"}], "a reef", "the sea")
        expect(verdict).to_contain_text("Examples learned: 21. Kept aside to be tested on, and not learned: 4.")
        expect(verdict).to_contain_text("tested on any more: 1. Corrected examples that have left the test set: 1.")
        click(page, "Show the corrections")
        expect(rows).to_contain_text(["<b>sunk</b>", "a reef (preferred to: the sea)"])
        expect(rows.first).to_be_in_viewport()
        page.evaluate(PUSH_THE_TABLE_DOWN_JS)
        expect(rows.first).to_be_in_viewport()
        click(page, "Remove 1")
        expect(rows).to_contain_text(["a reef"])
        expect(verdict).to_contain_text("Examples learned: 20. Kept aside to be tested on, and not learned: 5.")
        click(page, "Undo")
        expect(rows).to_have_count(2)
        assert replies(project) == ["<b>sunk</b>", "a reef"]
