"""A command that is said to fit a memory budget stays inside it, by GNU time's measure of the real process."""

import json
import re
import shutil
import sys

import pytest
from trickletune.assets import ASSETS
from trickletune.engine.check.trial_model import write_random_model
from trickletune.engine.units import GIB
from trickletune.engine.weights.finding import fetch_model

from benchmarks import gnu_time
from benchmarks.generation import in_a_process
from tests.support.commands import as_flags, events, trickletune, write_jsonl
from tests.support.exports import backend
from tests.support.models import streamed
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, READERS, RUN_FOLDER
from tests.support.tokenizers import make_tokenizer

INPUTS = (*ENGINE, "benchmarks/gnu_time.py")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU time")
only_trains = pytest.mark.slow(inputs=INPUTS, ignores=READERS + RUN_FOLDER + CHAT + EXPORT)
with_wide_model = pytest.mark.xdist_group("wide model")  # so that it is written once

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROSE = ASSETS / "samples" / "lighthouse.txt"

# SmolLM2-1.7B's blocks and embeddings, but only as many blocks as make it twice the size of a 1 GiB budget.
WIDE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 15,
    "num_attention_heads": 32,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "eos_token_id": None,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide") / "wide-instruct"
    write_random_model(folder, WIDE)
    make_tokenizer("smollm2", backend("smollm")).save_pretrained(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def run(tmp_path):
    """Name a run's folder. Everything that the test wrote is deleted afterwards, since it can be gigabytes."""
    yield tmp_path / "run"
    shutil.rmtree(tmp_path)


def peak_gib(*arguments):
    return gnu_time.peak_gib(list(map(str, arguments)))[0]


def smallest_budget(flags):
    """Return the budget that the command names when it refuses one that is too small."""
    refusal = trickletune("train", *flags, "--memory-gib", 0.1, status=2).stderr
    return float(re.search(r"a memory limit of ([\d.]+) GiB", refusal)[1])


def prose_rows(path, count, characters):
    text = PROSE.read_text()
    return write_jsonl(path, [{"question": "Go on.", "answer": text[n * 500 :][:characters]} for n in range(count)])


def on_the_cpu(**settings):
    return as_flags({"device": "cpu", **settings})


@pytest.mark.slow(inputs=INPUTS, ignores=READERS + RUN_FOLDER)
@with_wide_model
@pytest.mark.parametrize(("method", "format"), [("lora", "merged"), ("qlora", "gguf")])
def test_a_model_twice_the_size_of_the_budget(wide_model, run, tmp_path, method, format):
    budget = 1
    assert (wide_model / "model.safetensors").stat().st_size > 2 * budget * GIB
    data = prose_rows(tmp_path / "rows.jsonl", 3, 60)
    flags = on_the_cpu(model=wide_model, data=data, method=method, batch=2, steps=1, holdout=0.3, save_every=1)
    assert peak_gib("train", *flags, "--memory-gib", budget, "--out", run) <= budget
    before, after = events(run, "eval")
    assert after["loss"] < before["loss"]
    assert peak_gib("chat", run, "--prompt", "Hello", "--max-new-tokens", 2) <= budget
    assert peak_gib("export", run, "--format", format, "--out", tmp_path / "export") <= budget


@only_trains
@with_wide_model
def test_the_elevator_on_wide_blocks(wide_model, run):
    flags = on_the_cpu(model=wide_model, data=PROSE, method="elevator", seq_len=64, batch=1, steps=2, holdout=0)
    assert peak_gib("train", *flags, "--memory-gib", 3.5, "--out", run) <= 3.5
    assert len(events(run, "ride")) == 2


@only_trains
@pytest.mark.parametrize(("model", "method"), [(SMOLLM, "lora"), (SMOLLM, "qlora"), (GPT2, "lora")])
@pytest.mark.parametrize("spare_gib", [0, 0.6])
def test_the_smallest_budget_said_to_fit_and_a_roomier_one(run, tmp_path, model, method, spare_gib):
    data = prose_rows(tmp_path / "rows.jsonl", 4, 1500)
    flags = on_the_cpu(model=model, data=data, method=method, batch=3, steps=2, holdout=0.25, seq_len=512, out=run)
    budget = smallest_budget(flags) + spare_gib
    assert peak_gib("train", *flags, "--memory-gib", budget) <= budget
    before, *_, after = events(run, "eval")
    assert after["loss"] < before["loss"] < 5  # real weights, streamed through so small a window, still read English


@only_trains
def test_examples_of_many_lengths_do_not_pile_up_kernels(run, tmp_path):
    rows = [{"question": "Go on.", "answer": "and on " * words} for words in range(5, 45)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = on_the_cpu(model=GPT2, data=data, batch=1, steps=30, holdout=0, matmul="onednn")
    budget = json.loads(trickletune("estimate", *flags, "--memory-gib", 0.1, "--json").stdout)["peak_gib"] + 0.01
    assert peak_gib("train", *flags, "--memory-gib", budget, "--out", run) <= budget


@pytest.mark.slow(inputs=INPUTS, ignores=EXPORT)
def test_scoring_and_labelling_keep_a_tight_budget(run, tmp_path):
    budget, tickets = 0.65, ASSETS / "samples" / "tickets.csv"
    trickletune("train", *on_the_cpu(model=SMOLLM, data=tickets, steps=1, holdout=0.02), "--out", run)
    some = tmp_path / "some.csv"
    some.write_text("".join(tickets.read_text().splitlines(keepends=True)[:140]))
    for command in (["score", run], ["apply", run, "--data", some, "--out", tmp_path / "labelled.xlsx"]):
        assert 0.4 < peak_gib(*command, "--memory-gib", budget) <= budget


@pytest.mark.slow(inputs=(*ENGINE, "benchmarks"), ignores=READERS + RUN_FOLDER + EXPORT)
@pytest.mark.parametrize("budget", [0.65, 1.05])
def test_more_replies_than_the_budget_has_rows_for(tmp_path, budget):
    model = fetch_model(SMOLLM)
    streamed(model).adapter.save(tmp_path / "adapter", SMOLLM)
    prompts = [list(range(100 + 7 * number, 105 + 7 * number)) for number in range(40)] + [list(range(100, 400))]
    job = {"model": str(model), "adapter": str(tmp_path / "adapter"), "prompts": prompts, "new_tokens": 12}
    timing = in_a_process("trickletune", job | {"memory_gib": budget}, tmp_path)
    assert [len(reply) for reply in timing.replies] == [12] * len(prompts)
    assert timing.peak_gib <= budget
