"""Parity, the budget and running out of memory, at a 32B model's width. These need a real CUDA or ROCm GPU."""

import gc

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM
from trickletune.engine.check.trial_model import write_random_model
from trickletune.engine.hardware.target import find_target
from trickletune.engine.planning.catalogue import catalogue, load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.devices import open_device
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.training.loop import Trainer
from trickletune.engine.units import MIB
from trickletune.engine.weights.meta_model import linears_in
from trickletune.engine.weights.nf4 import cached_nf4

from benchmarks.contenders.ours import token_store
from benchmarks.random_examples import random_examples
from tests.support.models import (
    accumulate,
    gradients,
    samples,
    stock_gradients,
    stock_with_adapter,
    streamed,
    worst_error,
)
from tests.support.observer import Recorder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm card")]


def wide_model(folder, layers):
    """Blocks of a 32B model's size, with a small vocabulary."""
    config = catalogue()["Qwen/Qwen2.5-32B"].config | {"num_hidden_layers": layers, "vocab_size": 1024}
    write_random_model(folder, config)
    return folder


@pytest.mark.parametrize("quantised", [False, True])
def test_parity_at_a_32b_layers_size(tmp_path, quantised):
    folder = wide_model(tmp_path / "model", 3)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if quantised:
        folder = cached_nf4(folder, head=False)
        for _, linear in linears_in(base.model.layers, ""):
            packed, state = quantize_4bit(linear.weight.bfloat16(), quant_type="nf4", compress_statistics=True)
            linear.weight.data = dequantize_4bit(packed, state).float()
    layout = {"dtype": "bf16", "tile_weights": 2**25, "micro_tokens": 128}
    model, batch = streamed(folder, open_device("cuda:0"), **layout), samples([(100, 50), (120, 2), (64, 63)])
    with torch.no_grad():  # at this width, the usual test values would drown the base model
        for parameter in model.adapter.parameters.values():
            parameter.mul_(0.1)
    loss = accumulate(model, batch)
    expected_loss, expected = stock_gradients(stock_with_adapter(model, base, tmp_path), batch)
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert worst_error(gradients(model), expected, 42) <= 0.1


@pytest.mark.parametrize("squeezed", [False, True])
def test_the_budget_holds_and_running_out_of_memory_is_survived(tmp_path, squeezed):
    folder, recorder = wide_model(tmp_path / "model", 6), Recorder()
    store = token_store(random_examples(8, 512), tmp_path / "tokens")
    settings = Settings(model=str(folder), device="cuda:0", memory_gib=7, batch=2, steps=4, holdout=0, seq_len=512)
    planner = Planner(settings, load_shape(str(folder)), find_target("cuda:0")).for_examples(store)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        model, _, spec, autotuner, _ = open_model(planner, folder, recorder)
        trainer = Trainer(model, spec, store, tmp_path, recorder, autotuner=autotuner)
        if squeezed:  # as if another program had taken the rest
            model.device.limit_memory(torch.cuda.memory_reserved() + 64 * MIB)
        trainer.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert recorder.of("step", "step") == [1, 2, 3, 4]
    assert max(recorder.of("step", "peak_gib")) <= 7
    assert any("ran out" in message for message in recorder.of("tuned", "message")) == squeezed
