"""Checks generation's memory model against real tensors, and the plans that are made with it."""

from dataclasses import replace

import numpy as np
import pytest
from trickletune.engine.generation import planned
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.generation.options import Sampling
from trickletune.engine.hardware.data_sheets import data_sheets
from trickletune.engine.hardware.rates import TYPICAL
from trickletune.engine.hardware.records import known_rates, record_rates
from trickletune.engine.hardware.target import Target
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.generation_speed import generation_terms, whole_job
from trickletune.engine.planning.memory import device_parts
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import NO_ADAPTER
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.units import GIB, MIB

from tests.support.memory import PeakOfNewTensors
from tests.support.models import FAMILIES, VOCAB, next_logits, streamed

CPU = Target("cpu", "CPU", 64 * GIB, 64 * GIB, "fp32", 415 * MIB, rates=replace(TYPICAL["cpu"], source="speed test"))
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def prompts(count, length, shared=0):
    return [
        [3] * shared + ids for ids in np.random.default_rng(0).integers(VOCAB, size=(count, length - shared)).tolist()
    ]


def planner(asked, reply_tokens=64, model=MODEL, target=CPU, **settings):
    return Planner(Settings(model=model, **settings), load_shape(model), target).for_prompts(asked, reply_tokens)


def measured_and_planned(folder, asked, fused=True, **layout):
    """Return the peak of the real tensors, and the plan's bytes for the cache and for the activations."""
    model = streamed(folder, Device(fused_attention=fused), **layout)
    next_logits(model, [[5]])  # the dequantising buffer is counted apart
    with PeakOfNewTensors() as measured:
        list(generate(Backbone(model), [Reply(ids, model.context(), 2, Sampling(top_p=0.9)) for ids in asked], ()))
    work = planner(asked, 2, str(folder)).fitter().work
    parts = device_parts(work, model.layout, replace(CPU, fused_attention=fused))
    return measured.peak, parts["cache"], parts["activations"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_and_the_activations_are_bounded_and_not_wildly_overstated(tiny, family):
    peak, cache, activations = measured_and_planned(tiny(family), prompts(4, 100), rows=3, micro_tokens=200)
    assert 1 <= activations / (peak - cache) <= 2.2


@pytest.mark.parametrize(("family", "dtype"), [("llama", "bf16"), ("gemma2", "fp32"), ("qwen3_5_text", "bf16")])
def test_long_prompts_without_fused_attention_are_counted(tiny, family, dtype):
    peak, cache, activations = measured_and_planned(tiny(family), prompts(2, 600), False, micro_tokens=300, dtype=dtype)
    assert 1 <= activations / (peak - cache) <= 2.2


def test_the_logits_of_a_large_vocabulary_are_counted(tiny):
    peak, cache, activations = measured_and_planned(
        tiny("llama", vocab_size=20_000), prompts(20, 4), tile_weights=2**20
    )
    assert 1 <= activations / (peak - cache) <= 1.5


def test_any_number_of_prompts_fits_where_one_does_and_more_memory_gives_more_rows():
    one = planner(prompts(1, 200)).fitter()
    least_gib = one.peak(one.leanest()) / GIB + 0.001
    plans = [planner(prompts(3000, 200), memory_gib=gib).plan() for gib in (least_gib, 2, 6, 40)]
    assert all(plan.fits and plan.peak_gib <= plan.budget_gib for plan in plans)
    rows = [plan.layout.rows for plan in plans]
    assert rows[0] == 1
    assert rows == sorted(set(rows))


@pytest.mark.parametrize("computer", data_sheets())
def test_a_plan_for_generation_keeps_its_budget_on_every_kind_of_computer(computer):
    plan = planner(prompts(500, 300), target=data_sheets()[computer].target(ram_gib=16)).plan()
    assert plan.fits
    assert 1 < plan.layout.rows < 500
    assert plan.peak_gib <= plan.budget_gib


def test_a_reply_too_long_for_the_budget_is_refused_with_a_limit_that_is_enough():
    refused = planner(prompts(2, 100), 8000, memory_gib=1).plan()
    [remedy] = refused.remedies
    assert not refused.fits
    assert planner(prompts(2, 100), 8000, **remedy).plan().fits


def stages(asked, reply_tokens=64):
    made = planner(asked, reply_tokens)
    work, layout = made.fitter().work, replace(made.plan().layout, packed=False)
    return generation_terms(work, layout, CPU, CPU.rates, whole_job(work, layout))


def test_the_time_model_shares_decoding_steps_between_rows_and_prefill_between_equal_prefixes():
    one, many, sharing = stages(prompts(1, 200)), stages(prompts(32, 200)), stages(prompts(32, 200, shared=150))
    assert one["decoding"] < many["decoding"] < 8 * one["decoding"]
    assert many["prefill"] > 20 * one["prefill"]
    assert sharing["prefill"] / many["prefill"] == pytest.approx((150 + 32 * 50) / (32 * 200), rel=0.1)


def test_real_generation_corrects_the_forecast_of_generation_alone(tiny, monkeypatch):
    monkeypatch.setattr(planned, "_SHORTEST_RECORDED_S", 0)
    record_rates(CPU.name, vars(CPU.rates))
    asked, folder = prompts(2, 10), tiny("llama")
    before = planner(asked, 3, str(folder))
    replies = [Reply(ids, NO_ADAPTER, 3) for ids in asked]
    list(planned.generate_as_planned(open_model(before, folder, Unobserved()), before, replies, ()))
    rates = known_rates(CPU.name)
    [(work, correction)] = rates.corrections.items()
    assert (work, rates.correction) == (before.plan().kind_of_work, 1)
    after = replace(before, target=replace(CPU, rates=rates))
    assert after.plan().tokens_per_s == pytest.approx(before.plan().tokens_per_s / correction)
