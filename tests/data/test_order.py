"""Checks the order of samples, and how they are packed."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trickletune.engine.data.order import Order, total_updates
from trickletune.engine.data.packing import Sample, group_by_prefix, pack

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def test_each_epoch_has_every_sample_once_in_a_new_order():
    batches = list(itertools.islice(Order(np.arange(10), np.zeros(10, int), [None], 0).updates(4), 6))
    first, second = np.concatenate(batches[:3]).tolist(), np.concatenate(batches[3:]).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [total_updates(10, 4, *limits) for limits in ((2, None), (2, 4), (None, 9), (0.5, None))] == [6, 4, 9, 2]


@seeded
@given(st.lists(st.integers(1, 50)), st.integers(1, 80))
def test_packing_keeps_every_sample_within_the_limit_and_its_kind(lengths, limit):
    samples = [Sample(np.zeros(n), np.zeros(n), key) for key, n in enumerate(lengths)]
    groups = pack(samples, limit, lambda sample: len(sample) > 20)
    assert sorted(sample.key for group in groups for sample in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or sum(map(len, group)) <= limit for group in groups)
    assert all(len({len(sample) > 20 for sample in group}) == 1 for group in groups)


@pytest.mark.parametrize(
    ("shares", "seen"),
    [([None, None], [10, 90]), ([0.75, 0.25], [270, 90]), ([0.5, None], [90, 90]), ([0.01, 0.19], [10, 190])],
)
def test_an_epoch_keeps_the_shares_and_holds_every_sample(shares, seen):
    sources = np.repeat([0, 1], [10, 90])
    order = Order(np.arange(100), sources, shares, 0)
    epoch = next(order.updates(order.epoch_samples))
    assert np.bincount(sources[epoch]).tolist() == seen
    assert set(epoch) == set(range(100))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=6), st.integers(1, 12)), max_size=12),
    st.integers(10, 99),
)
def test_prefix_groups_hold_each_sample_once_and_share_only_equal_unsupervised_tokens(rows, limit):
    samples = []
    for pieces, reply in rows:
        ids = np.repeat(pieces, 5)
        samples.append(Sample(ids, np.arange(len(ids)) >= max(1, len(ids) - reply)))
    groups = group_by_prefix(samples, limit)
    assert sorted(id(sample) for each in groups for sample in each.samples) == sorted(map(id, samples))
    for each in groups:
        assert len(each) <= limit or len(each.samples) == 1
        assert len({sample.ids[: each.shared].tobytes() for sample in each.samples}) == 1
        assert not any(sample.loss_mask[: each.shared + 1].any() for sample in each.samples)


def test_two_system_prompts_that_begin_alike_are_each_shared_in_full():
    rows = [[0] * 10 + [prompt] * 50 + [number] * 5 for number in range(3) for prompt in (7, 8)]
    groups = group_by_prefix([Sample(np.array(row), np.arange(65) > 62) for row in rows], 999)
    assert [(each.shared, len(each.samples)) for each in groups] == [(60, 3), (60, 3)]
