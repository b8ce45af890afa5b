"""Runs that train base weights, in this process."""

from dataclasses import asdict

from trickletune.engine.data.report import Report
from trickletune.engine.data.store import TokenStore, write_store
from trickletune.engine.data.summary import Summary
from trickletune.engine.export.trained_model import write_model
from trickletune.engine.files import write_json
from trickletune.engine.planning.layout import Layout
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.opening import master_spec
from trickletune.engine.tasks import no_progress
from trickletune.engine.training.checkpoints import Checkpoints
from trickletune.engine.training.loop import Trainer

from tests.support.models import LAYERS, samples
from tests.support.observer import Recorder

ELEVATOR = {"method": "elevator", "elevator_blocks": 1, "sweeps": 2, "steps": 13}


def train(model, folder, recorder=None, layout=None, **values):
    """Start, or carry on, as the worker does."""
    values = {"batch": 5, "holdout": 0, "lr": 3e-3, "eval_every": 99} | ELEVATOR | values
    settings, run = Settings(model=str(model), out=str(folder), **values), Run(folder)
    if not folder.exists():
        Run.create(settings).data_folder.mkdir()
        write_store(run.data_folder, ((sample, sample.key, 0) for sample in samples()))
        write_json(run.data_folder / "summary.json", asdict(Summary(Report(), 64, [], "template", True)))
    state, _ = Checkpoints(folder).recover()
    spec = RunSpec(settings=settings, trained_weights=run.last_checkpoint, stage=state.stage)
    trainable = master_spec(spec, LAYERS, spec.stage)
    streamed, recorder = StreamedModel(model, layout or Layout(resident=2), Device(), trainable), recorder or Recorder()
    Trainer(streamed, spec, TokenStore(run.data_folder), folder, recorder, state).train()
    write_model(run, model, run.last_checkpoint, no_progress)
    return recorder
