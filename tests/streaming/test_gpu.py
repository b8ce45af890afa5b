"""Parity on a real card. Run with `-m gpu`."""

import pytest
import torch

from engine.streaming.devices import open_device
from engine.streaming.passes import Runner
from engine.streaming.selfcheck import self_check
from engine.weights.nf4 import cached_nf4
from tests.support.models import FAMILIES, LAYERS, LINEARS, gradients, samples, streamed, worst_error

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm card")]


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 0.02), ("bf16", 0.15)])
@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_card_gives_the_cpus_gradients(tiny, family, quantised, dtype, tolerance):
    folder = cached_nf4(tiny(family), head=True) if quantised else tiny(family)
    on_cpu, on_card = streamed(folder), streamed(folder, open_device("cuda:0"), dtype=dtype, resident=1, stash="host")
    for model in (on_cpu, on_card):
        Runner(model).accumulate(samples())
    assert worst_error(gradients(on_card), gradients(on_cpu), 2 * LAYERS * LINEARS[family]) <= tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_the_self_check_passes_on_the_card(tiny, family):
    assert self_check(tiny(family), open_device("cuda:0")) < 1e-4
