"""Whole runs on a GPU: the optimizers, resuming, the budget, and what happens when memory is short."""

import numpy as np
import pytest
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore, write_store
from trickletune.engine.errors import Stopped
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.memory import device_parts
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.training.checkpoints import Checkpoints
from trickletune.engine.training.loop import Trainer
from trickletune.engine.units import GIB

from tests.support.models import VOCAB, accumulate, cached, next_logits, samples, streamed
from tests.support.observer import Recorder, make_trainer, trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("optimizer_on", ["device", "host"])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_stopped_and_resumed_run_has_the_cpus_losses(tiny, tmp_path, device, optimizer, optimizer_on):
    if (optimizer, optimizer_on) == ("adamw8bit", "device") and not device.traits.has_8bit_optimizer:
        pytest.skip("the planner puts it on the host")
    folders = [tmp_path / name for name in ("cpu", "gpu")]
    on_cpu, before, after = Recorder(), Recorder(stop_after=2), Recorder()
    layout, spec = {"optimizer": optimizer, "optimizer_on": optimizer_on}, AdapterSpec(rank=16)
    for folder in folders:
        folder.mkdir()
    trainer(streamed(tiny("llama"), spec=spec, optimizer=optimizer), folders[0], on_cpu)[0].train()
    first, settings = trainer(streamed(tiny("llama"), device, spec, **layout), folders[1], before)
    with pytest.raises(Stopped):
        first.train()
    state, _ = Checkpoints(folders[1]).recover()
    model = streamed(tiny("llama"), device, spec, **layout)
    model.adapter.load(Checkpoints(folders[1]).folder(state.step))
    make_trainer(model, settings, folders[1], after, state).train()
    losses = before.of("step", "loss") + after.of("step", "loss")
    assert losses == pytest.approx(on_cpu.of("step", "loss"), rel=1e-2 if optimizer == "adamw8bit" else 1e-3)


def planned_run(folder, target, scratch, recorder, **values):
    """Open a model as a worker does, and return it with its trainer."""
    write_store(scratch, ((sample, sample.key, 0) for sample in samples([(200, 150)] * 8)))
    store, settings = TokenStore(scratch), Settings(model=str(folder), batch=4, steps=4, holdout=0, **values)
    planner = Planner(settings, load_shape(str(folder)), target).for_examples(store)
    model, _, spec, autotuner, _ = open_model(planner, folder, recorder)
    return model, Trainer(model, spec, store, scratch, recorder, autotuner=autotuner)


@pytest.mark.parametrize("method", ["lora", "qlora", "elevator", "full"])
def test_each_method_trains_as_planned(tiny, tmp_path, target, device, method):
    recorder = Recorder()
    model, run = planned_run(tiny("llama"), target, tmp_path, recorder, method=method, lr=1e-3)
    run.train()
    losses = recorder.of("step", "loss")
    assert (len(losses), model.layout.dtype) == (4, target.fast_dtype)
    assert losses[-1] < losses[0]
    assert min(recorder.of("step", "peak_gib")) > 0


def test_running_out_of_memory_is_survived(tiny, tmp_path, target, device, simulated):
    recorder = Recorder()
    model, run = planned_run(tiny("llama"), target, tmp_path, recorder)
    before = simulated.peak = simulated.allocated
    accumulate(model, samples([(200, 150)] * 4))
    model.device.limit_memory(before + int(0.8 * (simulated.peak - before)))
    run.train()
    assert recorder.of("step", "step") == [1, 2, 3, 4]
    assert any("ran out" in message for message in recorder.of("tuned", "message"))


def test_another_program_that_fills_the_gpu_is_noticed(tiny, tmp_path, target, device, simulated, monkeypatch):
    if simulated.profile.build == "mps":
        pytest.skip("a Mac's GPU has no memory of its own")
    recorder = Recorder()
    _, run = planned_run(tiny("llama"), target, tmp_path, recorder)
    monkeypatch.setattr(simulated, "others", simulated.total - GIB // 10)
    run.train()
    assert any("Another program needs memory" in message for message in recorder.of("tuned", "message"))


@pytest.mark.parametrize("lengths", [[100] * 4, [129, 65, 33, 130, 17], [321, 300]])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_5_text", "gemma4_text"])
def test_the_memory_model_bounds_the_activations(tiny, target, device, simulated, family, lengths):
    batch = samples([(length, length - 1) for length in lengths])
    settings = Settings(model="m", rank=4, batch=len(batch))
    work = Planner(settings, load_shape(str(tiny(family))), target, np.array(lengths)).fitter().work
    model = streamed(tiny(family), device, micro_tokens=200, dtype=target.fast_dtype, resident=3, head_resident=True)
    accumulate(model, samples([(4, 2)]))  # gradients and the dequantising buffer are counted apart
    before = simulated.peak = simulated.allocated
    accumulate(model, batch)
    parts = device_parts(work, model.layout, target)
    assert 1 <= (parts["activations"] + parts["block inputs"]) / (simulated.peak - before) <= 3


def random_update(random):
    """Return a few examples of any lengths, of which some start alike."""
    batch = []
    for key in range(random.integers(2, 5)):
        length = int(random.integers(20, 100))
        batch.append(Sample(random.integers(VOCAB, size=length), np.arange(length) >= random.integers(15, length), key))
    batch[1].ids[: random.integers(8, 15)] = 7
    batch[0].ids[:15] = 7
    return batch


@pytest.mark.parametrize("variant", ["llama", "llama with dropout", "llama in full", "mixtral", "qwen3_5_text"])
def test_mps_compiles_graphs_only_for_the_buckets_lengths(tiny, device, simulated, variant):
    if simulated.profile.build != "mps":
        pytest.skip("only MPS compiles a graph for each shape")
    adapter = AdapterSpec(rank=4, dropout=0.1 * ("dropout" in variant), tokens=(7, 8))
    spec = MasterSpec(everything=True) if "full" in variant else adapter
    model = streamed(tiny(variant.split()[0]), device, spec, micro_tokens=2048, tile_weights=2**20, no_recompute=3)
    random, sizes = np.random.default_rng(0), []
    simulated.graphs.clear()
    for _ in range(4):
        accumulate(model, random_update(random))
        # Every bucket is a multiple of 16. Any other size must be the model's own, and so be met in the first update.
        sizes.append({size for _, *tensors in simulated.graphs for shape, _ in tensors for size in shape if size % 16})
    assert sizes[-1] == sizes[0]


def test_a_longer_reply_compiles_no_new_graphs_on_mps(tiny, device, simulated):
    if simulated.profile.build != "mps":
        pytest.skip("only MPS compiles a graph for each shape")
    model = streamed(tiny("llama"), device, tile_weights=2**20)
    context = cached(model)
    for step in ([1, 2, 3], [4]):
        next_logits(model, [step], [context])
    compiled = len(simulated.graphs)
    for token in range(20):
        next_logits(model, [[token]], [context])
    assert len(simulated.graphs) == compiled
