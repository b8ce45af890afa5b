"""The optimizer step: AdamW with gradient clipping, the learning rate's schedule, and the loss scale for fp16."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit
from torch import Tensor, nn
from trickletune.engine.planning.layout import Layout
from trickletune.engine.settings import Settings
from trickletune.engine.weights.checkpoint import read_header
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.writer import TensorWriter


def learning_rate(settings: Settings, step: int, total: int) -> float:
    """Return the rate for update `step`, counted from 1. Neither the first nor the last has a rate of zero."""
    assert settings.lr is not None
    warmup = math.ceil(round(settings.warmup * total, 6))
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - warmup - 1) / (total - warmup)
    return settings.lr * ((1 + math.cos(math.pi * done)) / 2 if settings.schedule == "cosine" else 1 - done)


class Optimizer:
    """AdamW in 32 or 8 bits, with its state on the device or offloaded to the host."""

    def __init__(
        self, named: Mapping[str, nn.Parameter], settings: Settings, layout: Layout, undecayed: Collection[str] = ()
    ) -> None:
        """`undecayed` names the parameters that get no weight decay."""
        self._names, parameters = list(named), list(named.values())
        self._parameters, self._clip = parameters, settings.clip
        # On the host, AdamW works on its own copy of the parameters: gradients go there and values come back.
        self._on_host = layout.optimizer_on == "host"
        self._stepped = (
            [nn.Parameter(p.detach().to("cpu", copy=True)) for p in parameters] if self._on_host else parameters
        )
        for parameter in {*parameters, *self._stepped}:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
        by_name = dict(zip(self._names, self._stepped, strict=True))
        groups: list[dict[str, Any]] = [
            {"params": [by_name[name] for name in named if name not in undecayed]},
            {"params": [by_name[name] for name in named if name in undecayed], "weight_decay": 0.0},
        ]
        # The state is made now, so that the first update's peak is like any other's.
        if layout.optimizer == "adamw8bit":
            self._adam = AdamW8bit(groups, weight_decay=settings.weight_decay)
            self.step(0.0)  # which changes nothing
            for state in self._adam.state.values():
                state["step"] = 0
        else:  # fused, because the default on a GPU makes a temporary as large as all of them
            self._adam = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
            for parameter in self._stepped:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self._adam.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def gradient_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm(_gradients(self._parameters)))

    def step(self, rate: float, loss_scale: float = 1.0, whole_norm: float | None = None) -> float:
        """Apply and clear the gradients, and return their norm. If it is not finite, only clear them.

        If these parameters are a shard, `whole_norm` is the `gradient_norm` of all the shards together.
        """
        gradients = _gradients(self._parameters)
        norm = (self.gradient_norm() if whole_norm is None else whole_norm) / loss_scale
        if math.isfinite(norm):
            factor = (min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0) / loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            if self._on_host:
                for on_host, gradient in zip(_gradients(self._stepped), gradients, strict=True):
                    on_host.copy_(gradient)
            for group in self._adam.param_groups:
                group["lr"] = rate
            self._adam.step()
            if self._on_host:
                for parameter, stepped in zip(self._parameters, self._stepped, strict=True):
                    parameter.data.copy_(stepped.data)
        self.clear()
        return norm

    def clear(self) -> None:
        torch._foreach_zero_(_gradients(self._parameters))

    def save(self, path: Path) -> None:
        """Write the state a tensor at a time, so that saving needs no memory of its own."""
        states = {name: self._adam.state[stepped] for name, stepped in zip(self._names, self._stepped, strict=True)}
        with path.open("wb") as file:
            writer = TensorWriter(file, sum(map(len, states.values())))
            for name, state in states.items():
                for part, value in state.items():
                    writer.add(f"{name}/{part}", torch.as_tensor(value).cpu())
            writer.finish()

    def load(self, paths: Iterable[Path]) -> None:
        """Take these parameters' state from whichever of a checkpoint's files holds it."""
        parameters = dict(zip(self._names, self._stepped, strict=True))
        for key, span in (item for path in paths for item in read_header(path).items()):
            name, _, part = key.partition("/")
            if name not in parameters:
                continue
            self._adam.state[parameters[name]].pop(part, None)
            value = read_span(span).to(parameters[name].device)
            # bitsandbytes counts its steps in a plain integer, and torch in a tensor.
            self._adam.state[parameters[name]][part] = int(value) if span.dtype == "I64" else value


def _gradients(parameters: Collection[nn.Parameter]) -> list[Tensor]:
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    assert len(gradients) == len(parameters)
    return gradients


@dataclass
class LossScale:
    """Dynamic loss scaling. fp16 gradients underflow unless the loss is scaled up, and overflow if it is too far."""

    value: float
    dynamic: bool
    clean_updates: int = 0

    GROW_AFTER = 200

    @classmethod
    def for_dtype(cls, dtype: str) -> "LossScale":
        return cls(2.0**14, dynamic=True) if dtype == "fp16" else cls(1.0, dynamic=False)

    def shrink(self) -> bool:
        """Lower the scale after an overflow, or return False if a smaller one cannot help."""
        if not self.dynamic or self.value <= 1:
            return False
        self.value, self.clean_updates = max(1.0, self.value / 4), 0
        return True

    def succeeded(self) -> None:
        """Count an update without overflow, and double the scale after enough of them."""
        self.clean_updates += 1
        if self.dynamic and self.clean_updates % self.GROW_AFTER == 0:
            self.value *= 2
