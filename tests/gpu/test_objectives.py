"""Runs on preferences and rewards on a GPU, whose tensors must not be mixed with the host's."""

import math

import pytest
from trickletune.engine.planning.estimate import exact_planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.training.loop import Trainer

from tests.objectives.test_runs import PAIRS, REWARDED
from tests.support.observer import Recorder

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "objective",
    [{"objective": "dpo"}, {"objective": "orpo"}, {"objective": "kto"}, REWARDED | {"beta": 0.1}],
    ids=lambda settings: settings["objective"],
)
def test_each_objective_trains_and_evaluates(chat_model, tmp_path, target, device, objective):
    settings = Settings(model=str(chat_model), data=PAIRS, batch=2, steps=2, holdout=0.05, lr=1e-3, **objective)
    planner, store, _ = exact_planner(settings, target=target)
    model, _, spec, autotuner, _ = open_model(planner, chat_model, recorder := Recorder())
    Trainer(model, spec, store, tmp_path, recorder, autotuner=autotuner).train()
    assert [0 < norm < math.inf for norm in recorder.of("step", "grad_norm")] == [True, True]
    assert len(recorder.of("eval", "examples")) > 1
