"""The memory model against the tensors that really exist."""

import json

import numpy as np
import pytest

from engine.hardware.target import Target
from engine.planning.memory import Workload, device_parts, stored_bytes
from engine.planning.shapes import shape_from_config
from engine.streaming.adapter import AdapterSpec
from engine.streaming.model import measure_weights
from engine.streaming.passes import Runner
from tests.support.memory import PeakOfNewTensors
from tests.support.models import FAMILIES, LAYERS, samples, streamed

CPU = Target("cpu", "CPU", 2**40, 2**40, "fp32", 0)


def shape_of(folder):
    return shape_from_config(json.loads((folder / "config.json").read_text()), "tiny")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("targets", ["attention", "all"])
def test_weights_and_adapter_are_counted_exactly(tiny, family, targets):
    shape, model = shape_of(tiny(family)), streamed(tiny(family), spec=AdapterSpec(rank=4, targets=targets))
    assert shape.adapter_weights(4, targets) == sum(p.numel() for p in model.adapter.parameters.values())
    assert stored_bytes(shape, False, False) == measure_weights(tiny(family))


@pytest.mark.parametrize(("layout", "dropout"), [({}, 0.0), ({"kept": LAYERS, "dtype": "bf16"}, 0.1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_activations_are_bounded_and_not_wildly_overstated(tiny, family, layout, dropout):
    batch = samples([(100, 99)] * 4)
    model = streamed(tiny(family), spec=AdapterSpec(rank=4, dropout=dropout), micro_tokens=200, **layout)
    Runner(model).accumulate(batch[:1])  # gradients and the decoding buffer are counted apart
    with PeakOfNewTensors() as measured:
        Runner(model).accumulate(batch)
    work = Workload(
        shape=shape_of(tiny(family)),
        adapter_weights=0,
        rank=4,
        dropout=dropout > 0,
        block_bytes=0,
        head_bytes=0,
        quantised=False,
        longest=100,
        update_tokens=int(np.sum([len(sample) for sample in batch])),
    )
    parts = device_parts(work, model.layout, CPU)
    assert 1 <= (parts["activations"] + parts["block inputs"]) / measured.peak <= 1.6
