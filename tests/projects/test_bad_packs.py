"""A pack may be damaged, or made by hand. Whatever is wrong with it gets a plain message, and changes nothing."""

import json
import stat
import time
import zipfile
from pathlib import Path

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.projects.packing import pack_project
from trickletune.engine.projects.summaries import summarise
from trickletune.engine.projects.unpacking import unpack_project

from tests.support.projects import added_file, ended_run, files_below, project_with


@pytest.fixture
def members(tmp_path):
    """Return the files of a good pack, by name."""
    ended_run(project := project_with("Boats", added_file()))
    with zipfile.ZipFile(pack_project(project, tmp_path).path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def written(members, folder):
    with zipfile.ZipFile(path := folder / "changed.trickletune", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def changed(members, file, key, **changes):
    content = json.loads(members[file])
    (content[key] if key else content).update(changes)
    return members | {file: json.dumps(content)}


def assert_refused(pack, problem):
    before = files_below(pack.parent)
    with pytest.raises(UserError, match=problem):
        unpack_project(pack)
    assert files_below(pack.parent) == before


def test_a_file_outside_the_layout_is_refused(members, tmp_path):
    escapes = ("../out.txt", str(tmp_path / "out.txt"), "runs/0/../../../out.txt", "runs/0/..\\out.txt", "data/0/C:out")
    strays = ("runs/1/run.json", "runs/0/stop", "runs/0/run.json.", "runs/0/DATA.json", "adapters/5/run.json")
    for name in (*escapes, *strays):
        assert_refused(written(members | {name: "{}"}, tmp_path), "does not belong")
    for name in ("data/0/BOATS.csv", "data/0/boats.csv/inner"):
        assert_refused(written(members | {name: "x"}, tmp_path), "same name")
    link = zipfile.ZipInfo("runs/0/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert_refused(written(members | {link: str(tmp_path)}, tmp_path), "not a plain file")


@pytest.mark.parametrize(("file", "key"), [("pack.json", "settings"), ("runs/0/run.json", "given")])
def test_no_setting_can_name_the_receivers_files(file, key, members, tmp_path, monkeypatch):
    (own := tmp_path / "private" / "diary").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for path in (str(own), "private/diary", "pack:data/0/../../../private", "pack:runs/0/adapter/..", "sample:../x"):
        for change in ({"data": path}, {"sources": [path]}, {"from_adapter": path}):
            assert_refused(written(changed(members, file, key, **change), tmp_path), "not in it")
    assert_refused(written(changed(members, file, key, sources=[{"hub": "private/diary"}]), tmp_path), "is a path")


def test_the_receivers_own_run_is_never_replayed_or_written_in(members, tmp_path):
    own = ended_run(project_with("Private")).folder
    members = changed(members, "pack.json", "settings", model=str(own / "model"))
    members = changed(members, "runs/0/run.json", "settings", model=str(own / "model"), out=str(own))
    members["runs/0/data.json"] = json.dumps({"checksum": "c", "limit": 8, "earlier_run": str(own)})
    runs = [{"name": "A", "folder": f"../runs/{own.name}", "last_active": 0}]
    project = unpack_project(written(changed(members, "pack.json", None, runs=runs), tmp_path)).project
    [run] = project.runs
    assert (project.settings.replay, run.settings.replay) == (False, False)
    assert (run.settings.out, run.folder.parent, run.folder != own) == (str(run.folder), own.parent, True)
    assert json.loads(run.data_checksum_file.read_text())["earlier_run"] is None


def test_a_model_of_another_system_is_kept_but_a_network_path_is_not(members, tmp_path):
    def model_after_unpacking(model):
        pack = written(changed(members, "runs/0/run.json", "settings", model=model), tmp_path)
        return unpack_project(pack).project.runs[0].settings.model

    assert model_after_unpacking("Q:\\models\\tiny") == "Q:\\models\\tiny"
    assert Path(model_after_unpacking("\\\\localhost\\share\\tiny")).is_relative_to(tmp_path)
    assert Path(model_after_unpacking("../not an id")).resolve().is_relative_to(tmp_path / "home")


def test_a_log_with_an_impossible_time_can_still_be_listed(members, tmp_path):
    pack = written(members | {"runs/0/events.jsonl": '{"kind": "stopped", "time": 1e300}\n'}, tmp_path)
    summary = summarise(*unpack_project(pack).project.runs)
    assert (summary.state, time.strftime("%Y") in summary.when) == ("stopped", True)


def test_a_damaged_or_foreign_file_gets_a_plain_message(members, tmp_path):
    whole = (pack := written(members, tmp_path)).read_bytes()
    for content in (b"", b"question,answer", whole[:-30]):
        pack.write_bytes(content)
        assert_refused(pack, "^changed.trickletune is not a packed project")
    pack.write_bytes(whole.replace(b"At sea", b"At tea"))
    assert_refused(pack, "boats.csv has changed")
    cases = [
        ({"word/document.xml": ""}, "not a packed project"),
        (members | {"pack.json": "{"}, "not valid JSON"),
        (members | {"pack.json": " " * 2**24 + "{}"}, "too large"),
        (changed(members, "pack.json", None, runs=5), "does not describe a project"),
        (changed(members, "pack.json", None, goal="x"), "damaged .There is no goal"),
        (changed(members, "pack.json", None, format_version=2), "Update Trickletune"),
        (changed(members, "runs/0/run.json", None, format_version=2), "Update Trickletune"),
        (changed(members, "runs/0/run.json", None, given=[]), "run.json does not hold"),
        ({name: content for name, content in members.items() if "events" not in name}, "lacks its settings or its log"),
    ]
    for case, problem in cases:
        assert_refused(written(case, tmp_path), problem)
