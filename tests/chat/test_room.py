"""How much of a conversation the model is given, and how much of a reply the user."""

import pytest
from trickletune.engine.generation.options import Sampling
from trickletune.engine.hardware.target import Target
from trickletune.engine.inference.history import History
from trickletune.engine.inference.session import settled_text
from trickletune.engine.inference.turns import ChatOptions
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.conversation import conversation_capacity, for_conversations
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.units import GIB, MIB

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # its cache takes 80 KiB for each token, and it reads 8,192


def planner(memory_gib):
    target = Target("cpu", "A processor", 32 * GIB, 32 * GIB, "fp32", 340 * MIB)
    return Planner(Settings(model=MODEL, memory_gib=memory_gib), load_shape(MODEL), target)


@pytest.mark.parametrize(
    ("memory_gib", "needed", "capacity"),
    [(8, 300, 2048), (8, 2049, 4096), (8, 20_000, 8192), (0.6, 300, 1024), (0.6, 1500, 2048), (0.6, 8000, 2048)],
)
def test_the_cache_is_roomy_if_that_is_cheap_and_always_within_the_budget(memory_gib, needed, capacity):
    assert conversation_capacity(planner(memory_gib), 1, needed) == capacity
    fitted = for_conversations(planner(memory_gib), 1, capacity)
    assert fitted.plan().peak_gib <= memory_gib
    assert fitted.fitter().work.longest_sequence == capacity


def test_a_cut_keeps_whole_exchanges_and_holds_for_that_conversation_only():
    def encode(messages):
        return [ord(letter) for message in messages for letter in message["content"]]

    history = History()
    messages = [{"role": ("user", "assistant")[index % 2], "content": text * 2} for index, text in enumerate("abcdefg")]
    assert history.cut(messages[:5], encode, 7) == (list(b"ccddee"), 2)
    assert history.since_the_cut(messages, encode) == (list(b"ccddeeffgg"), 2)
    assert history.cut(messages, encode, 1) == (list(b"gg"), 6)
    assert history.since_the_cut(messages[2:], encode) == (list(b"ccddeeffgg"), 0)


@pytest.mark.parametrize(
    ("text", "settled"), [("caf\ufffd", "caf"), ("Yes.\nUse", "Yes."), ("Yes.\nUsed", "Yes.\nUsed"), ("", "")]
)
def test_a_growing_reply_holds_back_what_may_still_change(text, settled):
    assert settled_text(text, ["\nUser:"]) == settled


def test_a_retry_never_repeats_the_same_draw():
    assert not ChatOptions().for_retry(1).sampling.is_greedy
    retried = ChatOptions(sampling=Sampling(temperature=1.5, seed=7)).for_retry(2).sampling
    assert (retried.temperature, retried.seed) == (1.5, 9)
