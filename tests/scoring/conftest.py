import shutil

import pytest
from trickletune.engine.api.job import TrainedRun

from tests.support.commands import as_flags, trickletune
from tests.support.sorting import LEARNING, notes, write_csv

_TRAINED = {}


@pytest.fixture(autouse=True)
def torch_as_it_is(monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.imports.prepare_for_torch", lambda: None)


@pytest.fixture
def sorter(chat_model, tmp_path, tmp_path_factory):
    """Give a copy of a run that has learned to sort notes. It is trained once, in the first test's app folder."""
    if not _TRAINED:
        folder = tmp_path_factory.mktemp("sorter")
        data = write_csv(folder / "notes.csv", [("note", "kind"), *notes(120)])
        columns = ["--prompt-column", "note", "--response-column", "kind", "--keep-every", 2]
        trickletune(
            "train", "--model", chat_model, "--data", data, "--out", folder / "run", *columns, *as_flags(LEARNING)
        )
        _TRAINED["run"] = folder / "run"
    return TrainedRun(shutil.copytree(_TRAINED["run"], tmp_path / "sorter"))
