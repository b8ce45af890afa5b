import math

import pytest
import torch
from trickletune.engine.planning.layout import Layout
from trickletune.engine.settings import Settings
from trickletune.engine.training.optimizer import Optimizer, learning_rate


def fit(layout, steps=30):
    torch.manual_seed(0)
    weight, goal = torch.nn.Parameter(torch.zeros(64, 128)), torch.randn(64, 128)
    optimizer = Optimizer({"weight": weight}, Settings(model="m"), layout)
    for _ in range(steps):
        (weight - goal).square().sum().backward()
        optimizer.step(0.01)
    return weight.detach(), optimizer


def test_state_on_the_host_changes_nothing():
    assert torch.equal(fit(Layout(optimizer_on="host"))[0], fit(Layout())[0])


@pytest.mark.parametrize("place", ["device", "host"])
def test_8_bit_adam_has_8_bit_state_and_follows_the_plain_one(place):
    weight, optimizer = fit(Layout(optimizer="adamw8bit", optimizer_on=place))
    plain = fit(Layout())[0]
    assert next(iter(optimizer._adam.state.values()))["state1"].dtype == torch.uint8
    assert (weight - plain).norm() / plain.norm() < 0.1


def test_a_gradient_that_is_not_finite_is_dropped():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = Optimizer({"weight": weight}, Settings(model="m"), Layout())
    weight.grad[0] = math.inf
    assert not math.isfinite(optimizer.step(0.1))
    assert (weight.tolist(), weight.grad.tolist()) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447])],
)
def test_schedules(schedule, expected):
    settings = Settings(model="m", lr=1, warmup=0.3, schedule=schedule)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("size", [1e-3, 10])  # unclipped, and clipped
def test_steps_are_bit_for_bit_those_of_torchs_own_clipping_and_adamw(size):
    torch.manual_seed(0)
    settings = Settings(model="m", clip=1, weight_decay=0.1)
    ours = {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in (("a", (4, 33)), ("b", (17, 4)))}
    theirs = [torch.nn.Parameter(parameter.detach().clone()) for parameter in ours.values()]
    optimizer, adam = Optimizer(ours, settings, Layout()), torch.optim.AdamW(theirs, 0.01, weight_decay=0.1, fused=True)
    for _ in range(3):
        for own, other in zip(ours.values(), theirs, strict=True):
            other.grad = own.grad.add_(torch.randn_like(own) * size).clone()
        norm = float(torch.nn.utils.get_total_norm([other.grad for other in theirs]))
        for other in theirs:
            other.grad *= min(1.0, 1 / (norm + 1e-6))
        adam.step()
        assert optimizer.step(0.01) == norm
    torch.testing.assert_close(list(ours.values()), theirs, rtol=0, atol=0)
