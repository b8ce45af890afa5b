"""A run's stored paths are understood on any system, whichever one wrote them."""

import json

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.files import write_json
from trickletune.engine.runs import fingerprint
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.weights.names import public_name

HOMES = ["C:\\Users\\Zoë\\", "\\\\server\\share\\Zoë\\", "/home/zoë/"]
REVISION = "c" * 40


def path_in(home, *parts):
    return home + home[-1].join(parts)


def snapshot_in(home):
    return path_in(home, "hub", "models--someone--tiny", "snapshots", REVISION)


def run_from_elsewhere(model, folder):
    run = Run.create(Settings(model="someone/tiny"))
    stored = json.loads((run.folder / "run.json").read_bytes())
    stored["settings"]["model"] = model
    write_json(run.folder / "run.json", stored)
    write_json(run.fingerprint_file, {"folder": folder, "files": {}})
    return run


@pytest.mark.parametrize("home", HOMES)
def test_no_part_of_a_users_path_is_published(home):
    assert public_name(path_in(home, "models", "tiny")) == "tiny"
    assert public_name(snapshot_in(home)) == "someone/tiny"


@pytest.mark.parametrize("home", HOMES)
def test_a_model_folder_on_another_computer_is_asked_for(home):
    folder = path_in(home, "models", "tiny")
    with pytest.raises(UserError, match="--model FOLDER") as refusal:
        fingerprint.require_model(run_from_elsewhere(folder, folder))
    assert folder in str(refusal.value)


@pytest.mark.parametrize("home", HOMES)
def test_a_hub_model_is_downloaded_at_the_revision_that_the_run_began_on(monkeypatch, home):
    monkeypatch.setattr(fingerprint, "fetch_model", lambda model, on_progress, revision: (model, revision))
    assert fingerprint.model_folder(run_from_elsewhere("someone/tiny", snapshot_in(home))) == ("someone/tiny", REVISION)
