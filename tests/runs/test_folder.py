import json

import pytest

from engine.errors import UserError
from engine.files import whole_folder
from engine.runs.events import append_event
from engine.runs.folder import Run
from engine.settings import Settings


@pytest.mark.parametrize(
    "stored", [{"format_version": 1, "model": "a/b"}, {"format_version": 1, "settings": {"model": "a/b"}}]
)
def test_a_users_folder_that_looks_like_a_run_is_left_alone(tmp_path, stored):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.jsonl").write_text("mine")
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="already in use"):
        Run.create(Settings(model="a/b", out=tmp_path))
    assert (tmp_path / "data" / "mine.jsonl").read_text() == "mine"


def test_a_run_that_never_trained_can_be_started_again(tmp_path):
    settings = Settings(model="a/b", out=tmp_path / "run")
    append_event(Run.create(settings).events_file, "failed")
    run = Run.create(settings)
    assert run.events == []
    with run.exclusively(timeout=0), pytest.raises(UserError, match="already in use"):
        Run.create(settings)
    append_event(run.events_file, "step")
    with pytest.raises(UserError, match="already in use"):
        Run.create(settings)


def test_a_folder_held_open_for_a_moment_is_still_published(tmp_path, monkeypatch):
    rename, failures = type(tmp_path).rename, [PermissionError()]

    def flaky(path, target):
        if failures:
            raise failures.pop()
        return rename(path, target)

    monkeypatch.setattr(type(tmp_path), "rename", flaky)
    with whole_folder(tmp_path / "adapter") as draft:
        (draft / "weights").write_text("kept")
    assert (tmp_path / "adapter" / "weights").read_text() == "kept"
