"""Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300), with TRL's default loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from trickletune.engine.data.decoding import ReplyDecoder
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import Details, TokenStore
from trickletune.engine.events import RepliesCompared
from trickletune.engine.objectives.accumulation import token_log_probs
from trickletune.engine.objectives.objective import (
    Figures,
    LogProbs,
    LossGroup,
    Objective,
    PassLoss,
    Prepared,
    Totals,
    add_up,
    part_name,
)
from trickletune.engine.objectives.rewards import Attempt, Rewards
from trickletune.engine.objectives.rollouts import Rollout, roll_out
from trickletune.engine.planning.rollouts import TESTED_REPLIES
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.adapter import Adapter
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import ForwardContext

_REFERENCE_FILE = "reference.safetensors"
_LEAST_SPREAD = 1e-4  # which TRL adds to a group's standard deviation


@dataclass(frozen=True)
class _Scored(LossGroup):
    """One reply. Its advantage is known before the pass, so it need not share one with the rest of its group."""

    advantage: float
    reference: Tensor | None = None
    """Its tokens' log-probabilities before the first update."""


class Grpo(Objective):
    """Samples a group of replies to each prompt, and makes those with more reward than the group's mean likelier.

        advantage = (reward - the group's mean) / (the group's standard deviation + 1e-4)
        loss = mean over all the update's reply tokens of ratio * (-advantage + beta * (exp(d) - d - 1))

    d is log p_reference - log p. Each reply is used for one update, so ratio = p / p.detach() is 1 and is never
    clipped. A group with equal rewards has no advantage, so without a beta it needs no pass.
    """

    def __init__(self, spec: RunSpec, store: TokenStore, adapter: Adapter | None) -> None:
        """A new run's `adapter` must be as it is before the first update."""
        self._settings, self._rewards = spec.settings, Rewards(spec.settings)
        self._decoder = ReplyDecoder(store.folder)
        self._details_of: Callable[[int], Details] = store.details_reader()
        self._reference: Adapter | None = None
        """The starting adapter. A new adapter changes nothing, so the model without one is its reference."""
        if adapter and spec.settings.beta and spec.settings.from_adapter:
            self._reference = adapter.frozen_copy(spec.checkpoint and spec.checkpoint / _REFERENCE_FILE)

    def prepare(self, backbone: Backbone, samples: Sequence[Sample], update_key: str | None) -> Prepared:
        settings, is_test = self._settings, update_key is None
        assert settings.reply_tokens
        count, seed = (
            (TESTED_REPLIES, f"{settings.seed}/test") if update_key is None else (settings.group_size, update_key)
        )
        groups = roll_out(backbone, samples, count, settings.reply_tokens, self._decoder, seed)
        examples = [self._details_of(sample.key) for sample in samples]
        attempts = [
            Attempt(rollout.text, rollout.reply_ids, example)
            for group, example in zip(groups, examples, strict=True)
            for rollout in group
        ]
        rewards = np.array(self._rewards(attempts)).reshape(len(samples), count)
        metrics = add_up(map(_group_metrics, groups, rewards))
        if is_test:
            parts = {
                part_name(sample.key): -float(np.nansum(own)) for sample, own in zip(samples, rewards, strict=True)
            }
            return Prepared([], {"weight": rewards.size}, metrics | parts)
        compared = _widest_contrast(examples, groups, rewards)
        scored = self.with_advantages(backbone, [[rollout.sample for rollout in group] for group in groups], rewards)
        return Prepared(scored, {"weight": metrics.get("reply tokens", 0)}, metrics, compared)

    def with_advantages(
        self, backbone: Backbone, groups: Sequence[Sequence[Sample]], rewards: NDArray[np.float64]
    ) -> list[_Scored]:
        """Return the replies that have a gradient, given rewards of (groups, replies)."""
        scored = [
            _Scored([sample], advantage)
            for group, own in zip(groups, rewards, strict=True)
            for sample, advantage in zip(group, _advantages(own), strict=True)
            if advantage or self._settings.beta
        ]
        if not self._settings.beta:
            return scored
        reference = token_log_probs(backbone, scored, ForwardContext(adapter=self._reference))
        return [replace(each, reference=reference[each.samples[0]]) for each in scored]

    def denominator(self, totals: Totals) -> float:
        """Return the number of reply tokens in an update, or of replies in an evaluation."""
        return totals["weight"]

    def loss(self, log_probs: LogProbs, groups: Sequence[LossGroup], totals: Totals) -> PassLoss:
        by_sample, losses = log_probs.by_sample(), []
        for reply in groups:
            assert isinstance(reply, _Scored)
            values = by_sample[reply.samples[0]]
            token_losses = torch.full_like(values, -reply.advantage)
            if reply.reference is not None and self._settings.beta:
                drift = reply.reference - values
                token_losses = token_losses + self._settings.beta * (drift.exp() - drift - 1)
            losses.append(((values - values.detach()).exp() * token_losses).sum())
        return PassLoss(torch.stack(losses).sum(), {})

    def figures(self, metrics: Totals) -> Figures:
        return {
            "reward": metrics["reward"] / metrics["rewarded"] if metrics["rewarded"] else math.nan,
            "reply_tokens": metrics["reply tokens"] / metrics["replies"],
            "equal_groups": round(metrics["equal groups"] / metrics["groups"], 6),
        }

    def save(self, checkpoint: Path) -> None:
        if self._reference:
            self._reference.save_weights(checkpoint / _REFERENCE_FILE)


def _spread(rewards: NDArray[np.float64]) -> float:
    """Return the difference between a group's highest and lowest reward. NaN stands for a reply without one."""
    given = rewards[~np.isnan(rewards)]
    return float(np.ptp(given)) if len(given) else 0.0


def _advantages(rewards: NDArray[np.float64]) -> list[float]:
    if not _spread(rewards):
        return [0.0] * len(rewards)
    standardised = (rewards - np.nanmean(rewards)) / (np.nanstd(rewards, ddof=1) + _LEAST_SPREAD)
    return list(map(float, np.nan_to_num(standardised)))


def _group_metrics(group: Sequence[Rollout], rewards: NDArray[np.float64]) -> Totals:
    return {
        "groups": 1,
        "equal groups": not _spread(rewards),
        "replies": len(group),
        "reply tokens": sum(rollout.sample.supervised for rollout in group),
        "rewarded": int(np.count_nonzero(~np.isnan(rewards))),
        "reward": float(np.nansum(rewards)),
    }


def _widest_contrast(
    examples: Sequence[Details], groups: Sequence[Sequence[Rollout]], rewards: NDArray[np.float64]
) -> RepliesCompared | None:
    """Return the best and the worst reply of the group whose rewards differ most."""
    judged = [index for index, own in enumerate(rewards) if not np.isnan(own).all()]
    if not judged:
        return None
    index = max(judged, key=lambda index: _spread(rewards[index]))
    own, group = rewards[index], groups[index]
    best, worst = int(np.nanargmax(own)), len(own) - 1 - int(np.nanargmin(own[::-1]))
    return RepliesCompared(
        prompt=examples[index].prompt or "",
        best=group[best].text,
        best_reward=float(own[best]),
        worst=group[worst].text,
        worst_reward=float(own[worst]),
    )
