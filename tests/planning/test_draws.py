"""A plan is made for the updates that the run really draws."""

from dataclasses import replace

import numpy as np
import pytest
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore, write_store
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning import draws
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.backbone import Backbone

from tests.support.models import streamed
from tests.support.observer import Recorder, make_trainer

CPU = Target("cpu", "CPU", 2**36, 2**36, "fp32", 0)
PREFIX = 12


@pytest.fixture
def planner(tiny, tmp_path):
    """Give a function that plans for 60 examples of 20 to 79 tokens, which all start alike."""
    random = np.random.default_rng(0)
    rows = [np.append(np.arange(PREFIX), [100 + key, *random.integers(300, size=7 + key)]) for key in range(60)]
    write_store(tmp_path, ((Sample(ids, np.arange(len(ids)) > 16), key, 0) for key, ids in enumerate(rows)))

    def make(**values):
        settings = Settings(model="m", **{"seq_len": 80, "batch": 3, "steps": 3, "holdout": 0} | values)
        return Planner(settings, load_shape(str(tiny("llama"))), CPU).for_examples(TokenStore(tmp_path))

    return make


@pytest.mark.parametrize("values", [{}, {"seed": 1}, {"skip_updates": 19}, {"holdout": 0.1}, {"dropout": 0.1}])
def test_the_plan_has_the_sizes_that_the_run_then_meets(tiny, tmp_path, monkeypatch, planner, values):
    fitter, passes, lengths = planner(**values).fitter(), [], []

    def watched(self, groups, context, real=Backbone.hidden_states):
        lengths.extend(len(sample) for group in groups for sample in group.samples)
        passes.extend([sum(map(len, groups))] if context.dropout_key else [])
        return real(self, groups, context)

    monkeypatch.setattr(Backbone, "hidden_states", watched)
    model = streamed(tiny("llama"), micro_tokens=1024)
    model.adapter.dropout = fitter.settings.dropout
    make_trainer(model, fitter.settings, tmp_path, Recorder()).train()
    assert len(passes) == 3
    assert (fitter.work.update_tokens, fitter.work.longest) == (max(passes), max(lengths))
    assert max(passes) < 79 + 78 + 77 - 2 * PREFIX


def test_a_very_long_run_is_planned_for_the_worst_case(planner, monkeypatch):
    monkeypatch.setattr(draws, "_MOST_FOLLOWED", 60)
    work = planner(steps=21).fitter().work
    assert (work.update_tokens, work.longest) == (79 + 78 + 77, 79)


def test_a_length_limit_must_suit_every_example_so_that_the_run_can_be_continued(planner):
    brief = planner(steps=1, batch=1, memory_gib=1)
    fitter = brief.fitter()
    tight = replace(brief, target=replace(CPU, library_bytes=brief.budget - fitter.peak(fitter.leanest())))
    assert fitter.work.longest < 79
    assert tight.plan().fits
    assert not tight._fits_with(fitter.settings, {"seq_len": 79})
