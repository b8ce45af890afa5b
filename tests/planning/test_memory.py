"""Checks the memory model against the tensors that really exist."""

import numpy as np
import pytest
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.memory import device_parts
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.workload import Sizes, Workload, stored_bytes
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.adapter import AdapterSpec, adapted_linears
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.streaming.model import measure_weights
from trickletune.engine.weights.meta_model import MetaModel

from tests.support.memory import PeakOfNewTensors
from tests.support.models import FAMILIES, LAYERS, accumulate, evaluate, replica, samples, streamed

CPU = Target("cpu", "CPU", 2**40, 2**40, "fp32", 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("targets", ["attention", "all"])
def test_weights_and_adapter_are_counted_exactly(tiny, family, targets):
    shape, model = load_shape(str(tiny(family))), streamed(tiny(family), spec=AdapterSpec(rank=4, targets=targets))
    assert shape.adapter_weights(4, targets) == sum(p.numel() for p in model.adapter.parameters.values())
    assert stored_bytes(shape, False, False) == measure_weights(tiny(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layers_name_selects_the_weights_that_the_planner_counts(tiny, family):
    shape, meta_model = load_shape(str(tiny(family))), MetaModel(tiny(family))
    counted = {name: shape.adapter_weights(1, name) for name in shape.layer_names(shape.has_experts)}
    assert sum(counted.values()) == shape.adapter_weights(1, "all")
    assert counted == {
        name: sum(sum(linear.weight.shape) for linear in adapted_linears(meta_model, name).values()) for name in counted
    }


@pytest.mark.parametrize(("layout", "dropout"), [({}, 0.0), ({"no_recompute": LAYERS, "dtype": "bf16"}, 0.1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_activations_are_bounded_and_not_wildly_overstated(tiny, family, layout, dropout):
    batch = samples([(100, 99)] * 4)
    model = streamed(tiny(family), spec=AdapterSpec(rank=4, dropout=dropout), micro_tokens=200, **layout)
    accumulate(model, batch[:1])  # gradients and the dequantising buffer are counted apart
    with PeakOfNewTensors() as measured:
        accumulate(model, batch)
    work = Workload(
        shape=load_shape(str(tiny(family))),
        trained_parameters=0,
        rank=4,
        dropout=dropout > 0,
        sizes=Sizes(),
        quantised=False,
        longest=100,
        update_tokens=int(np.sum([len(sample) for sample in batch])),
    )
    parts = device_parts(work, model.layout, CPU)
    assert 1 <= (parts["activations"] + parts["block inputs"]) / measured.peak <= 1.6


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_5_text", "gemma4_text"])
def test_evaluation_stays_within_its_phase(tiny, family):
    batch, settings = samples([(100, 99)] * 4), Settings(model="m", rank=4, batch=4, seq_len=100)
    work = Planner(settings, load_shape(str(tiny(family))), CPU).fitter().work
    model = streamed(tiny(family), spec=AdapterSpec(rank=4), micro_tokens=200)
    evaluate(model, batch[:1])  # the dequantising buffer is counted apart
    with PeakOfNewTensors() as measured:
        evaluate(model, batch)
    assert 1 <= device_parts(work, model.layout, CPU, "evaluate")["activations"] / measured.peak <= 2.6


@pytest.mark.parametrize("method", ["elevator", "full"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_5_text", "gemma4_text"])
def test_training_base_weights_is_counted(tiny, family, method):
    batch, settings = samples([(100, 99)] * 4), Settings(model="m", method=method, batch=4, seq_len=100)
    work = Planner(settings, load_shape(str(tiny(family))), CPU).fitter().work
    spec = MasterSpec(blocks=range(2), everything=method == "full")
    model = streamed(tiny(family), spec=spec, micro_tokens=200, no_recompute=LAYERS)
    assert work.trained_parameters == sum(parameter.numel() for parameter in model.parameters.values())
    replica(model).zero_gradients()  # which are counted apart
    with PeakOfNewTensors() as measured:
        accumulate(model, batch)
    assert 1 <= device_parts(work, model.layout, CPU)["activations"] / measured.peak <= 1.7
