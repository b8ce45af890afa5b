"""Opening a model measures the process, and the plan is made again with that size."""

import platform
import shutil

import pytest
from trickletune.engine.observer import Unobserved
from trickletune.engine.places import home
from trickletune.engine.planning.estimate import exact_planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.units import MIB


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap can be trimmed")
def test_memory_that_the_self_check_freed_does_not_count_as_libraries(chat_model, questions, monkeypatch):
    pins = []

    def littering_check(*arguments):
        blocks = [b"x" * 100_000 for _ in range(3000)]  # each is too small to get a mapping of its own
        pins.extend(blocks[::100])  # so that the heap cannot shrink by itself
        return 0.0

    monkeypatch.setattr("trickletune.engine.hardware.heap.reuse_freed", lambda reuse: None)
    settings = Settings(model=str(chat_model), data=str(questions), device="cpu", dtype="fp32")
    planner, *_ = exact_planner(settings)
    usual = open_model(planner, chat_model, Unobserved()).library_bytes
    shutil.rmtree(home() / "self-checks")
    monkeypatch.setattr("trickletune.engine.streaming.opening.self_check", littering_check)
    littered = open_model(planner, chat_model, Unobserved()).library_bytes
    assert pins
    assert littered < usual + 50 * MIB
