"""Deleting a project, and deleting added data under Storage."""

import pytest
from trickletune.engine.data.report import Report
from trickletune.engine.errors import UserError
from trickletune.engine.places import choose_home
from trickletune.engine.projects.deleting import delete_project, deletion_consequences
from trickletune.engine.projects.registry import all_projects
from trickletune.engine.projects.storage import stored_things
from trickletune.engine.runs.folder import past_runs

from tests.support.projects import added_file, ended_run, files_below, project_with


def test_only_what_is_the_projects_alone_goes(tmp_path):
    on_old_drive, shared, learned, unused = (added_file(f"{name}.csv") for name in ("old", "shared", "learned", "free"))
    choose_home(str(tmp_path))
    earlier, for_outside = added_file("earlier.csv"), added_file("outside.csv")
    (own := tmp_path / "mine.csv").write_text("mine")
    project, other = project_with("Boats", on_old_drive, shared, learned, own), project_with("Other", shared)
    others_run = ended_run(other, data=str(learned))
    ended_run(project, "Early", data=str(earlier))
    outside = ended_run(project, "Away", data=str(for_outside), out=str(tmp_path / "my run"))

    runs, data, stays, _ = deletion_consequences(project)
    assert (runs.startswith("Its run goes"), runs.endswith(": Early.")) == (True, True)
    assert data.endswith(": earlier.csv, old.csv.")
    assert stays == f"Away stays in the folder that you chose for it, {outside.folder}"
    delete_project(project)
    assert (all_projects(), [run.folder for run in past_runs()]) == ([other], [others_run.folder])
    assert not any(path.parent.exists() for path in (on_old_drive, earlier))
    assert all(path.exists() for path in (shared, learned, unused, own, for_outside, outside.events_file))


def test_runs_that_build_on_each_other_go_whatever_their_order():
    project = project_with("Boats")
    base = ended_run(project)
    middle = ended_run(project, model=str(base.folder / "model"))
    ended_run(project, from_adapter=str(middle.folder / "adapter"))
    base.events_file.touch()  # which makes it the first in the list
    project_with("Next", model=str(base.folder / "model"))
    assert any(line.startswith("The project Next starts from") for line in deletion_consequences(project))
    delete_project(project)
    assert past_runs() == []


@pytest.mark.parametrize("obstacle", ["training", "needed", "needed from outside"])
def test_a_refusal_comes_before_anything_is_deleted(obstacle, tmp_path):
    project = project_with("Boats", added_file())
    base = ended_run(project, "Base")
    ended_run(project)
    if obstacle == "training":
        base.events_file.write_text("")
        problem = "Base is training"
    elif obstacle == "needed":
        ended_run(project_with("Other"), "Child", model=str(base.folder / "model"))
        problem = "Child, of the project Other, needs the result of Base"
    else:
        ended_run(project, model=str(base.folder / "model"), out=str(tmp_path / "my run"))
        problem = "my run needs the result of Base"
    before = files_below(tmp_path)
    with base.exclusively(timeout=0), pytest.raises(UserError, match=problem):
        delete_project(project)
    assert files_below(tmp_path) == before


def test_data_stays_if_a_project_that_cannot_be_read_may_use_it():
    data = added_file()
    project_with("Later", data).file.write_text('{"format_version": 2}')
    delete_project(project_with("Boats", data))
    assert data.exists()


def test_storage_names_the_projects_that_use_added_data_and_lists_the_rest_apart():
    used, learned, unused = added_file("boats.csv"), added_file("earlier.csv"), added_file("spare.csv")
    project, _ = project_with("Boats", used), project_with("Ships", used)
    ended_run(project, "Best", data=str(learned))
    things = {thing.name: thing for thing in stored_things()}
    in_use, spare = things["Added data in use: boats.csv"], things["Added data that no project uses"]
    assert "Best, of the project Boats" in things
    assert all(f"The project {name} uses it" in in_use.consequence for name in ("Boats", "Ships"))
    assert "Runs of the project Boats learned from it" in things["Added data in use: earlier.csv"].consequence
    spare.delete()
    assert [path.exists() for path in (used, learned, unused)] == [True, True, False]

    in_use.delete()
    assert [source.name for source in project.settings.sources] == ["boats.csv"], "and not the sample"
    with pytest.raises(UserError, match=r"^boats.csv has been deleted.*add it again"):
        list(Report().read(project.settings.sources, None))
