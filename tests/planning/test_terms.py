"""Checks single terms of the memory and time models against figures that are worked out here from the model's sizes."""

from dataclasses import replace

import numpy as np
import pytest
from trickletune.engine.hardware.rates import TYPICAL
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning import speed
from trickletune.engine.planning.activations import attention_temporaries, saved_terms
from trickletune.engine.planning.configs import shape_from_config
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.memory import device_terms, host_terms, phase_peaks, scratch_bytes
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.update import describe_update
from trickletune.engine.settings import Settings
from trickletune.engine.units import GIB

HIDDEN, MLP, KV, BLOCKS, VOCAB, RANK, LENGTH, BATCH = 512, 2048, 128, 8, 10_000, 16, 256, 4
TOKENS = LENGTH * BATCH
BLOCK_WEIGHTS = 2 * HIDDEN * HIDDEN + 2 * HIDDEN * KV + 3 * HIDDEN * MLP
ADAPTER_WEIGHTS = BLOCKS * RANK * (4 * HIDDEN + 2 * (HIDDEN + KV) + 3 * (HIDDEN + MLP))
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
}
CPU = Target("cpu", "CPU", 64 * GIB, 64 * GIB, "fp32", 0)
GPU = Target("cuda:0", "GPU", 24 * GIB, 64 * GIB, "bf16", 0)
STREAMED = Layout(pass_tokens=TOKENS, micro_tokens=TOKENS)


def planner(target=CPU, reply_tokens=0, **values):
    settings = Settings(model="m", seq_len=LENGTH, batch=BATCH, rank=RANK, **values)
    return Planner(settings, shape_from_config(CONFIG, "m"), target, np.full(BATCH, LENGTH), reply_tokens=reply_tokens)


def workload(**values):
    return planner(**values).fitter().work


def update(target=CPU, method="lora", **layout):
    return describe_update(workload(method=method), replace(STREAMED, **layout), target)


