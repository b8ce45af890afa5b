"""Several processes on one run, over gloo on loopback."""

import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from trickletune.engine.data.packing import shard_by_tokens
from trickletune.engine.runs.folder import Run

from tests.support.commands import EXACT, events, started, trickletune
from tests.support.ports import free_port
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, READERS
from tests.support.waiting import has_ended, wait_until

RATE = 1e-3
ADAPTER, MODEL = "adapter/adapter_model.safetensors", "model/model.safetensors"
# An epoch has 9 training examples, so its last update has one: fewer than there are processes.
SETTINGS = (*EXACT, "--device", "cpu", "--batch", 4, "--holdout", 0.5, "--eval-every", 4, "--lr", RATE)


def command(model, data, run, *more):
    return ("train", "--model", model, "--data", data, "--out", run, *SETTINGS, *more)


def assert_alike(run, other, file=ADAPTER, rate=RATE):
    for kind in ("step", "eval"):
        ours, theirs = ({event["step"]: event["loss"] for event in events(each, kind)} for each in (run, other))
        assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = load_file(run / file), load_file(other / file)
    assert ours.keys() == theirs.keys()
    # Not weight by weight: AdamW turns rounding in a gradient of nearly nothing into a good part of a step.
    assert max(float((ours[key] - theirs[key]).square().mean().sqrt()) for key in ours) < rate / 100


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(1, 500), min_size=1, max_size=20), st.integers(1, 5))
def test_shards_hold_every_example_once_and_stay_within_what_the_planner_allows(lengths, count):
    shards = shard_by_tokens(map(range, lengths), count)
    assert sorted(len(item) for shard in shards for item in shard) == sorted(lengths)
    sizes = [sum(map(len, shard)) for shard in shards]
    assert (len(sizes), sizes) == (count, sorted(sizes))
    assert sizes[-1] <= max(lengths) + (sum(lengths) - max(lengths)) // count * (len(lengths) > count)


def test_two_processes_give_the_result_of_one(chat_model, questions, tmp_path):
    for count in (1, 2):
        more = ("--steps", 9, "--dropout", 0.1, "--train-tokens", "--processes", count)
        trickletune(*command(chat_model, questions, tmp_path / str(count), *more))
    assert_alike(tmp_path / "2", tmp_path / "1")
    tokens = [event["tokens"] for event in events(tmp_path / "2", "step")]
    assert tokens[2] < tokens[0] / 3
    assert "Each of 2 processes" in " ".join(events(tmp_path / "2", "plan")[0]["notes"])


@pytest.mark.slow(inputs=ENGINE, ignores=READERS + CHAT + EXPORT)
@pytest.mark.parametrize(
    ("killed_rank", "method", "resumed_ranks"), [(1, "lora", 3), (0, "elevator", 1), (0, "full", 3)]
)
def test_killing_one_ends_the_run_and_it_resumes_with_another_count(
    chat_model, questions, tmp_path, gate, killed_rank, method, resumed_ranks
):
    # Each stage's fresh AdamW steps by the gradient's sign, so the drift between the runs, which grows with the rate,
    # must stay too small to flip one.
    run, rate = tmp_path / "run", RATE if method == "lora" else RATE / 10
    more = ("--steps", 40, "--save-every", 3, "--method", method, "--elevator-blocks", 1, "--lr", rate)
    trickletune(*command(chat_model, questions, tmp_path / "one", *more))
    gate.close_after_update(16)
    with started(*command(chat_model, questions, run, *more, "--processes", 2)) as process:
        gate.wait_until_reached()
        first = psutil.Process(process.pid)
        [second] = first.children()
        addresses = {link.laddr.ip for each in (first, second) for link in each.net_connections()}
        killed = (first, second)[killed_rank]
        killed.kill()
        wait_until(lambda: has_ended(killed), "the killed process to end")
        gate.open()
        status, (_, said) = process.wait(), process.printed()
    wait_until(lambda: has_ended(second), "the other rank to end")
    assert addresses == {"127.0.0.1"}
    if killed_rank == 1:
        assert (status, "Traceback" in said) == (2, False)
        assert "One of the run's processes ended unexpectedly" in events(run, "failed")[0]["message"]
        assert events(run, "saved")[-1]["step"] == events(run, "step")[-1]["step"]
    trickletune("resume", run, "--processes", resumed_ranks)
    assert_alike(run, tmp_path / "one", ADAPTER if method == "lora" else MODEL, rate)


@pytest.mark.slow(inputs=ENGINE, ignores=READERS + CHAT + EXPORT)
def test_torchrun_starts_the_same_command(chat_model, questions, tmp_path, monkeypatch):
    more = ("--steps", 6, "--method", "full")
    trickletune(*command(chat_model, questions, tmp_path / "one", *more))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    entry = ["-m", "trickletune", *map(str, command(chat_model, questions, tmp_path / "two", *more))]
    nodes = [
        subprocess.Popen([sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={node}", *entry])
        for node in range(2)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_alike(tmp_path / "two", tmp_path / "one", MODEL)
    assert "Each of 2 processes" in " ".join(events(tmp_path / "two", "plan")[0]["notes"])


@pytest.mark.slow(inputs=ENGINE, ignores=READERS + CHAT + EXPORT)
@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_sharded_state_survives_a_lost_rank_and_a_pause_bit_for_bit(chat_model, questions, tmp_path, gate, optimizer):
    run, more = tmp_path / "run", ("--steps", 12, "--method", "full", "--optimizer", optimizer, "--processes", 2)
    trickletune(*command(chat_model, questions, tmp_path / "whole", *more))
    gate.close_after_update(6)
    with started(*command(chat_model, questions, run, *more)) as process:
        gate.wait_until_reached()
        [second] = psutil.Process(process.pid).children()
        second.kill()
        wait_until(lambda: has_ended(second), "the killed process to end")
        gate.open()
        assert process.wait() == 2
    assert Run(run).checkpoints.steps() == [4]
    gate.close_after_update(9)
    with started("resume", run) as process:
        gate.wait_until_reached()
        for each in psutil.Process(process.pid).children():  # as before a restart
            each.terminate()
        Run(run).request("pause")
        process.wait()
    gate.open()
    assert events(run, "saved")[-1]["step"] == events(run, "step")[-1]["step"] > 8
    trickletune("resume", run)
    assert (run / MODEL).read_bytes() == (tmp_path / "whole" / MODEL).read_bytes()
