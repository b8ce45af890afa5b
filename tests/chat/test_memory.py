"""The chat server stays inside the memory budget, by the system's measure of the real process."""

import re
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from trickletune.engine.inference.turns import ChatOptions
from trickletune.engine.weights.finding import fetch_model
from trickletune.engine.workers.chat_client import ChatClient

from tests.support.exports import untrained_run
from tests.support.slow_tier import ENGINE, EXPORT, READERS

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc"),
    pytest.mark.slow(inputs=ENGINE, ignores=READERS + EXPORT),
]


def server_peak_gib():
    [server] = [each for each in psutil.Process().children() if "import serve;" in " ".join(each.cmdline())]
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text(encoding="utf-8"))[1]) / 2**20


@pytest.mark.parametrize(("budget", "has_room"), [(0.56, False), (1.1, True)])
def test_a_long_history_and_a_second_model_stay_within_the_budget(tmp_path, budget, has_room):
    run = untrained_run(tmp_path / "run", fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct"), dtype="fp32")
    exchange = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "and on " * 100}]
    short, long, options = exchange[:1], [*exchange * 10, exchange[0]], ChatOptions(max_new_tokens=3)
    with closing(ChatClient(run, device="cpu", memory_gib=budget)) as client:
        for conversations in ({"tuned": short}, {"base": short, "tuned": long}):
            *_, done = client.ask(conversations, options)
        assert (done.replies["tuned"].messages_left_out == 0) == has_room
        assert server_peak_gib() <= budget