@pytest.mark.parametrize(
    ("layout", "part", "term", "size"),
    [
        ({"resident": 3}, "weights", "resident blocks", 3 * BLOCK_WEIGHTS * 2),
        ({"prefetch": 1}, "weights", "streamed weights", 2 * BLOCK_WEIGHTS * 2),
        ({"resident": BLOCKS, "head_resident": True}, "weights", "streamed weights", 0),
        ({"head_resident": True}, "weights", "resident head", VOCAB * HIDDEN * 2),
        ({"tile_weights": 1000}, "weights", "dequantised tiles", 1000 * 4),
        ({}, "gradients", "fp32 gradients", ADAPTER_WEIGHTS * 4),
        ({}, "optimizer", "Adam's two moments", ADAPTER_WEIGHTS * 8),
        ({"optimizer": "adamw8bit"}, "optimizer", "Adam's two moments", ADAPTER_WEIGHTS * 2 * 260 // 256),
        ({"no_recompute": 3}, "block inputs", "inputs of recomputed blocks", 5 * TOKENS * HIDDEN * 4),
        ({"pass_tokens": 1}, "block inputs", "inputs of recomputed blocks", BLOCKS * LENGTH * HIDDEN * 4),
        ({"dtype": "bf16"}, "activations", "hidden states or their gradient", TOKENS * HIDDEN * 2),
    ],
)
def test_a_memory_term_is_the_size_of_its_tensors(layout, part, term, size):
    assert device_terms(workload(), replace(STREAMED, **layout), CPU)[part][term] == size


def test_what_is_offloaded_leaves_the_gpu_and_is_counted_where_it_goes():
    work, layout = workload(), replace(STREAMED, offload="host", optimizer_on="host")
    device, host = device_terms(work, layout, GPU), host_terms(work, layout, GPU)
    assert (device["optimizer"], device["block inputs"], scratch_bytes(work, layout)) == ({}, {}, 0)
    assert host["Adam's two moments"] == ADAPTER_WEIGHTS * 8
    assert host["offloaded block inputs"] == scratch_bytes(work, replace(layout, offload="disk")) > 0


def test_dropout_and_trained_norms_each_save_one_more_term():
    plain, dropped, trained = (
        saved_terms(work, work.shape.blocks[0], "bf16", CPU)
        for work in (workload(), workload(dropout=0.1), workload(method="full"))
    )
    assert dropped == plain | {"dropout masks": 6 * HIDDEN + MLP}
    assert (plain["norm inputs"], plain["linear layers' inputs"]) == (2 * HIDDEN * 2, HIDDEN * 2)  # its norms are fused
    unfused = {"norm inputs": 2 * HIDDEN * 4, "linear layers' inputs": 3 * HIDDEN * 2}
    assert trained == plain | unfused | {"norm outputs": 2 * HIDDEN * 4, "LoRA's low-rank activations": 0}


def test_attention_scores_exist_only_without_a_fused_kernel():
    work = workload()
    block, scores = work.shape.blocks[0], 8 * LENGTH * LENGTH * 4
    assert attention_temporaries(work, block, GPU) == 0
    assert attention_temporaries(work, block, replace(GPU, fused_attention=False)) > scores


def test_evaluation_keeps_no_graph_and_no_block_input():
    work, layout = workload(), replace(STREAMED, no_recompute=4)
    train, evaluate = (device_terms(work, layout, CPU, phase) for phase in ("train", "evaluate"))
    assert train.keys() - evaluate.keys() == {"block inputs"}
    assert sum("graph" in term for term in train["activations"]) == 2
    assert not any("graph" in term for term in evaluate["activations"])
    assert phase_peaks(work, layout, CPU)["evaluate"] < phase_peaks(work, layout, CPU)["train"]


def test_generation_has_a_cache_instead_of_gradients():
    generating = planner(reply_tokens=100)
    plan, terms = generating.plan(), device_terms(generating.fitter().work, STREAMED, CPU)
    assert (plan.phases, plan.kind_of_work) == ({"generate": plan.peak_gib}, "generate lora")
    assert terms["cache"]["KV cache"] == BLOCKS * 2 * BATCH * (LENGTH + 100) * KV * 4
    assert not {"gradients", "optimizer", "block inputs"} & terms.keys()


def test_a_token_costs_4_flop_for_a_frozen_weight_and_6_for_a_trained_one():
    frozen, trained = (update(method=method, no_recompute=BLOCKS) for method in ("lora", "full"))
    products = BLOCKS * BLOCK_WEIGHTS * TOKENS
    assert speed.block_matmul_flop(frozen) + speed.weight_gradient_flop(frozen) == 4 * products
    assert speed.block_matmul_flop(trained) + speed.weight_gradient_flop(trained) == 6 * products
    assert (speed.lora_flop(frozen), speed.lora_flop(trained)) == (6 * ADAPTER_WEIGHTS * TOKENS, 0)


def test_recomputation_repeats_all_but_the_last_projection():
    added = speed.block_matmul_flop(update()) - speed.block_matmul_flop(update(no_recompute=BLOCKS))
    assert added == 2 * BLOCKS * (BLOCK_WEIGHTS - HIDDEN * MLP) * TOKENS


def test_the_elevators_backward_pass_is_shorter():
    assert update(method="elevator").backward_share == (8 + 6 + 4 + 2) / 4 / BLOCKS


def test_streamed_blocks_are_read_twice_in_each_pass():
    once = 2 * 5 * BLOCK_WEIGHTS * 2 + VOCAB * HIDDEN * 2
    assert speed.streamed_weight_bytes(update(resident=3)) == once
    assert speed.streamed_weight_bytes(update(resident=3, pass_tokens=LENGTH)) == BATCH * once


@pytest.mark.parametrize(
    ("term", "applies", "does_not"),
    [
        (speed.weight_packing_flop, {}, {"target": GPU}),
        (speed.dequantised_weights, {"method": "qlora", "target": GPU}, {"target": GPU}),
        (speed.dequantisation_traffic, {"method": "qlora"}, {"method": "qlora", "target": GPU}),
        (speed.master_weight_traffic, {"method": "elevator"}, {}),
        (speed.page_faulted_bytes, {}, {"reuse": True}),
        (speed.offloaded_bytes, {"offload": "disk"}, {}),
        (speed.exchanged_bytes, {"target": replace(GPU, processes=2)}, {"target": GPU}),
    ],
)
def test_a_time_term_is_zero_unless_its_condition_holds(term, applies, does_not):
    assert term(update(**applies)) > 0 == term(update(**does_not))


def test_prefetching_hides_reading_only_where_the_two_can_overlap():
    def saved_by_prefetching(target):
        waiting, prefetching = (
            speed.update_seconds(workload(), replace(STREAMED, prefetch=blocks), target, TYPICAL["cpu"])
            for blocks in (0, 1)
        )
        return waiting - prefetching

    assert saved_by_prefetching(CPU) == 0
    assert saved_by_prefetching(replace(CPU, host_free_bytes=0)) > 0
    assert saved_by_prefetching(GPU) > 0


def test_a_plan_uses_the_speed_correction_for_its_own_kind_of_work():
    rates = replace(TYPICAL["cpu"], source="earlier runs")
    corrected = replace(rates, corrections={"train qlora": 2.0})
    for method, slower in (("qlora", 2), ("lora", 1)):
        before, after = (planner(replace(CPU, rates=each), method=method).plan() for each in (rates, corrected))
        assert before.tokens_per_s / after.tokens_per_s == pytest.approx(slower)
