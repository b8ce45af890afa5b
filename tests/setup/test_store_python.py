"""The Microsoft Store's Python, whose writes to the app's usual folder Windows hides inside its package."""

import json
import sys
from pathlib import Path

import platformdirs
import pytest
from trickletune.engine.hardware.computer import describe_computer
from trickletune.engine.hardware.diagnoses import diagnose
from trickletune.engine.hardware.target import Target
from trickletune.engine.places import choose_home, home, homes, own_folder, runs_inside_store_python
from trickletune.engine.runs.folder import past_runs

PACKAGE = "PythonSoftwareFoundation.Python.{}.{}".format(*sys.version_info)
STORE_PYTHON = rf"C:\Program Files\WindowsApps\{PACKAGE}_3.11.2544.0_x64__qbz5n2kfra8p0"


@pytest.fixture
def local(tmp_path, monkeypatch):
    """Give the user's %LOCALAPPDATA%."""
    folder = tmp_path / "AppData" / "Local"
    monkeypatch.delenv("TRICKLETUNE_HOME")
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(platformdirs, "user_data_path", lambda name, author: folder / name)
    return folder


def hidden_folder(local):
    return local / "Packages" / f"{PACKAGE}_qbz5n2kfra8p0" / "LocalCache" / "Local" / "trickletune"


def store_run(folder):
    (folder / "runs" / "first").mkdir(parents=True)
    (folder / "runs" / "first" / "events.jsonl").touch()


def test_runs_that_windows_hid_are_listed_under_another_python(local):
    store_run(hidden_folder(local))
    assert (len(past_runs()), home()) == (1, local / "trickletune")
    assert runs_inside_store_python() == [hidden_folder(local) / "runs"]
    found = diagnose(describe_computer(), Target("cpu", "CPU", 1, 1, "fp32", 0))
    assert any(f"Windows deletes the runs in {hidden_folder(local) / 'runs'}" in each.problem for each in found)


def test_a_drive_that_was_chosen_under_store_python_stays_in_use(local, tmp_path):
    store_run(drive := tmp_path / "D" / "Trickletune")
    hidden_folder(local).mkdir(parents=True)
    places = {"format_version": 1, "folders": [str(drive), str(local / "trickletune")]}
    (hidden_folder(local) / "places.json").write_text(json.dumps(places))
    assert (len(past_runs()), home()) == (1, drive)
    choose_home("")
    assert (len(past_runs()), home()) == (1, local / "trickletune")


def test_store_python_writes_where_windows_does_not_redirect(local, monkeypatch):
    for view in (hidden_folder(local), local / "trickletune"):  # it sees one old run at both paths
        store_run(view)
    with monkeypatch.context() as store:
        store.setattr(sys, "base_prefix", STORE_PYTHON)
        assert not own_folder().is_relative_to(local)
        store_run(written := home())
        assert len(past_runs()) == 2
    assert written in homes()[1:]
