"""A model's files are read for their checksums no more often than trust needs."""

import json
import shutil

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.files import file_digest
from trickletune.engine.runs.fingerprint import pin_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings


@pytest.fixture
def model(chat_model, tmp_path):
    return shutil.copytree(chat_model, tmp_path / "model")


def pin(folder, model):
    """Start or resume the run in that folder. Return its checksum of the weights, and whether they were read."""
    run, progress = Run(folder) if folder.exists() else Run.create(Settings(model=str(model), out=str(folder))), []
    pin_model(run, model, lambda done, total: progress.append(done))
    return json.loads(run.fingerprint_file.read_text())["files"]["model.safetensors"], bool(progress)


def test_a_new_run_reads_only_a_model_that_has_been_touched(model, tmp_path):
    weights = model / "model.safetensors"
    assert pin(tmp_path / "first", model) == (file_digest(weights), True)
    assert pin(tmp_path / "second", model) == (file_digest(weights), False)
    weights.write_bytes(weights.read_bytes() + b"!")
    assert pin(tmp_path / "third", model) == (file_digest(weights), True)


def test_a_resumed_run_finds_a_change_that_left_no_trace_and_new_runs_learn_of_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr("trickletune.engine.files.version_of", lambda path: (0, 0, 0))
    weights = model / "model.safetensors"
    pin(tmp_path / "first", model)
    weights.write_bytes(weights.read_bytes() + b"!")
    with pytest.raises(UserError, match="has changed since this run began"):
        pin(tmp_path / "first", model)
    assert pin(tmp_path / "second", model) == (file_digest(weights), False)
