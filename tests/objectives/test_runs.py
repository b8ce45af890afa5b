"""Whole runs on preferences and rewards: resuming, the reference, the plan, the scorecard and exports."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from trickletune.engine.api.queueing import queue_run
from trickletune.engine.data.store import TokenStore
from trickletune.engine.planning.estimate import exact_planner
from trickletune.engine.planning.layout import EarlierSizes
from trickletune.engine.runs.folder import Run
from trickletune.engine.training.reference import Reference

from tests.support.commands import as_flags, events, started, trickletune, write_jsonl
from tests.support.exports import save_chat_model
from tests.support.models import replica, streamed
from tests.support.slow_tier import ENGINE, EXPORT, READERS
from trickletune import Settings, TrainingJob, UserError, open_run

PAIRS = [
    {"prompt": f"What is number {n}?", "chosen": f"{n} is in the open sea", "rejected": f"{n} xqz zq x"}
    for n in range(40)
]
COMMON = {"steps": 12, "batch": 4, "device": "cpu", "dtype": "fp32", "holdout": 0.4, "lr": 0.003, "eval_every": 4}
REWARDED = {"objective": "grpo", "reward": "pattern", "reward_pattern": "[aeiou]", "reply_tokens": 8, "group_size": 4}


def train(model, data, run, **settings):
    return ("train", "--model", model, "--data", data, "--out", run, *as_flags(COMMON | settings))


def outcome(run):
    fields = ("step", "loss", "accuracy", "reward", "reply_tokens")
    curves = [[list(map(event.get, fields)) for event in events(run, kind)] for kind in ("step", "eval")]
    result = open_run(run)
    return curves, (
        result.adapter / "adapter_model.safetensors" if result.adapter else result.model / "model.safetensors"
    ).read_bytes()


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS)


@pytest.mark.slow(inputs=ENGINE, ignores=READERS + EXPORT)
@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "dpo", "from_adapter": True, "dropout": 0.1},
        {"objective": "dpo", "method": "elevator", "elevator_blocks": 1},
        {"objective": "orpo"},
        {"objective": "kto", "method": "full"},
        REWARDED | {"from_adapter": True, "beta": 0.1},
    ],
    ids=lambda settings: f"{settings['objective']}-{settings.get('method', 'lora')}",
)
def test_a_killed_run_resumes_bit_for_bit(chat_model, pairs, tmp_path, gate, settings):
    if settings.get("from_adapter"):
        streamed(chat_model).adapter.save(tmp_path / "start", str(chat_model))
        settings = settings | {"from_adapter": tmp_path / "start"}
    trickletune(*train(chat_model, pairs, tmp_path / "whole", save_every=3, **settings))
    command = train(chat_model, pairs, tmp_path / "killed", save_every=3, **settings)
    for update in (2, 7):  # before the first checkpoint, and after one
        gate.close_after_update(update)
        with started(*command):
            gate.wait_until_reached()
        command = ("resume", tmp_path / "killed")
    if settings.get("from_adapter"):  # the reference is the run's own by now
        (tmp_path / "start" / "adapter_model.safetensors").unlink()
    gate.open()
    trickletune(*command)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


def test_dpo_learns_and_is_scored_and_exported_by_its_own_measure(pairs, tmp_path):
    model, run = save_chat_model(tmp_path / "model"), tmp_path / "run"
    printed = trickletune(*train(model, pairs, run, objective="dpo")).stderr
    first, *_, last = events(run, "eval")
    assert (first["loss"], first["accuracy"], first["perplexity"]) == (pytest.approx(0.693147), 0.5, None)
    assert last["accuracy"] > 0.9
    assert f"it prefers the better answer {last['accuracy']:.0%} of the time" in printed

    card = json.loads(trickletune("score", run, "--json", "--max-new-tokens", 4).stdout)
    assert (card["base"]["ranked"], card["tuned"]["ranked"]) == (0.5, last["accuracy"])
    assert card["verdict"]["outcome"] == "worked"
    exported = open_run(run).export("gguf", tmp_path / "gguf", "q8_0")
    assert exported.loss == pytest.approx(last["loss"], abs=0.05)
    assert exported.kept > 0.9
    assert "| objective | dpo |" in (tmp_path / "gguf" / "README.md").read_text()


def test_grpo_raises_a_reward_on_bare_prompts_and_is_scored_by_it(chat_model, tmp_path):
    data, run = write_jsonl(tmp_path / "asks.jsonl", [{"prompt": row["prompt"]} for row in PAIRS]), tmp_path / "run"
    trickletune(
        *train(chat_model, data, run, **REWARDED | {"steps": 25, "lr": 0.01, "eval_every": 25, "group_size": 8})
    )
    first, last = events(run, "eval")
    assert last["reward"] > 2 * first["reward"] > 0
    assert all(0 <= event["reward"] <= 1 for event in events(run, "step"))
    compared = open_run(run).compared_replies()
    assert (compared.step, compared.prompt[:14]) == (25, "What is number")
    assert compared.best_reward >= compared.worst_reward
    assert "What is number" not in (run / "events.jsonl").read_text()

    card = open_run(run).score()
    assert (card.base["reward"], card.tuned["reward"], card.verdict.outcome) == (
        first["reward"],
        last["reward"],
        "worked",
    )
    assert "chrf" not in card.tuned


def test_a_run_whose_replies_all_earn_nothing_ends_early_and_says_why(chat_model, pairs, tmp_path):
    settings = REWARDED | {"reward_pattern": "never said", "steps": 100, "holdout": 0, "batch": 1, "reply_tokens": 2}
    printed = trickletune(*train(chat_model, pairs, tmp_path / "run", **settings)).stderr
    steps = events(tmp_path / "run", "step")
    assert [(step["equal_groups"], step["grad_norm"]) for step in steps] == [(1, 0)] * 30
    assert "Nothing has been learned: all the replies to each prompt got the same reward" in printed
    assert "None earned anything" in printed
    assert "time limit" not in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "grpo"}, "No reward is chosen"),
        ({"objective": "grpo", "reward": "length"}, "reward-words"),
        ({"objective": "grpo", "reward": "number"}, "no example has one"),
        ({"objective": "grpo", "reward": "python:print"}, "reward_funcs"),
        ({"objective": "dpo", "search_minutes": 5}, "is for the objectives sft and orpo"),
    ],
)
def test_a_run_that_cannot_learn_is_refused_before_it_has_a_folder(
    chat_model, tmp_path, no_bf16_probe, settings, message
):
    rows = [{"prompt": f"Why {n}?", "chosen": "Because.", "rejected": "No."} for n in range(20)]
    with pytest.raises(UserError, match=message):
        TrainingJob(Settings(model=str(chat_model), data=rows, out=tmp_path / "run", **settings)).train()
    assert not (tmp_path / "run").exists()


def test_a_reward_function_gets_trls_arguments_and_its_failure_loses_nothing(chat_model, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"Why {n}?"}], "answer": n} for n in range(4)]
    calls = []

    def vowels(prompts, completions, answer, trainer_state, **_):
        calls.append((prompts[0], completions[0], answer[0], trainer_state.max_steps))
        if len(calls) == 3:
            raise KeyError("a slip")
        return [sum(map("aeiou".count, reply[0]["content"])) for reply in completions]

    chosen = COMMON | {"objective": "grpo", "steps": 4, "holdout": 0, "reply_tokens": 8, "group_size": 2}
    settings = Settings(model=str(chat_model), data=rows, out=tmp_path / "run", **chosen)
    with pytest.raises(UserError, match=r"vowels failed \(KeyError") as failure:
        TrainingJob(settings, reward_funcs=[vowels]).train(progress=False)
    assert isinstance(failure.value.__cause__, KeyError)
    prompt, [completion], answer, most_steps = calls[0]
    assert (prompt, completion["role"], most_steps) == (rows[answer]["prompt"], "assistant", 4)

    assert "has these reward functions: vowels" in trickletune("resume", tmp_path / "run", status=2).stderr
    with pytest.raises(UserError, match="has these reward functions: vowels"):
        queue_run(Run(tmp_path / "run"))
    run = TrainingJob.resume(tmp_path / "run", reward_funcs=[vowels], progress=False)
    assert ([step["step"] for step in events(run.folder, "step")], len(calls)) == ([1, 2, 3, 4], 5)


def planner_of(model, **settings):
    return exact_planner(Settings(model=str(model), data=PAIRS, device="cpu", **settings))


def test_the_plan_counts_a_whole_pair_and_the_rollouts(chat_model, no_bf16_probe):
    planner, store, _ = planner_of(chat_model, objective="dpo", holdout=0)
    pairs = store.read(range(len(store)))
    assert planner.fitter().work.longest == max(len(each) + each.partner.supervised + 1 for each in pairs)
    with_dropout = replace(planner, settings=replace(planner.settings, dropout=0.1))
    assert with_dropout.fitter().work.longest == max(len(each) + len(each.partner) for each in pairs)

    planner, _, _ = planner_of(chat_model, **REWARDED | {"reply_tokens": 500, "batch": 4})
    plan = planner.plan()
    assert (plan.layout.rows, list(plan.phases)) == (16, ["train", "evaluate", "generate"])
    resumed = replace(planner, earlier_pass_size=EarlierSizes(plan.layout.pass_tokens, plan.layout.micro_tokens, 3))
    assert resumed.plan().layout.rows == 3
    assert resumed.plan().phases["generate"] < plan.phases["generate"]


def test_a_time_limit_cuts_the_reference_short_and_a_pause_keeps_what_is_measured(chat_model, tmp_path, no_bf16_probe):
    planner, cached, _ = planner_of(chat_model, objective="dpo")
    store, worker = TokenStore(shutil.copytree(cached.folder, tmp_path / "data")), replica(streamed(chat_model))
    spec, updates = planner.resolve(planner.plan()), np.arange(40).reshape(10, 4)
    reference = Reference.of_run(spec, store, None)
    reference.measure_learned(worker, updates, 40, minutes=None, until=0, show=lambda *_: None)
    assert reference.most_updates == 1
    kept = Reference.of_run(spec, store, None).attach(store.read(range(8)))
    assert [math.isfinite(each.partner.reference) for each in kept] == [True] * 4 + [False] * 4
