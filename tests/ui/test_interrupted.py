"""Gradio draws a handler's last yield again when it ends, so interrupted work must end on what is true by then."""

import itertools
import threading

import gradio as gr
import pytest
from trickletune.engine.inference.tasks import Comparison
from trickletune.engine.settings import Settings
from trickletune.ui.checkpoint_choice import THE_RESULT
from trickletune.ui.data import counting
from trickletune.ui.follower import Follower
from trickletune.ui.try_tab import TryTab

from tests.support.commands import EXACT, trickletune


@pytest.fixture
def tab(chat_model, questions, tmp_path, monkeypatch):
    run = tmp_path / "home" / "runs" / "first"
    trickletune("train", "--model", chat_model, "--data", questions, "--out", run, "--steps", 1, *EXACT)
    published = Comparison([["q", "a", "b"]], seconds_left=1)
    monkeypatch.setattr("trickletune.ui.try_tab.stream_task", lambda *_, **__: (published for _ in itertools.count()))
    with gr.Blocks():
        return TryTab(Follower())


def test_skipping_ends_on_an_idle_page_and_brings_no_text_back(tab):
    for handler in (tab._open(THE_RESULT), tab._ask(THE_RESULT, [], "Why?")):
        *_, working = itertools.islice(handler, 3)
        assert working[tab._skip].visible
        tab._cancel()
        *_, last = handler
        assert (last[tab._status], last[tab._skip].visible) == ("", False)
        assert not last.keys() & {tab._chat, tab._turns, tab._held_out}


def test_a_count_that_is_overtaken_ends_on_nothing(monkeypatch):
    overtaken, result = threading.Event(), counting.Count("counted")
    monkeypatch.setattr(counting, "_count", lambda *_: overtaken.wait(60) and result)
    counter, settings = counting.Counter(), Settings(model="any")
    old, new = counter.count(settings), counter.count(settings)
    assert all("Counting the rows" in next(count).verdict for count in (old, new))
    overtaken.set()
    assert [list(old), list(new)] == [[None], [result]]
