"""Open folder, with a script in the place of the desktop's own opener."""

import os
import sys

import pytest
from trickletune.ui import folders
from trickletune.ui.folders import open_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the opener is a shell script")


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Give the file in which the opener notes its arguments."""
    (programs := tmp_path / "bin").mkdir()
    for name in ("open", "xdg-open"):
        (programs / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "{tmp_path}/opened"\nexit ${{STATUS:-0}}\n')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.setattr(folders, "_LAUNCH_S", 60)
    return tmp_path / "opened"


@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_a_folders_name_stays_one_argument_and_stays_text(opened, tmp_path, monkeypatch, system):
    monkeypatch.setattr(sys, "platform", system)
    (folder := tmp_path / "a b; $HOME <i>").mkdir()
    html = open_folder(folder)
    assert opened.read_text() == f"{folder}\n"
    assert ("Opened" in html, "<i>" in html) == (True, False)


def test_windows_is_asked_to_explore_it(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "startfile", lambda *arguments: calls.append(arguments), raising=False)
    assert "Opened" in open_folder(tmp_path)
    assert calls == [(tmp_path, "explore")]


@pytest.mark.parametrize(("variable", "value"), [("DISPLAY", ""), ("PATH", "/nowhere"), ("STATUS", "3")])
def test_without_a_file_manager_the_path_is_shown(opened, tmp_path, monkeypatch, variable, value):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv(variable, value)
    html = open_folder(tmp_path)
    assert ("No file manager" in html, str(tmp_path) in html) == (True, True)


def test_a_file_or_a_missing_folder_is_never_opened(opened, tmp_path):
    assert all("no longer there" in open_folder(path) for path in (tmp_path / "gone", tmp_path / "bin" / "open"))
    assert not opened.exists()
