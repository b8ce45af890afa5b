"""Runs written by each released format must open and resume for good. Never regenerate what is in tests/stored.

version-1 is a six-update run of a tiny random model, cut off after its fourth update, with the adapter that the same
run reached unbroken.
"""

import shutil

from safetensors.torch import load_file

from engine.runs.folder import Run
from tests.support.commands import ROOT, events, trickletune
from tests.support.hub import stand_in_hub
from tests.support.models import worst_error
from ui.follower import RunView

STORED = ROOT / "tests" / "stored" / "version-1"


def test_a_version_1_run_opens_and_resumes(tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    view = RunView(Run(run))
    for event in Run(run).events:
        view.take(event)
    assert (len(view.steps), view.planned_steps, len(view.evals), Run(run).settings.rank) == (4, 6, 2, 2)

    model = {path.name: path.read_bytes() for path in (STORED / "model").iterdir()}
    with stand_in_hub({"example/tiny": model}, monkeypatch, tmp_path / "cache"):
        trickletune("resume", run)
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3, 4, 5, 6]
    adapters = [
        load_file(folder / "adapter_model.safetensors") for folder in (run / "adapter", STORED / "unbroken-adapter")
    ]
    assert worst_error(*adapters, 14) <= 1e-3
