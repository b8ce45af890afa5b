import contextlib
import datetime
import itertools
import time
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from trickletune.engine.data.order import Order
from trickletune.engine.errors import Paused
from trickletune.engine.settings import Settings
from trickletune.engine.training import limits
from trickletune.engine.training.checkpoints import Checkpoints
from trickletune.engine.training.clock import AwakeClock
from trickletune.engine.training.limits import deadline, planned_updates

from tests.support.models import streamed
from tests.support.observer import Recorder, make_trainer, trainer

LENGTHS = np.array([12, 9, 40, 15, 23, 7, 31])


def order(shares=(None,)):
    return Order(np.arange(7), (np.arange(7) % len(shares)).astype(np.int32), shares, seed=0)


def counted_one_by_one(settings, order):
    updates = order.updates(settings.batch, settings.skip_updates)
    seen = itertools.accumulate(LENGTHS[indices].sum() for indices in updates)
    return max(1, sum(1 for _ in itertools.takewhile(lambda tokens: tokens <= settings.max_tokens, seen)))


@hypothesis_settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 8), st.integers(0, 9), st.sampled_from([(None,), (0.7, 0.3)]))
def test_the_limit_on_tokens_is_the_last_update_within_it(max_tokens, batch, skipped, shares):
    settings = Settings(model="m", batch=batch, max_tokens=max_tokens, skip_updates=skipped)
    assert planned_updates(settings, order(shares), LENGTHS) == counted_one_by_one(settings, order(shares))


def test_skipping_whole_epochs_gives_the_same_count(monkeypatch):
    monkeypatch.setattr(limits, "_UPDATES_COUNTED_ONE_BY_ONE", 4)
    settings = Settings(model="m", batch=2, max_tokens=20_000, skip_updates=3)
    assert planned_updates(settings, order(), LENGTHS) == counted_one_by_one(settings, order())


@pytest.mark.parametrize(("other", "expected"), [({"epochs": 2}, 8), ({"steps": 3}, 3), ({}, 4 * 10**12)])
def test_a_huge_limit_on_tokens_is_not_counted_up_to(other, expected):
    settings = Settings(model="m", batch=2, max_tokens=int(LENGTHS.sum()) * 10**12, **other)
    assert planned_updates(settings, order(), LENGTHS) == expected


def use_clock(monkeypatch, recorder, evaluation_minutes=0, sleep_minutes=0):
    """Make each update take a minute, and each evaluation so many. The computer may sleep during the third update."""
    start = time.time()

    def updates():
        return sum(event["backward"] and event["block"] == 0 for event in recorder.of("block"))

    class Awake(contextlib.nullcontext):
        suspended_s = property(lambda self: 60 * sleep_minutes * (updates() >= 3))

        def now(self):
            return 60 * (updates() + evaluation_minutes * recorder.of("phase", "phase").count("evaluate"))

    def clock():
        return start + Awake().now() + Awake().suspended_s

    monkeypatch.setattr("trickletune.engine.training.loop.AwakeClock", Awake)
    fake = types.SimpleNamespace(time=clock, monotonic=clock)
    for module in ("loop", "limits", "cadence"):
        monkeypatch.setattr(f"trickletune.engine.training.{module}.time", fake)
    return clock


def test_a_limit_on_tokens(tiny, tmp_path):
    recorder = Recorder()
    trainer(streamed(tiny("llama")), tmp_path, recorder, steps=None, holdout=0, batch=5, max_tokens=300)[0].train()
    assert recorder.of("step", "tokens") == [99] * 3


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_minutes_are_spent_on_training_however_slow_the_first_evaluation(tiny, tmp_path, monkeypatch, holdout):
    use_clock(monkeypatch, recorder := Recorder(), evaluation_minutes=8)
    values = {"steps": 10_000, "holdout": holdout, "minutes": 12.5, "save_minutes": 99}
    trainer(streamed(tiny("llama"), micro_tokens=999), tmp_path, recorder, **values)[0].train()
    rates = recorder.of("step", "lr")
    assert len(rates) == 12
    assert (max(rates), rates[-1] < 0.03 * max(rates)) == (3e-3, True)  # the schedule was fitted to it


def test_stop_by_leaves_time_for_the_last_evaluation(tiny, tmp_path, monkeypatch):
    clock = use_clock(monkeypatch, recorder := Recorder(), evaluation_minutes=8)
    until = clock() + 60 * 21.5
    monkeypatch.setattr("trickletune.engine.training.loop.deadline", lambda settings, now: until)
    trainer(streamed(tiny("llama"), micro_tokens=999), tmp_path, recorder, steps=10_000, save_minutes=99)[0].train()
    assert recorder.of("eval", "step") == [0, 5]
    assert clock() <= until


@pytest.mark.parametrize(("stop_by", "hours"), [("7 am", 9), ("22:30", 0.5), ("10 pm", 24), ("12am", 2)])
def test_stop_by_means_the_next_such_time(stop_by, hours):
    now = datetime.datetime(2026, 1, 10, 22)
    assert deadline(Settings(model="m", stop_by=stop_by), now) - now.timestamp() == hours * 3600


def test_the_clock_stands_still_through_a_long_gap(monkeypatch):
    now = [0.0, 0.0]
    monkeypatch.setattr("trickletune.engine.training.clock._both_clocks", lambda: tuple(now))
    clock = AwakeClock()
    readings = []
    for precise, wall in ((1, 1), (61, 61), (62, 62), (62, 662)):  # a suspension, and a sleep that one clock misses
        now[:] = precise, wall
        readings.append(clock.now())
    assert (readings, clock.suspended_s) == ([1, 1.25, 2.25, 2.25], 660)


def test_a_suspension_does_not_use_up_the_minutes(tiny, tmp_path, monkeypatch):
    use_clock(monkeypatch, recorder := Recorder(), sleep_minutes=30)
    values = {"steps": 10_000, "holdout": 0, "minutes": 12.5, "save_minutes": 99}
    trainer(streamed(tiny("llama"), micro_tokens=999), tmp_path, recorder, **values)[0].train()
    assert (len(recorder.of("step")), recorder.of("step", "lr")[-1] < 1e-4) == (12, True)


def test_a_run_that_sleeps_past_stop_by_pauses_and_then_finishes_on_the_same_schedule(tiny, tmp_path, monkeypatch):
    clock = use_clock(monkeypatch, recorder := Recorder(), sleep_minutes=30)
    until = clock() + 60 * 12.5
    monkeypatch.setattr("trickletune.engine.training.loop.deadline", lambda settings, now: until)
    model = streamed(tiny("llama"), micro_tokens=999)
    first, settings = trainer(model, tmp_path, recorder, steps=10_000, holdout=0, stop_by="7 am", save_minutes=99)
    with pytest.raises(Paused):
        first.train()
    assert recorder.of("step", "step") == [1, 2, 3]

    make_trainer(model, settings, tmp_path, recorder, Checkpoints(tmp_path).newest_intact()).train()
    rates = recorder.of("step", "lr")
    assert (len(rates), rates[1:]) == (12, sorted(rates[1:], reverse=True))
    assert "by 7 am, which has passed. It makes its last 9 updates now." in recorder.of("note", "message")[1]
