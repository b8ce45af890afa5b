"""How a layout splits a typical update into passes and micro-batches, and how much of it is computed twice."""

import math
from dataclasses import dataclass

from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.shapes import Block
from trickletune.engine.planning.workload import TypicalUpdate, Workload

_EXPERT_BACKWARD_COST = 5 / 3  # backward goes through an expert's three layers, and recomputes the first two
_PARTLY_FILLED_GROUP = 0.4  # examples do not fill passes or micro-batches exactly, which adds this much of one


@dataclass(frozen=True, kw_only=True)
class Update:
    """A typical update, as a layout splits it. Counts are averages, so they need not be whole."""

    work: Workload
    layout: Layout
    target: Target
    passes: float
    micro_batches: float
    tokens: float
    """The number of tokens that are computed. A shared prefix counts once in each micro-batch."""
    supervised_tokens: float
    attended_keys: float
    """The length over which a token attends."""
    backward_share: float
    """The share of the blocks that the backward pass goes through. Only the elevator's is below 1."""
    recomputed_share: float
    """The share of the blocks whose forward pass runs a second time."""
    dense_weight_uses: float
    """The number of multiplications by a weight outside the experts, for one token, forward and back."""
    expert_trips: float
    """How many times a token goes through an expert that it chose, forward and back."""

    @property
    def forward_trips(self) -> float:
        """How many times a token goes forward through the average block."""
        return 1 + self.recomputed_share

    @property
    def weight_uses_per_token(self) -> float:
        """The number of multiplications by a block's weight for one token, which meets only the experts it chose."""
        active = self.work.shape.sum_over_blocks(lambda block: block.active_experts * block.expert_weights)
        return self.dense_weight_uses + self.expert_trips * active

    @property
    def weight_reads_per_micro_batch(self) -> float:
        """The number of times that a micro-batch reads a block's weight. Between them, its tokens meet every expert."""
        experts = self.work.shape.sum_over_blocks(lambda block: block.experts * block.expert_weights)
        return self.dense_weight_uses + self.expert_trips * experts

    @property
    def weight_reads(self) -> float:
        return self.micro_batches * self.weight_reads_per_micro_batch

    @property
    def head_tokens(self) -> float:
        """The number of tokens that go through the head. A trained head takes each twice, to get its own gradient."""
        return 2 * self.supervised_tokens if self.work.trains_whole_head else self.supervised_tokens


def describe_update(work: Workload, layout: Layout, target: Target) -> Update:
    """Work out how a typical update falls into passes and micro-batches, and how much of it is recomputed."""
    shape, typical = work.shape, _typical_update(work)
    can_share = layout.share_prefixes and not work.dropout and not shape.is_recurrent
    prefix = typical.shared_prefix if can_share else 0
    unshared_tokens = typical.examples * (typical.length - prefix)

    def groups_of(limit: int) -> float:
        if limit >= work.update_tokens:
            return 1
        room = max(limit, work.longest) - prefix
        return min(typical.examples, max(1, unshared_tokens / room + _PARTLY_FILLED_GROUP))

    passes = groups_of(layout.pass_tokens)
    micro_batches = max(passes, groups_of(layout.micro_tokens))
    tokens = unshared_tokens + micro_batches * prefix

    not_recomputed = layout.no_recompute_in_pass(math.ceil(min(tokens, layout.pass_tokens)), shape.layers)
    backward_depths = work.backward_depths or (shape.layers,)
    backward_share = sum(backward_depths) / len(backward_depths) / shape.layers
    recomputed_share = (
        sum(max(0, depth - not_recomputed) for depth in backward_depths) / len(backward_depths) / shape.layers
    )

    linear_weights = shape.sum_over_blocks(lambda block: block.linear_weights)
    dense_weight_uses = (1 + recomputed_share + backward_share) * linear_weights
    expert_trips = 1 + backward_share * _EXPERT_BACKWARD_COST
    if shape.family.ends_with_linear:  # recomputation skips a block's last projection, or else its experts
        dense_weight_uses -= recomputed_share * shape.sum_over_blocks(_last_projection_weights)
    else:
        expert_trips += recomputed_share

    return Update(
        work=work,
        layout=layout,
        target=target,
        passes=passes,
        micro_batches=micro_batches,
        tokens=tokens,
        supervised_tokens=typical.supervised_share * typical.tokens,
        attended_keys=min(typical.length, shape.sliding_window or typical.length) + prefix,
        backward_share=backward_share,
        recomputed_share=recomputed_share,
        dense_weight_uses=dense_weight_uses,
        expert_trips=expert_trips,
    )


def _typical_update(work: Workload) -> TypicalUpdate:
    if work.typical:
        return work.typical
    examples = max(1, round(work.update_tokens / work.longest))
    return TypicalUpdate(examples=examples, length=work.update_tokens / examples)


def _last_projection_weights(block: Block) -> int:
    return 0 if block.experts else math.prod(block.linears()[-1])
