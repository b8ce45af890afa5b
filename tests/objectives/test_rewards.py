"""The built-in rewards, the settings that choose them, and the sampling of the replies that they judge."""

import numpy as np
import pytest
import torch
from trickletune.engine.data.store import Details
from trickletune.engine.evaluation.trend import trend_of
from trickletune.engine.events import Step
from trickletune.engine.generation.options import Sampling
from trickletune.engine.generation.sampling import Sampler
from trickletune.engine.objectives.rewards import Attempt, Rewards

from trickletune import Settings, UserError

KEYS = {"reward": "json", "reward_keys": "event, day"}


@pytest.mark.parametrize(
    ("settings", "expected", "reply", "reward"),
    [
        ({"reward": "number"}, "3 and 4 make #### 1,007", "It is 2, so 1007.", 1),
        ({"reward": "number"}, "7", "7 or 8", 0),
        ({"reward": "number"}, "", "No idea", 0),
        ({"reward": "number"}, "7", "<think>7</think>No idea", 0),
        ({"reward": "label"}, "Refund", "refund.", 1),
        ({"reward": "label"}, "Refund", "Refund, or delivery", 0.5),
        ({"reward": "label"}, "Refund", "Refunds, or refund", 0),
        ({"reward": "label"}, "", "", 0),
        (KEYS, "", '{"event": "tea", "day": "Monday"}', 1),
        (KEYS, "", '{"event": "tea"}', 2 / 3),
        (KEYS, "", 'Here: {"event": "tea", "day": "Monday"}', 0.5),
        (KEYS, "", '{"event": "tea", "day": ', 0),
        ({"reward": "pattern", "reward_pattern": r"^Dear \w+"}, "", "Dear Jo", 1),
        ({"reward": "pattern", "reward_pattern": r"^Dear \w+"}, "", "My Dear Jo", 0),
        ({"reward": "length", "reward_words": 2}, "", "one two", 1),
        ({"reward": "length", "reward_words": 2}, "", "one two three four", 0.5),
        ({"reward": "length", "reward_words": 2}, "", "", 0),
        ({"reward": ["number", "length"], "reward_words": 2}, "7", "7", 1.5),
    ],
)
def test_what_a_reply_earns(settings, expected, reply, reward):
    rewards = Rewards(Settings(model="m", objective="grpo", **settings))
    assert rewards([Attempt(reply, [], Details(answer=expected))]) == [pytest.approx(reward)]


def test_a_pattern_that_would_never_finish_ends_the_run_with_a_remedy(monkeypatch):
    monkeypatch.setattr("trickletune.engine.objectives.rewards._LONGEST_SEARCH_S", 0.01)
    rewards = Rewards(Settings(model="m", reward="pattern", reward_pattern="^(a|aa)+$"))
    with pytest.raises(UserError, match="simpler pattern"):
        rewards([Attempt("a" * 100 + "b", [], Details())])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "json,os.system"}, "no reward 'os.system'"),
        ({"reward": [len]}, "reward_funcs"),
        ({"reward_pattern": "("}, "backslash"),
        ({"objective": "dpo", "beta": 0}, "learns no preference"),
        ({"objective": "grpo", "dtype": "int8"}, "Turn it off"),
        ({"objective": "grpo", "beta": 0.1, "method": "elevator"}, "second model"),
        ({"group_size": 1}, "from 2 to 256"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Settings(model="m", **settings)


def test_the_quick_way_of_sampling_follows_the_softmax():
    shares = torch.tensor([0.0, 0.6, 0.0, 0.3, 0.1, 0.0])
    sampler = Sampler(Sampling(temperature=1, seed=0, draws_like_transformers=False))
    counts = np.bincount([sampler.choose(shares.log() + 5, [0]) for _ in range(4000)], minlength=6)
    assert counts / 4000 == pytest.approx(shares.numpy(), abs=0.025)
    assert not counts[[0, 2, 5]].any()


@pytest.mark.parametrize(("slope", "trend"), [(0.02, "learning"), (0, "levelled off"), (-0.02, "diverging")])
def test_a_run_on_rewards_is_judged_by_them_and_not_by_its_loss(slope, trend):
    random, figures = np.random.default_rng(0), {"tokens": 1, "seconds": 1, "peak_gib": 1, "lr": 1, "steps": 40}
    figures |= {"grad_norm": 1, "reading_s": 0, "optimizer_s": 0}
    steps = [Step(step=n, loss=0.01 * n, reward=slope * n + random.normal(0, 0.03), **figures) for n in range(40)]
    assert trend_of(steps, []) == trend
