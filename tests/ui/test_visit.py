"""What a page remembers of its project, without a browser."""

from dataclasses import replace

from trickletune.engine.projects.project import stored_settings
from trickletune.engine.projects.shelf import create_project
from trickletune.engine.settings import RULES, Source
from trickletune.ui.advanced.changes import LABELS
from trickletune.ui.remembering import save_choices
from trickletune.ui.visit import Visit


def arrived(**query):
    visit = Visit()
    visit.arrive(query)
    if visit.project:
        visit.choices = stored_settings(visit.project.settings)
    return visit


def test_the_app_opens_where_the_user_was_and_each_project_where_it_was_left():
    assert (arrived().project, arrived().tab) == (None, "projects")
    one, two = create_project("One"), create_project("Two")
    for tab in ("estimate", "projects"):
        arrived(project=one.id).open_tab(tab)
    arrived(project=two.id, tab="hardware")
    assert (arrived().project, arrived().tab) == (two, "hardware")
    assert arrived(project=one.id).tab == "estimate"


def test_an_address_that_names_no_project_opens_none_and_makes_none(tmp_path):
    project = create_project("One")
    (tmp_path / "home" / "elsewhere.json").write_bytes(project.file.read_bytes())
    visit = arrived(project="../elsewhere", tab="train")
    assert (visit.project, visit.tab) == (None, "projects")
    assert "no longer there" in visit.problem


def test_a_stale_page_of_the_same_project_keeps_what_the_other_has_changed(questions):
    project = create_project("One")
    before, page, stale = project.settings, arrived(project=project.id), arrived(project=project.id)
    save_choices(page, replace(before, sources=[questions], lr=0.1))
    save_choices(stale, replace(before, steps=5))
    save_choices(page, replace(before, sources=[questions]))
    assert project.settings == replace(before, sources=[Source(path=str(questions))], steps=5)


def test_every_setting_has_a_place_on_the_page_so_that_none_is_lost():
    on_tabs = {"model", "method", "computer", "memory_gib", "preset", "stop_by"}
    within_sources = {"data", "prompt_column", "response_column"}
    assert RULES.keys() - LABELS.keys() == on_tabs | within_sources | {"out"}
