"""Weights that are packed for FBGEMM must give fp32's products, and must replace the stored ones in memory."""

import pytest
import torch
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.generation.planned import generate_as_planned
from trickletune.engine.hardware.computer import cpu_has_avx2
from trickletune.engine.hardware.target import Target
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming import packed
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import NO_ADAPTER
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.weights.nf4 import cached_nf4

from tests.support.models import check_against_stock, next_logits, samples, streamed

pytestmark = pytest.mark.skipif(not cpu_has_avx2(), reason="FBGEMM needs an x86 CPU with AVX2")


def is_packed(model):
    return all(isinstance(piece, packed.PackedMatrix) for piece in model.head.pieces)


@pytest.mark.parametrize("largest", [1e-20, 1e-6, 1.0, 1e6, 1e20])
def test_bf16_weights_are_held_exactly_although_fp16_has_less_range(largest):
    weight = (largest * torch.logspace(-8, 0, 35 * 40) * (-1) ** torch.arange(35 * 40)).view(35, 40).bfloat16().float()
    assert packed._pack_tile(weight.clone()).multiply(torch.eye(40)).equal(weight.T)


@pytest.mark.parametrize(
    ("family", "stored"),
    [("qwen2", "bfloat16"), ("llama", "float16"), ("llama", "nf4"), ("mixtral", "bfloat16"), ("gpt2", "bfloat16")],
)
def test_packing_changes_no_logit_and_frees_the_stored_weights(tiny, monkeypatch, family, stored):
    monkeypatch.setattr(packed, "PACKED_TILE_WEIGHTS", 2**14)  # so that the MLP's matrices have two tiles
    folder = tiny(family, dtype=getattr(torch, stored, torch.bfloat16))
    model = streamed(cached_nf4(folder, False) if stored == "nf4" else folder, resident=2, head_resident=True)
    prompts = [sample.ids.tolist() for sample in samples()]
    expected = next_logits(model, prompts)
    model.replace_resident_matrices(packed.pack_matrices)
    assert is_packed(model)
    torch.testing.assert_close(next_logits(model, prompts), expected, atol=1e-4, rtol=1e-4)
    assert any(model.window.resident.values()) == (family == "gpt2")  # whose transposed matrices stay as they are


def test_weights_that_need_32_bits_are_not_packed(tiny):
    model = streamed(tiny("llama"), resident=3, head_resident=True)
    model.replace_resident_matrices(packed.pack_matrices)
    assert all(model.window.resident.values())


def test_a_packed_model_still_has_the_right_gradients(tiny, tmp_path):
    folder = tiny("llama", dtype=torch.bfloat16)
    model = streamed(folder, resident=3, head_resident=True)
    model.replace_resident_matrices(packed.pack_matrices)
    check_against_stock(model, folder, tmp_path, 42)


def test_a_long_job_packs_the_weights_on_its_way_and_a_short_answer_does_not_wait_for_that(tiny):
    folder, prompts = tiny("qwen3", dtype=torch.bfloat16), [sample.ids.tolist() for sample in samples()]
    planner = Planner(Settings(model="m"), load_shape(str(folder)), Target("cpu", "CPU", 2**40, 2**40, "fp32", 0))
    planner = planner.for_prompts(prompts, 200)
    opened = open_model(planner, folder, Unobserved())
    short, long, expected = ([Reply(ids, NO_ADAPTER, limit) for ids in prompts] for limit in (4, 8, 8))
    list(generate(Backbone(opened.model), expected, ()))
    list(generate_as_planned(opened, planner, short, ()))
    assert not is_packed(opened.model)
    list(generate_as_planned(opened, planner, long, ()))
    assert is_packed(opened.model)
    assert [reply.ids for reply in long] == [reply.ids for reply in expected]
