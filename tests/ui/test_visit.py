"""What a page remembers of its project, without a browser."""

from dataclasses import replace
from functools import partial

import gradio as gr
from trickletune.engine.projects.deleting import delete_project, deletion_consequences
from trickletune.engine.projects.registry import create_project
from trickletune.engine.settings import RULES, Settings, Source
from trickletune.ui.advanced.changes import LABELS
from trickletune.ui.form import Form
from trickletune.ui.frame import Frame
from trickletune.ui.question import Question
from trickletune.ui.remembering import save_choices
from trickletune.ui.scoring.scorings import Scorings
from trickletune.ui.train.run_list import RunList
from trickletune.ui.visit import Visit

from tests.support.projects import ended_run, project_with


def arrived(**query):
    visit = Visit()
    visit.arrive(query)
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
    assert (page.is_out_of_date, arrived(project=project.id).is_out_of_date) == (True, False)


def test_a_refused_value_does_not_keep_the_other_choices_from_being_saved():
    with gr.Blocks():
        form = Form()
        boxes = [form.add_control(name, name) for name in ("model", "lr", "steps", "stop_by", "batch")]
    typed = dict(zip(boxes, ["c/d", "abc", "7", "25:", ""], strict=True))
    assert form.usable_settings(typed, Settings(model="a/b", lr=0.1, batch=2)) == Settings(model="c/d", lr=0.1, steps=7)


def test_a_yes_deletes_nothing_once_more_would_go_than_the_question_said():
    project = project_with("Boats")
    with gr.Blocks(), gr.Tab("Projects"):
        question = Question("question")
    asked = question.ask_to_delete("Boats", partial(deletion_consequences, project), partial(delete_project, project))
    run = ended_run(project)
    assert "nothing was deleted" in question._answer(asked[question._act], "")[question._message]
    assert run.folder.exists()


def test_a_run_in_the_users_own_folder_is_followed_but_not_offered_for_deletion(tmp_path):
    project = project_with("Boats")
    ended_run(project, "Inside")
    outside = ended_run(project, "Outside", out=tmp_path / "mine")
    with gr.Blocks(), gr.Tab("Train"):
        frame = Frame()
        table = RunList(frame, Scorings()).draw(arrived(project=project.id), None)
    assert ("Delete Inside" in table, "Delete Outside" in table, "Open Outside" in table) == (True, False, True)
    with outside.exclusively(timeout=0):
        outside.events_file.write_text("")
        assert frame.follower.run_in_progress().folder == outside.folder


def test_every_setting_has_a_place_on_the_page_so_that_none_is_lost():
    on_tabs = {"keep_usable", "model", "method", "computer", "memory_gib", "preset", "stop_by", "search_minutes"}
    on_tabs |= {"objective", "reward", "reward_keys", "reward_pattern", "reward_words"}
    within_sources = {"data", "prompt_column", "response_column"}
    assert RULES.keys() - LABELS.keys() == on_tabs | within_sources | {"out"}
