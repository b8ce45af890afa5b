"""The question that Storage asks before it deletes."""

import re

import pytest
from playwright.sync_api import expect
from trickletune.ui.follower import Follower
from trickletune.ui.hardware import storage

from tests.support.browser import open_page, running_app
from tests.support.projects import added_file, project_with
from tests.support.slow_tier import CHAT, EXPORT, PLANNER, PRODUCT, READERS, TRAINER


@pytest.mark.parametrize("meanwhile", ["a drive is chosen", "another is chosen", "it is chosen", "more is added"])
def test_a_yes_that_was_on_its_way_deletes_nothing_once_its_question_is_untrue(meanwhile):
    spare, used, question = added_file("spare.csv"), added_file(), storage._Question()
    project_with("Boats", used)
    chosen = str(spare.parents[1])
    assert "spare.csv" in storage._ask_to_delete(question, chosen)[0]
    if meanwhile == "a drive is chosen":
        storage._choose_drive(question, "")
    elif meanwhile == "another is chosen":
        chosen = str(used.parent)
    elif meanwhile == "it is chosen":
        project_with("Ships", spare)
        added_file("other.csv")
    else:
        added_file("new.csv")
    assert "Nothing was deleted" in storage._remove(Follower(), question, chosen)[0]
    assert (spare.exists(), used.exists()) == (True, True)


@pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + PLANNER + READERS + CHAT + EXPORT)
def test_yes_goes_with_its_question(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no models"))
    spare, used = added_file("spare.csv"), added_file()
    project_with("Boats", used)
    with running_app() as (address, _), open_page(address + "?tab=hardware") as page:
        yes, message = page.get_by_role("button", name="Yes, delete it"), page.locator("#storage")
        section = page.get_by_role("button", name="Storage")

        def choose(name):
            expect(page.locator("#stored")).to_contain_text(name)
            page.get_by_label("To free space").click()
            page.get_by_role("option", name=re.compile(name)).click()

        def ask_about(name):
            choose(name)
            page.get_by_role("button", name="Delete it...").click()
            expect(message).to_contain_text(f"Delete this? {name}")
            expect(yes).to_be_visible()

        section.click()
        ask_about("Added data in use: boats.csv")
        expect(message).to_contain_text("The project Boats uses it")
        choose("Added data that no project uses")
        expect(yes).to_be_hidden()
        expect(message).not_to_contain_text("Delete this?")

        ask_about("Added data that no project uses")
        yes.click()
        expect(message).to_contain_text("is free again")
        expect(page.locator("#stored")).not_to_contain_text("no project uses")

        ask_about("Added data in use: boats.csv")
        page.get_by_role("button", name="Use it").click()
        expect(message).to_contain_text("New files go to")
        expect(yes).to_be_hidden()
        assert (spare.exists(), used.exists()) == (False, True)
