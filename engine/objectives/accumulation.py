"""Gradient accumulation: runs an objective over groups of samples, in as many passes as the memory budget needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from trickletune.engine.data.packing import PrefixGroup, Sample, pack
from trickletune.engine.objectives.objective import LogProbs, LossGroup, Objective, Totals, add_up
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import ForwardContext


@dataclass(frozen=True)
class _Indivisible:
    """Samples that go into one pass, because they share a prefix or a loss."""

    prefix_groups: Sequence[PrefixGroup]

    def __len__(self) -> int:
        return sum(map(len, self.prefix_groups))


def log_probs_by_pass(
    backbone: Backbone, groups: Sequence[LossGroup], context: ForwardContext
) -> Iterator[tuple[LogProbs, list[LossGroup]]]:
    """Run one pass at a time, and yield its log-probabilities and its groups.

    With gradients on, call `backward` before asking for the next pass, so that only one pass holds memory.
    """
    alone = [group.samples[0] for group in groups if len(group.samples) == 1]
    parts = [_Indivisible([sharing]) for sharing in backbone.share_prefixes(alone, context)]
    parts += [_Indivisible(backbone.share_prompt(each.samples, context)) for each in groups if len(each.samples) > 1]
    for members in pack(parts, backbone.model.layout.pass_tokens):
        log_probs = _log_probs(backbone, [sharing for part in members for sharing in part.prefix_groups], context)
        present = set(log_probs.samples)
        yield log_probs, [group for group in groups if group.samples[0] in present]


@torch.no_grad()
def token_log_probs(backbone: Backbone, groups: Sequence[LossGroup], context: ForwardContext) -> dict[Sample, Tensor]:
    """Return the log-probabilities of each sample's supervised tokens, without gradients."""
    passes = log_probs_by_pass(backbone, groups, context)
    return {sample: values for log_probs, _ in passes for sample, values in log_probs.by_sample().items()}


def _log_probs(backbone: Backbone, prefix_groups: Sequence[PrefixGroup], context: ForwardContext) -> LogProbs:
    """Run one pass. This is a function of its own so that the hidden states are freed before the backward pass."""
    states = backbone.hidden_states(prefix_groups, context)
    values = backbone.model.head.log_probs(states.values, states.targets, context)
    # They are few. On the host, an objective can take them apart without a GPU compiling a kernel for each length.
    return LogProbs(values.cpu(), states.samples)


def summed_loss(
    backbone: Backbone,
    objective: Objective,
    groups: Sequence[LossGroup],
    totals: Totals,
    context: ForwardContext,
    gradient_weight: float | None = None,
) -> dict[str, float]:
    """Return the groups' summed `loss` and metrics.

    Given a weight, also add that multiple of the loss's gradient to the trained parameters' gradients.
    """
    sums = []
    with torch.set_grad_enabled(gradient_weight is not None):
        for log_probs, members in log_probs_by_pass(backbone, groups, context):
            loss, metrics = objective.loss(log_probs, members, totals)
            if gradient_weight is not None:
                torch.autograd.backward(loss, torch.full_like(loss, gradient_weight))
            sums.append({"loss": loss.item(), **metrics})
    return add_up(sums)
