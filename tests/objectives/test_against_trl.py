"""Each objective's loss and every adapter gradient against TRL's, with replies of 2 and of 200 tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore
from trickletune.engine.objectives.dpo import Dpo
from trickletune.engine.objectives.kto import Kto
from trickletune.engine.objectives.orpo import Orpo
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.adapter import AdapterSpec

from tests.support.commands import events
from tests.support.models import ADAPTED, VOCAB, gradients, replica, streamed, worst_error
from tests.support.trl import trl_gradients
from trickletune import Settings, TrainingJob

BETA = 0.05
PREFERENCES = {"dpo": Dpo, "orpo": Orpo, "kto": Kto}


def pairs(shapes=((20, 2, 200), (3, 200, 2), (12, 9, 14), (30, 2, 2))):
    """(the prompt's tokens, the reply's, the other reply's) for each."""
    random = np.random.default_rng(5)

    def sample(prompt, length, key):
        ids = np.append(prompt, random.integers(3, VOCAB, size=length))
        return Sample(ids, np.arange(len(ids)) >= len(prompt), key)

    prompts = [random.integers(3, VOCAB, size=shape[0]) for shape in shapes]
    return [
        replace(sample(prompt, own, key), partner=sample(prompt, other, ~key), is_good=key % 2 == 0)
        for key, (prompt, (_, own, other)) in enumerate(zip(prompts, shapes, strict=True))
    ]


def worker_for(model, objective):
    worker = replica(model, PREFERENCES[objective](BETA))
    return replace(worker, spec=RunSpec(settings=Settings(model="m", objective=objective)))


def with_reference(worker, batch):
    found = worker.reply_log_probs(batch, as_in_training=True)
    return [replace(s, reference=found[s.key], partner=replace(s.partner, reference=found[~s.key])) for s in batch]


def move(model, batch):
    """Change the adapter so that the partners become likelier, which makes KTO's estimate of the divergence count."""
    replica(model).accumulate([sample.partner for sample in batch], "", 1.0)
    with torch.no_grad():
        for parameter in model.parameters.values():
            parameter -= 0.001 * parameter.grad.sign()
            parameter.grad.zero_()


@pytest.mark.parametrize("objective", PREFERENCES)
@pytest.mark.parametrize(("family", "pass_tokens"), [("llama", 2000), ("llama", 10), ("qwen3_5_text", 230)])
def test_a_preference_from_an_adapter_equals_trl_however_it_is_split(tiny, tmp_path, objective, family, pass_tokens):
    model = streamed(tiny(family), pass_tokens=pass_tokens, micro_tokens=50)
    worker = worker_for(model, objective)
    model.adapter.save(tmp_path / "start", "base")
    batch = with_reference(worker, pairs())
    move(model, batch)
    model.adapter.save(tmp_path / "now", "base")
    metrics = worker.accumulate(batch, "", 1.0)

    loss, expected = trl_gradients(objective, BETA, tiny(family), tmp_path / "start", tmp_path / "now", batch, tmp_path)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert worst_error(gradients(model), expected, 2 * ADAPTED[family]) <= 1e-4
    assert len(worker.backbone.passes) == 1 if pass_tokens == 2000 else len(worker.backbone.passes) > 1
    assert worker.evaluate(batch).means()["loss"] == pytest.approx(loss, rel=1e-4)
    if objective == "kto":
        assert worker.objective.prepare(worker.backbone, batch, None).totals["divergence"] > 1


@pytest.mark.parametrize("objective", ["dpo", "orpo"])
def test_a_pair_shares_a_pass_and_its_prompt_is_computed_once(tiny, objective):
    worker = worker_for(streamed(tiny("llama"), pass_tokens=10, micro_tokens=10), objective)
    worker.accumulate(pairs([(20, 5, 7)]), "", 1.0)
    assert [size.tokens for size in worker.backbone.passes] == [19 + 6 + 8]


def test_a_pair_on_both_sides_of_long_ropes_switch_equals_each_reply_alone(tiny):
    worker, [pair] = worker_for(streamed(tiny("phi3")), "dpo"), pairs([(10, 2, 30)])
    together = worker.reply_log_probs([pair], as_in_training=False)
    alone = {each.key: -replica(worker.model).evaluate([each]).values["loss"] for each in pair.with_partner}
    assert together == pytest.approx(alone, rel=1e-5)


def second_gradient(run):
    """Recover update 2's gradient from AdamW's first moment, which is 0.9 of the last one and 0.1 of the gradient."""
    first, second = (load_file(run.checkpoints.folder(step) / "optimizer.safetensors") for step in (1, 2))
    keys = [key for key in first if key.endswith("/exp_avg")]
    return {key.removesuffix("/exp_avg"): (second[key] - 0.9 * first[key]) / 0.1 for key in keys}


def real_run(model, tmp_path, rows, processes, from_adapter, reward_funcs=(), **settings):
    """Make two updates on all the rows, and return the run and the folder of the adapter that it began from."""
    start = streamed(model, spec=AdapterSpec(rank=4, alpha=8))
    if not from_adapter:
        for name, parameter in start.parameters.items():
            parameter.data *= "lora_B" not in name
    start.adapter.save(tmp_path / "start", str(model))
    fixed = {"steps": 2, "batch": len(rows), "holdout": 0, "clip": 0, "lr": 0.002, "save_every": 1, "rank": 4}
    chosen = Settings(
        model=str(model),
        data=rows,
        out=tmp_path / "run",
        from_adapter=tmp_path / "start" if from_adapter else None,
        device="cpu",
        dtype="fp32",
        processes=processes,
        **fixed | settings,
    )
    return TrainingJob(chosen, reward_funcs=reward_funcs).train(progress=False), tmp_path / "start"


@pytest.mark.parametrize("objective", PREFERENCES)
def test_a_real_run_on_two_processes_equals_trl(chat_model, tmp_path, objective):
    replies = [("x", "q" * 199), ("z" * 199, "y"), ("the sea", "the answer")]
    rows = [{"prompt": f"Why {n}?", "chosen": one, "rejected": other} for n, (one, other) in enumerate(replies)]
    run, start = real_run(chat_model, tmp_path, rows, 2, True, objective=objective, beta=BETA, batch=6)
    store = TokenStore(run.data_folder)
    samples = store.read(range(len(store)))
    assert {2, 200} <= {sample.supervised for sample in samples}

    loss, expected = trl_gradients(objective, BETA, chat_model, start, run.checkpoints.folder(1), samples, tmp_path)
    assert events(run.folder, "step")[1]["loss"] == pytest.approx(loss, rel=1e-4)
    assert worst_error(second_gradient(run), expected, 2 * ADAPTED["llama"]) <= 1e-4


@pytest.mark.parametrize(("processes", "beta", "from_adapter"), [(1, 0, False), (1, 0.5, False), (2, 0.5, True)])
def test_a_real_run_on_rewards_equals_trl(chat_model, tmp_path, processes, beta, from_adapter):
    groups = {}

    def reward(prompts, completion_ids, place, trainer_state, **_):
        """One prompt's replies all earn the same, and one reply of another is not judged."""
        rewards = [1.0 if own == 0 else sum(ids) % 7 for own, ids in zip(place, completion_ids, strict=True)]
        rewards = [
            None if own == 1 and n % 4 == 0 else each for n, (own, each) in enumerate(zip(place, rewards, strict=True))
        ]
        for own, ids, each in zip(place, completion_ids, rewards, strict=True):
            groups.setdefault(trainer_state.global_step, {}).setdefault(own, []).append((ids, each))
        return rewards

    rows = [{"prompt": f"Say {'it ' * n}", "place": n} for n in range(4)]
    settings = {"objective": "grpo", "beta": beta, "group_size": 4, "reply_tokens": 200}
    run, start = real_run(chat_model, tmp_path, rows, processes, from_adapter, [reward], **settings)
    prompts, second = TokenStore(run.data_folder).read(range(4)), groups[1]
    rollouts = [
        Sample(np.append(prompts[place].ids, ids), np.arange(len(prompts[place]) + len(ids)) >= len(prompts[place]))
        for place, group in second.items()
        for ids, _ in group
    ]
    rewards = [[each for _, each in group] for group in second.values()]
    lengths = [rollout.supervised for rollout in rollouts]
    assert min(lengths) < max(lengths) == 200

    now = run.checkpoints.folder(1)
    loss, expected = trl_gradients("grpo", beta, chat_model, start, now, rollouts, tmp_path, rewards)
    step = events(run.folder, "step")[1]
    assert step["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
    assert worst_error(second_gradient(run), expected, 2 * ADAPTED["llama"]) <= 1e-4
    assert step["reward"] == pytest.approx(np.mean([each for group in rewards for each in group if each is not None]))
    assert (step["equal_groups"], step["reply_tokens"]) == (0.25, pytest.approx(np.mean(lengths)))
