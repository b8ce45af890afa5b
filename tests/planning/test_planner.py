"""Checks that plans keep their budget, and that their defaults and remedies are sound."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trickletune.assets import ASSETS
from trickletune.engine.data.order import total_updates
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.rates import TYPICAL
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.configs import shape_from_config
from trickletune.engine.planning.layout import EarlierSizes
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.remedies import remedy_text
from trickletune.engine.planning.shapes import FAMILIES
from trickletune.engine.settings import Settings
from trickletune.engine.units import GIB

ENTRIES = [
    e for e in json.loads((ASSETS / "catalogue.json").read_text())["models"] if e["config"]["model_type"] in FAMILIES
]
CONFIGS = {entry["ids"][0]: {"dtype": "bfloat16", **entry["config"]} for entry in ENTRIES}
CPU = Target("cpu", "CPU", 512 * GIB, 512 * GIB, "fp32", GIB // 2)
GPU = Target("cuda:0", "gpu", 80 * GIB, 64 * GIB, "bf16", GIB)
MAC = Target("mps", "Mac", 96 * GIB, 96 * GIB, "bf16", GIB // 2, fused_attention=False)
SMOL = "HuggingFaceTB/SmolLM2-1.7B"


def plan(model=SMOL, target=CPU, lengths=None, **values):
    shape = shape_from_config(CONFIGS[model], model)
    return Planner(Settings(model=model, **values), shape, target, lengths).plan()


def test_catalogue_shapes_account_for_the_published_sizes():
    for entry in ENTRIES:
        assert shape_from_config(entry["config"], "").parameters == pytest.approx(entry["parameters"], rel=1e-3)


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(
    st.sampled_from(list(CONFIGS)),
    st.sampled_from([CPU, GPU, MAC]),
    st.floats(0.3, 12),
    st.sampled_from(["lora", "qlora", "elevator", "full"]),
    st.sampled_from([128, 512, 2048]),
    st.integers(1, 64),
)
def test_a_plan_keeps_its_budget_or_names_changes_that_would(model, target, budget, method, length, batch):
    values = {"memory_gib": budget, "method": method, "seq_len": length, "batch": batch}
    result = plan(model, target, **values)
    assert result.peak_gib == pytest.approx(sum(result.parts.values()))
    assert result.fits == (result.peak_gib <= budget)
    assert list(result.phases) == ["train", "evaluate"]
    assert result.phases["evaluate"] <= result.phases["train"] == result.peak_gib
    if not result.fits and (limit := re.search(r"a memory limit of ([\d.]+) GiB", result.verdict)):
        assert plan(model, target, **values | {"memory_gib": float(limit[1])}).fits
        assert not plan(model, target, **values | {"memory_gib": float(limit[1]) - 0.011}).fits
    elif not result.fits:  # no limit would do
        assert method in ("elevator", "full")
        assert not plan(model, target, **values | {"memory_gib": 10_000}).fits
    for change in result.remedies:
        assert remedy_text(change) in result.verdict
        assert plan(model, target, **values | change).fits


def test_a_roomy_budget_keeps_everything_and_a_tight_one_streams():
    roomy, tight = (plan(memory_gib=gib, seq_len=512, batch=4).layout for gib in (64, 1.5))
    assert (roomy.resident, roomy.no_recompute, roomy.head_resident, roomy.pass_tokens) == (24, 24, True, 2048)
    assert (tight.resident, tight.no_recompute, tight.optimizer) == (0, 0, "adamw")


def test_a_small_gpu_moves_state_to_the_host_before_it_changes_the_optimizer():
    layout = plan("Qwen/Qwen2.5-32B", GPU, method="qlora", memory_gib=3.5, seq_len=1024, batch=8).layout
    assert (layout.optimizer, layout.optimizer_on, layout.offload) == ("adamw", "host", "host")


def test_no_budget_passes_the_free_memory():
    result = plan(target=replace(CPU, free_bytes=2 * GIB), memory_gib=100)
    assert result.peak_gib <= 2
    assert any("Less memory is free" in note for note in result.notes)


@pytest.mark.parametrize(("model", "dtype"), [(SMOL, "fp16"), ("google/gemma-3-1b-it", "fp32")])
def test_gemma_avoids_fp16(model, dtype):
    assert plan(model, replace(GPU, fast_dtype="fp16")).layout.dtype == dtype


@pytest.mark.parametrize("rows", [20, 80, 1000, 100_000])
def test_defaults_make_enough_updates_and_a_modest_test_set(rows):
    chosen = plan(lengths=np.full(rows, 50)).settings
    held_out = round(rows * chosen.holdout)
    assert 2 <= held_out <= 100
    assert total_updates(rows - held_out, chosen.batch, chosen.epochs, None) >= 100
    assert rows < 1000 or chosen.epochs == 1


@pytest.mark.parametrize("rows", [20, 80, 100_000])
def test_presets_grow_in_length(rows):
    chosen = [plan(lengths=np.full(rows, 50), preset=name).settings for name in ("quick", "balanced", "thorough")]
    quick, balanced, thorough = (total_updates(rows, each.batch, each.epochs, each.steps) for each in chosen)
    assert quick == 10 < balanced <= thorough / 2
    assert chosen[0].holdout * rows <= 10


def test_a_limit_past_the_models_context_is_refused():
    with pytest.raises(UserError, match="reads at most 8,192 tokens"):
        plan(seq_len=9000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_local_experts": 8}, "mixture of experts"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with GPTQ"),
        ({"quantization_config": {"bits": 4, "desc_act": False}}, "quantised with GPTQ"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantised with AWQ"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with FP8"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "quantised with compressed-tensors"),
        ({"quantization_config": {"group_size": 64, "bits": 4}}, "quantised with MLX"),
        ({"quantization": {"group_size": 64, "bits": 8}}, "quantised with MLX"),
        ({"quantization_config": {"load_in_8bit": True}}, "8-bit bitsandbytes"),
        ({"hidden_size": "wide"}, "no usable hidden_size"),
    ],
)
def test_configs_that_cannot_be_trained_say_why(change, message):
    with pytest.raises(UserError, match=message):
        shape_from_config(CONFIGS[SMOL] | change, "model")


def test_a_resumed_run_groups_its_tokens_as_before_if_that_still_fits():
    settings = Settings(model=SMOL, seq_len=300, batch=8, memory_gib=1.5)
    first = Planner(settings, shape_from_config(CONFIGS[SMOL], SMOL), CPU)
    pass_size = first.plan().layout.pass_tokens, first.plan().layout.micro_tokens
    for more_mib, same in ((20, True), (300, False)):
        later = replace(first, target=replace(CPU, library_bytes=CPU.library_bytes + more_mib * 2**20))
        fresh, resumed = later.plan().layout, replace(later, earlier_pass_size=EarlierSizes(*pass_size)).plan().layout
        assert (fresh.pass_tokens, fresh.micro_tokens) != pass_size
        assert ((resumed.pass_tokens, resumed.micro_tokens) == pass_size) == same


def test_block_inputs_that_barely_fit_go_to_disk_so_that_the_heap_is_reused():
    shape, offloads = shape_from_config(CONFIGS[SMOL], SMOL), set()
    for hundredths in range(160, 200, 2):
        planner = Planner(Settings(model=SMOL, seq_len=1024, batch=2, memory_gib=hundredths / 100), shape, CPU)
        first = planner.plan().layout
        resumed = replace(planner, earlier_pass_size=EarlierSizes(first.pass_tokens, first.micro_tokens)).plan().layout
        assert (resumed.pass_tokens, resumed.micro_tokens) == (first.pass_tokens, first.micro_tokens)
        assert first.reuse and resumed.reuse
        offloads.add(first.offload)
    assert offloads == {"disk", "device"}


def test_a_full_run_that_does_not_fit_is_offered_the_elevator():
    assert {"method": "elevator"} in plan(method="full", memory_gib=3.5, seq_len=512).remedies
    parts = plan(method="full", seq_len=512).parts
    assert parts["trained weights"] * GIB == 4 * 1_711_376_384 == parts["optimizer"] * GIB / 2


@pytest.mark.parametrize("preset", ["quick", "balanced"])
@pytest.mark.parametrize("rows", [2, 1000])
def test_the_elevator_gets_enough_updates_to_reach_its_last_stage(preset, rows):
    result = plan(lengths=np.full(rows, 50), method="elevator", sweeps=3, preset=preset, holdout=0)
    chosen = result.settings
    assert total_updates(rows, chosen.batch, chosen.epochs, chosen.steps) >= 36
    assert "in 36 stages" in " ".join(result.notes)
    assert "will not reach its last stage" in " ".join(plan(method="elevator", steps=11).notes)


def test_a_mixture_streams_an_expert_at_a_time_and_adapts_attention():
    result = plan("Qwen/Qwen3-30B-A3B", memory_gib=1.2, seq_len=512)  # less than one block with its experts
    assert (result.fits, result.settings.targets) == (True, "attention")


def test_each_gpu_takes_its_share_of_an_update():
    gpu = replace(GPU, rates=TYPICAL["cuda"])
    one, four = (plan(target=replace(gpu, processes=n), seq_len=1024, batch=16) for n in (1, 4))
    assert 3 < four.tokens_per_s / one.tokens_per_s < 4
    assert four.peak_gib < one.peak_gib


def test_training_base_weights_that_are_stored_in_4_bits_is_refused():
    shape = shape_from_config(CONFIGS[SMOL] | {"quantization_config": {"load_in_4bit": True}}, SMOL)
    with pytest.raises(UserError, match="its own weights cannot be trained"):
        Planner(Settings(model=SMOL, method="elevator"), shape, CPU).plan()


def test_epochs_replace_the_quick_tests_length():
    chosen = plan(lengths=np.full(100, 50), preset="quick", epochs=5).settings
    assert (chosen.epochs, chosen.steps) == (5, None)


def test_more_processes_fit_a_full_run_that_one_cannot():
    small = replace(GPU, free_bytes=16 * GIB)
    one, four = (
        plan(target=replace(small, processes=n), method="full", optimizer="adamw", optimizer_on="device")
        for n in (1, 4)
    )
    assert (one.fits, four.fits) == (False, True)
    assert four.parts["optimizer"] == pytest.approx(one.parts["optimizer"] / 4, rel=0.02)
