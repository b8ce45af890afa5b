"""On Colab and Kaggle, projects lie in the folder that outlives the machine."""

import os
import shutil

import pytest
from trickletune.engine.projects.deleting import delete_project
from trickletune.engine.projects.packing import pack_project
from trickletune.engine.projects.registry import all_projects
from trickletune.engine.projects.unpacking import unpack_project

from scripts.notebook_workspace import Workspace
from tests.support.projects import added_file, ended_run, project_with, run_names


@pytest.mark.skipif(os.name == "nt", reason="Colab and Kaggle run Linux")
def test_projects_outlive_the_machine_and_their_lock_stays_on_it(tmp_path, monkeypatch):
    kept, local = tmp_path.resolve() / "drive", tmp_path / "local"
    monkeypatch.setenv("TRICKLETUNE_HOME", str(local / "home"))
    (workspace := Workspace(kept, local))._link_kept_folders()
    ended_run(project := project_with("Boats", added_file()), "Best")
    pack = pack_project(project, tmp_path).path

    shutil.rmtree(local)
    workspace._link_kept_folders()
    assert (all_projects(), run_names(project)) == ([project], ["Best"])
    arrived = unpack_project(pack).project
    delete_project(project)
    assert [path.name for path in (kept / "projects").iterdir()] == [arrived.file.name]
    assert (workspace._last_run(), len(list((kept / "added").iterdir()))) == (arrived.runs[0].folder, 1)
