"""Projects from the command line and from Python."""

import json

import pytest
from trickletune.engine.cli import main

from tests.support.commands import assume_speed_tested
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, READERS, TRAINER
from trickletune import Project, UserError


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Give a function that runs a command in this process, and returns its stdout or, if it is refused, its stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        found, printed = main(None, list(map(str, arguments))), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def test_a_project_is_made_copied_packed_and_deleted(command, questions):
    def names():
        return sorted(project["name"] for project in json.loads(command("project", "list", "--json")))

    assert "no projects yet" in command("project", "list")
    assert "no file at absent.csv" in command("project", "new", "Boats", "--data", "absent.csv", status=2)
    command("project", "new", "Boats", "--goal", "format", "--data", questions, "--lr", 0.5)
    command("project", "change", "Boats", "--lr", 0.01)
    command("project", "rename", "boats", "Ships")
    command("project", "copy", "Ships")
    assert "Ships.trickletune" in command("project", "pack", "Ships")
    command("project", "unpack", "Ships.trickletune", "--name", "Arrived")
    shown = json.loads(command("project", "show", "Arrived", "--json"))
    assert (shown["goal"], shown["data"], shown["runs"]) == ("format", "questions.jsonl", [])
    assert (shown["settings"]["rank"], shown["settings"]["lr"]) == (8, 0.01)
    assert "add --yes" in command("project", "delete", "Ships", status=2)
    assert names() == ["Arrived", "Ships", "Ships, copy"]
    command("project", "delete", "Ships", "--yes")
    assert (names(), questions.exists()) == (["Arrived", "Ships, copy"], True)
    assert "no project called Ships" in command("train", "--project", "Ships", status=2)
    assert "Add --project" in command("train", "--model", "a/b", "--name", "Best", status=2)


def test_runs_are_shown_renamed_and_compared(command, release):
    command("project", "rename", "First project", "Best", "--run", "lora-finished")
    assert "\nBest  " in command("project", "show", "First project")
    assert "paused at 5 of 12" in command("project", "compare", "First project", "best", "full-paused")
    assert "has no run called Worst" in command("project", "compare", "First project", "Best", "Worst", status=2)
    assert "already has a run" in command("train", "--project", "First project", "--name", "best", status=2)


def test_an_estimate_takes_the_projects_choices_and_flags_override_them(command, chat_model):
    assume_speed_tested()
    project = Project.create("Boats", model=chat_model, rank=4, lr=0.01, device="cpu")
    settings = json.loads(command("estimate", "--project", "Boats", "--rank", 2, "--json"))["settings"]
    assert (settings["model"], settings["rank"], settings["lr"]) == (str(chat_model), 2, 0.01)
    assert project.settings.rank == 4
    assert "data" in command("train", "--project", "Boats", status=2).lower()


def test_new_data_replaces_the_old_with_its_columns(tmp_path):
    project = Project.create("Boats", sources=[tmp_path / "a.csv", tmp_path / "b.csv"])
    project.change(prompt_column="q")
    assert [source.prompt_column for source in project.settings.sources] == ["q", "q"]
    project.change(data=tmp_path / "c.csv")
    assert [(source.name, source.prompt_column) for source in project.settings.sources] == [("c.csv", None)]
    with pytest.raises(UserError, match="Did you mean 'rank'"):
        project.change(rnak=4)


@pytest.mark.slow(inputs=ENGINE, ignores=TRAINER + READERS + CHAT + EXPORT)
def test_a_project_is_trained_and_packed_from_python(chat_model, questions, tmp_path):
    assume_speed_tested()
    project = Project.create("Boats", model=chat_model, data=questions, steps=2, holdout=0.3, device="cpu")
    assert project.plan().fits
    first, second = project.train(), project.train("Away", lr=0.01, out=tmp_path / "my run")
    first.rename("Plain")
    assert [(run.name, run.state) for run in project.runs] == [("Away", "finished"), ("Plain", "finished")]
    assert (second.settings.lr, project.settings.lr, Project.list()) == (0.01, None, [project])
    assert "on the same test" in project.compare("Plain", second).verdict

    pack = project.pack(tmp_path).path
    project.delete()
    arrived = Project.unpack(pack)
    more = arrived.train(from_adapter=arrived.run("Plain").adapter)
    assert (more.name, more.state, Project.open("boats")) == ("Run 3", "finished", arrived)
