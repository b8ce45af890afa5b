"""Making, naming, listing and editing projects, and the first project that gathers what came before."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.projects.copying import copy_project
from trickletune.engine.projects.deleting import delete_project
from trickletune.engine.projects.labels import LABEL_FILE, LONGEST_NAME
from trickletune.engine.projects.registry import all_projects, create_project, project_named, rename_project
from trickletune.engine.projects.summaries import summarise
from trickletune.engine.runs.folder import past_runs

from tests.support.projects import added_file, ended_run, files_below, project_with, run_names


def test_the_release_appears_as_a_first_project_and_none_of_its_files_changes(release):
    before = files_below(release)
    [project] = all_projects()
    settings, states = project.settings, {each.name: each.state for each in map(summarise, project.runs)}
    assert (project.name, settings.model) == ("First project", str(release / "tiny-instruct"))
    assert (settings.rank, settings.lr, settings.preset) == (2, 0.01, "quick")
    assert [source.name for source in settings.sources] == ["boats.csv"]
    expected = {run.name: run.name.partition("-")[2] for run in (release / "runs").iterdir()}
    assert states == expected | {"elevator-killed": "interrupted", "Run of 29 Dec, 14:17:23": "finished"}
    after = files_below(release)
    del after[project.file]
    assert after == before


def test_the_release_opens_even_if_its_model_is_gone_or_its_choices_are_damaged(release):
    shutil.rmtree(release / "tiny-instruct")
    [project] = all_projects()
    assert project.settings.model == str(release / "tiny-instruct")
    project.file.unlink()
    (release / "app" / "choices.json").write_text("{")
    [project] = all_projects()
    assert (len(project.runs), project.settings.model) == (12, project.runs[0].settings.model)


def test_a_deleted_first_project_stays_deleted(release):
    delete_project(*all_projects())
    assert (all_projects(), past_runs(), (release / "app" / "choices.json").exists()) == ([], [], True)


def test_a_run_whose_project_or_label_is_lost_is_still_listed():
    lost, kept = project_with("Lost"), project_with("Kept")
    ended_run(lost, "Orphan")
    unlabelled = ended_run(kept)
    lost.file.unlink()
    (unlabelled.folder / LABEL_FILE).write_text("[]")
    assert (len(project_named("Other runs").runs), kept.runs) == (2, [])
    assert "Orphan" in run_names(project_named("Other runs"))


def test_a_run_that_is_half_deleted_makes_no_project():
    run = ended_run(project := project_with("Boats"))
    for name in (LABEL_FILE, "run.json"):  # its log goes last
        (run.folder / name).unlink()
    assert all_projects() == [project]


def test_names_are_tidied_and_are_told_apart_without_case():
    project = create_project("  Шип\t../<b>\n e\u0301 ")
    assert (project.name, project_named("шип ../<B> É")) == ("Шип ../<b> é", project)
    for name, problem in (("ШИП ../<b> é", "already a project"), (" \n", "is empty"), ("x" * 81, "81 characters")):
        with pytest.raises(UserError, match=problem):
            create_project(name)
    with pytest.raises(UserError, match=r"no project called Dog\. These exist: Шип"):
        project_named("Dog")
    rename_project(project, project.name.upper())
    assert [each.name for each in all_projects()] == ["ШИП ../<B> É"]


def test_runs_are_numbered_and_no_two_of_a_project_share_a_name():
    project = project_with("Boats")
    first, second = ended_run(project), ended_run(project)
    first.delete()
    third = ended_run(project)
    project.rename_run(second, "Best")
    assert sorted(run_names(project)) == ["Best", "Run 3"]
    with pytest.raises(UserError, match="already has a run called best"):
        project.rename_run(third, "best")
    assert project.run_named("BEST").folder == second.folder


def test_a_copy_has_the_choices_and_no_runs_and_goes_its_own_way():
    original = project_with("Boats", added_file(), rank=4)
    original.choose(goal="format")
    ended_run(original)
    copy = copy_project(original)
    assert (copy.name, copy.goal, copy.settings, copy.runs) == ("Boats, copy", "format", original.settings, [])
    assert copy_project(original).name == "Boats, copy 2"
    copy.choose(replace(copy.settings, rank=8))
    assert original.settings.rank == 4
    assert len(copy_project(create_project("x" * LONGEST_NAME)).name) == LONGEST_NAME


_EDITOR = """
import sys
from trickletune.engine.projects.project import Project
print(flush=True)
for _ in range(15):
    with Project(sys.argv[1]).editing() as content:
        content.settings["seed"] = content.settings.get("seed", 0) + 1
"""


def test_edits_from_threads_and_processes_at_once_lose_nothing():
    project = project_with("Boats")

    def edit(number):
        with project.editing() as content:
            content.settings["seed"] = content.settings.get("seed", 0) + 1
        rename_project(project, f"Boats {number}")
        return copy_project(project_named("Model")).name

    project_with("Model")
    with subprocess.Popen([sys.executable, "-c", _EDITOR, project.id], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(4) as threads:
            copies = set(threads.map(edit, range(15)))
    assert (other.returncode, project.settings.seed, len(copies)) == (0, 30, 15)


@pytest.mark.parametrize("content", ["", "[]", '{"name": "A", "settings": {"model": "a/b", "rank": "x"}}'])
def test_a_damaged_project_keeps_its_runs_and_its_file(content):
    ended_run(project := project_with("Boats"), "Best")
    project.file.write_text(content)
    assert (all_projects(), run_names(project)) == ([project], ["Best"])
    for action in (copy_project, lambda project: project.choices_with({})):
        with pytest.raises(UserError, match=r"is damaged.*Its runs are safe"):
            action(project)
    rename_project(project, "Mended")
    [kept] = project.file.parent.glob("*.damaged-*")
    assert (project.damage, kept.read_text()) == (None, content)


def test_a_later_versions_project_is_refused_and_left_alone():
    later, other = project_with("Later"), project_with("Other")
    ended_run(later)
    later.file.write_text(content := json.dumps({"format_version": 2}))
    for action in (lambda project: rename_project(project, "New"), delete_project, copy_project):
        with pytest.raises(UserError, match="Update Trickletune"):
            action(later)
    assert (later.file.read_text(), len(past_runs()), project_named("Other")) == (content, 1, other)
