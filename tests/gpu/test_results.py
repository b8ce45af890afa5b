"""A GPU computes what the CPU does, which the fast tier compares with stock transformers + PEFT."""

from dataclasses import replace

import pytest
import torch
from trickletune.engine.errors import UserError
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.generation.options import Sampling
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.streaming.selfcheck import (
    TOLERANCE_16_BITS,
    Variant,
    check_16_bits,
    check_stored_types,
    self_check,
)
from trickletune.engine.weights.gguf import dequantising
from trickletune.engine.weights.gguf.tensors import PLAIN_TYPES, QUANTISED_TYPES
from trickletune.engine.weights.nf4 import cached_nf4
from trickletune.engine.weights.source import open_source

from tests.support.exports import save_chat_model
from tests.support.ggufs import gguf_contents, in_types, write_gguf
from tests.support.large_keys import attention_error, chat_error
from tests.support.models import (
    ADAPTED,
    FAMILIES,
    LAYERS,
    accumulate,
    cached,
    check_base_weights_against_stock,
    gradients,
    next_logits,
    replica,
    samples,
    streamed,
    worst_error,
)

pytestmark = pytest.mark.gpu

TOLERANCE = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.15}
UNUSUAL = ["llama", "gpt2", "mixtral", "qwen3_5_text", "gemma4_text"]


@pytest.mark.parametrize("dtype", TOLERANCE, indirect=True)
@pytest.mark.parametrize("weights", ["plain", "nf4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_adapters_gradients(tiny, device, family, weights, dtype):
    folder = cached_nf4(tiny(family), head=True) if weights == "nf4" else tiny(family)
    on_cpu, on_gpu = streamed(folder), streamed(folder, device, dtype=dtype, resident=1, offload="host")
    for model in (on_cpu, on_gpu):
        accumulate(model, samples())
    assert worst_error(gradients(on_gpu), gradients(on_cpu), 2 * ADAPTED[family]) <= TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE, indirect=True)
def test_a_llama_in_every_gguf_type(tmp_path, device, dtype):
    folder = save_chat_model(tmp_path / "folder", hidden_size=256, intermediate_size=256, num_hidden_layers=2)
    metadata, tensors = gguf_contents(folder)
    path = write_gguf(tmp_path / "model.gguf", metadata, in_types(tensors, (*QUANTISED_TYPES, *PLAIN_TYPES)))
    check_stored_types(open_source(path), device, dtype)
    on_cpu = streamed(path, tile_weights=40_000)
    on_gpu = streamed(path, device, dtype=dtype, resident=1, tile_weights=40_000)
    for model in (on_cpu, on_gpu):
        accumulate(model, samples())
    assert worst_error(gradients(on_gpu), gradients(on_cpu), 28) <= TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE, indirect=True)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_gradients_in_int8(tiny, device, family, dtype):
    if not device.traits.has_integer_products:
        pytest.skip("it has no products in int8")
    on_cpu, on_gpu = streamed(tiny(family)), streamed(tiny(family), device, dtype=dtype, resident=1, micro_tokens=9)
    accumulate(on_cpu, samples())
    worker = replica(on_gpu)
    worker.use_int8(())
    worker.accumulate(samples(), "", 1.0)
    assert 0.01 < worst_error(gradients(on_gpu), gradients(on_cpu), 2 * ADAPTED[family]) <= 0.2


@pytest.mark.parametrize("family", UNUSUAL)
def test_the_base_weights_gradients(tiny, tmp_path, device, family):
    model = streamed(tiny(family), device, MasterSpec(everything=True), no_recompute=1, offload="disk")
    check_base_weights_against_stock(model, tiny(family), tmp_path, lambda name: True)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"], indirect=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_self_check_passes(tiny, device, family, dtype):
    variant = Variant(dtype=dtype, four_bit=dtype == "fp16", train_tokens=family == "llama")
    assert self_check(tiny(family), device, variant) < 1e-4
    assert check_16_bits(tiny(family), device, variant) < TOLERANCE_16_BITS[dtype] / 2


def test_a_gpu_that_multiplies_wrongly_is_blamed_and_the_model_is_not(tiny, device, simulated, monkeypatch):
    monkeypatch.setattr(simulated, "profile", replace(simulated.profile, fault="wrong products"))
    with pytest.raises(UserError, match="passes on the processor but not on"):
        self_check(tiny("llama"), device)


def test_a_gpu_that_dequantises_wrongly_is_blamed(tmp_path, device, monkeypatch):
    metadata, tensors = gguf_contents(save_chat_model(tmp_path / "folder"))
    source = open_source(write_gguf(tmp_path / "model.gguf", metadata, in_types(tensors, ["Q4_0"])))
    right = dequantising.by_tensor_operations
    monkeypatch.setattr(dequantising, "by_tensor_operations", lambda blocks, kind: -right(blocks, kind))
    with pytest.raises(UserError, match=f"{device.torch} reads Q4_0 weights wrongly"):
        check_stored_types(source, device, "fp32")


def test_dropout_survives_recomputing_and_any_split(tiny, device):
    def run(key, **layout):
        model = streamed(tiny("llama"), device, AdapterSpec(rank=4, alpha=8, dropout=0.3), **layout)
        accumulate(model, samples(), key)
        return gradients(model)

    never_recomputed = run("0/1", no_recompute=LAYERS, micro_tokens=1000)
    assert worst_error(run("0/1", micro_tokens=1, pass_tokens=50), never_recomputed, 42) <= 1e-4
    assert worst_error(run("0/2"), never_recomputed, 42) > 0.1


@pytest.mark.parametrize("family", UNUSUAL)
def test_generation(tiny, device, family):
    def logits(model):
        context, ids = cached(model), samples()[0].ids.tolist()
        return torch.cat([next_logits(model, [step], [context]).cpu() for step in (ids[:9], ids[9:10], ids[10:11])])

    torch.testing.assert_close(
        logits(streamed(tiny(family), device)), logits(streamed(tiny(family))), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("family", UNUSUAL)
def test_generation_in_a_batch_whose_rows_take_turns(tiny, device, family):
    def replies(model):
        ids = samples()[2].ids.tolist()
        prompts = [ids[:20], ids[:20], ids[:12] + ids[30:], ids[5:9], ids[1:]]
        made = [
            Reply(each, model.context(), 2 + 3 * n % 5, Sampling(top_p=0.9, seed=n)) for n, each in enumerate(prompts)
        ]
        list(generate(Backbone(model), made, ()))
        return [reply.ids for reply in made]

    assert replies(streamed(tiny(family), device, rows=4)) == replies(streamed(tiny(family), rows=1))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"], indirect=True)
def test_attention_with_keys_as_large_as_qwens(device, dtype):
    assert attention_error(device, dtype) < 0.03
    assert chat_error(device, dtype) < 0.03
