"""Computes what a trainer wants from the head besides log-probabilities: statistics of the logits, or all of them."""

from typing import Any

import torch
from torch import Tensor
from trickletune.engine.notebook.arguments import cannot_honour
from trickletune.engine.streaming.head import TiledHead

STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@torch.no_grad()
def logit_statistics(head: TiledHead, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return each of `STATISTICS` as TRL defines it, as (tokens,), from one trip through the head's tiles.

    The running sums are of exp(z), exp(z) * z and exp(2 z), where z is a logit less the token's highest so far.
    """
    highest = torch.full((len(states),), torch.finfo().min / 4, device=states.device)
    total, weighted, squared, logit_sum = torch.zeros(4, len(states), device=states.device)
    likeliest = torch.zeros_like(targets)
    for part, ids, logits, rows in head.logits_by_tile(states):
        del rows  # which may be the mapped file
        logit_sum[part] += logits.sum(1)
        best, column = logits.max(1)
        likeliest[part] = torch.where(best > highest[part], column + ids.start, likeliest[part])
        shift = (highest[part] - best).clamp_(max=0)
        highest[part] = torch.maximum(highest[part], best)
        exponentials = logits.sub_(highest[part, None]).exp()
        weighted[part] = (weighted[part] + shift * total[part]) * shift.exp() + logits.mul_(exponentials).sum(1)
        total[part] = total[part] * shift.exp() + exponentials.sum(1)
        squared[part] = squared[part] * (2 * shift).exp() + exponentials.square_().sum(1)
    return {
        "entropy": total.log() - weighted / total,
        "log_sum_sq_probs": squared.log() - 2 * total.log(),
        "mean_logits": logit_sum / head.stored.shape[0],
        "is_top1": likeliest == targets,
    }


class OnlyMeasured(torch.autograd.Function):
    """Passes the entropy on, and refuses a loss that depends on it, for which its gradient would be missing."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, log_probs: Tensor) -> Tensor:
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise cannot_honour("a loss on the entropy, as entropy_coef and use_adaptive_entropy ask for")


class WholeLogits(torch.autograd.Function):
    """Maps (tokens, hidden) states to fp32 (tokens, vocabulary) logits. Each direction is a trip through the tiles."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: TiledHead) -> Tensor:
        whole = torch.empty(len(states), head.stored.shape[0], device=states.device)
        for part, ids, logits, _ in head.logits_by_tile(states):
            whole[part, ids] = logits
        ctx.head = head
        ctx.save_for_backward(states)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [states], head = ctx.saved_tensors, ctx.head
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        for part, ids, logits, rows in head.logits_by_tile(states):
            grad_states[part] += (grad[part, ids] * head.transform.slope(logits)).to(rows.dtype) @ rows
        return grad_states.to(states.dtype), None
