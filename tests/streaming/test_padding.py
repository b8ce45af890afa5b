"""Padding to length buckets changes no result. These tests pad on the CPU, as a run does on MPS."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trickletune.engine.data.packing import pack
from trickletune.engine.hardware.buckets import Buckets
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.master_weights import MasterSpec

from tests.support.models import (
    ADAPTED,
    FAMILIES,
    accumulate,
    check_against_stock,
    check_base_weights_against_stock,
    gradients,
    samples,
    streamed,
    worst_error,
)

BUCKETS = Buckets(enabled=True)


def padding_cpu():
    device = Device(fused_attention=False)
    device.traits = replace(device.traits, buckets=BUCKETS, has_strided_products=False)
    return device


def with_a_shared_prefix():
    batch = samples([(12, 2), (9, 5), (70, 31), (35, 14), (23, 1)])
    batch[3].ids[:11] = batch[2].ids[:11]
    return batch


@pytest.mark.parametrize("family", FAMILIES)
def test_every_gradient_of_an_adapter(tiny, tmp_path, family):
    model = streamed(tiny(family), padding_cpu(), micro_tokens=100)
    check_against_stock(model, tiny(family), tmp_path, 2 * ADAPTED[family], with_a_shared_prefix())


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma4_text"])
def test_every_gradient_of_the_base_weights(tiny, tmp_path, family):
    model = streamed(tiny(family), padding_cpu(), MasterSpec(everything=True), micro_tokens=100)
    check_base_weights_against_stock(model, tiny(family), tmp_path, lambda name: True, with_a_shared_prefix())


def test_trained_token_rows(tiny):
    spec = AdapterSpec(rank=4, alpha=8, tokens=(0, *samples()[2].ids[-3:].tolist()))
    padded, exact = streamed(tiny("qwen3"), padding_cpu(), spec), streamed(tiny("qwen3"), spec=spec)
    for model in (padded, exact):
        accumulate(model, samples())
    assert worst_error(gradients(padded), gradients(exact), 44) < 1e-4


def test_there_are_few_buckets_and_none_wastes_much():
    lengths = range(1, 8193)
    assert len(set(map(BUCKETS.tokens, lengths))) == 33
    assert all(length <= BUCKETS.tokens(length) <= max(length * 1.25, length + 15) for length in lengths)
    assert all(BUCKETS.tokens(bucket) == bucket for bucket in map(BUCKETS.tokens, lengths))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(2, 700), min_size=1, max_size=40), st.integers(8, 2048))
def test_the_memory_model_bounds_a_padded_pass(lengths, micro_tokens):
    micro_batches = pack([range(length) for length in lengths], micro_tokens)
    padded = sum(BUCKETS.tokens(sum(map(len, members))) for members in micro_batches)
    assert padded <= BUCKETS.most_tokens(sum(lengths), micro_tokens)
