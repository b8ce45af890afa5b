"""The backbone: a differentiable operation from tokens to the hidden states that the head receives.

To autograd, all the blocks of a pass are one node. Its backward method runs the streamed backward pass and adds to the
trained parameters' `.grad` directly, as reentrant checkpointing does. So use `loss.backward()`, once for each pass, and
not `torch.autograd.grad`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trickletune.engine.data.packing import PrefixGroup, Sample, group_by_prefix, pack, sharing_their_prompt
from trickletune.engine.planning.layout import PassSize
from trickletune.engine.streaming.context import ForwardContext
from trickletune.engine.streaming.micro_batch import embed
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.offload import open_stack
from trickletune.engine.streaming.passes import OnBlock, Pass


class HiddenStates(NamedTuple):
    """The head's input at each position whose next token the loss mask covers."""

    values: Tensor
    """(positions, hidden)"""
    targets: Tensor
    """(positions,): the token that each position should predict."""
    samples: list[Sample]
    """The samples in the order that packing gave them. Each has `supervised` consecutive rows."""


@dataclass
class Backbone:
    """Runs passes through a streamed model's blocks."""

    model: StreamedModel
    scratch: Path | None = None
    """A folder on a real disk, for block inputs that are offloaded there."""
    on_block: OnBlock = lambda index, backward: None
    """Reports progress. It may raise to abandon the pass."""
    after_backward: Callable[[int], None] = lambda index: None
    """Is told of each block whose gradients a pass has finished adding to."""
    passes: list[PassSize] = field(default_factory=list)
    """The size of each pass with gradients since this list was last cleared, for the autotuner."""

    def share_prefixes(self, samples: Sequence[Sample], context: ForwardContext) -> list[PrefixGroup]:
        """Group the samples that start alike, so that their prefix is computed once, wherever that is exact.

        It is not with dropout, where each example drops its own part of the prefix, nor with linear attention.
        """
        model, layout = self.model, self.model.layout
        if not self._can_share(context):
            return [PrefixGroup([sample]) for sample in samples]
        limit = min(layout.micro_tokens, layout.pass_tokens)
        return group_by_prefix(samples, limit, lambda sample: model.uses_long_rope(len(sample)))

    def share_prompt(self, samples: Sequence[Sample], context: ForwardContext) -> list[PrefixGroup]:
        """Group replies to one prompt, however long they are together, so that it is computed once."""
        if self._can_share(context) and len({self.model.uses_long_rope(len(sample)) for sample in samples}) == 1:
            return sharing_their_prompt(samples)
        return [PrefixGroup([sample]) for sample in samples]

    def _can_share(self, context: ForwardContext) -> bool:
        return self.model.layout.share_prefixes and not (context.has_dropout or self.model.is_recurrent)

    def hidden_states(self, groups: Sequence[PrefixGroup], context: ForwardContext) -> HiddenStates:
        """Run one pass over these samples. The caller keeps them within the layout's `pass_tokens`."""
        model, layout = self.model, self.model.layout
        model.master.refresh()
        packed = pack(groups, layout.micro_tokens, lambda group: model.uses_long_rope(len(group.samples[0])))
        batches = [embed(model, members, context) for members in packed]
        targets = torch.cat([batch.targets for batch in batches])
        samples = [sample for members in packed for group in members for sample in group.samples]
        if not torch.is_grad_enabled():
            this_pass = Pass(model, batches, self.on_block)
            this_pass.forward()
            return HiddenStates(this_pass.final_states(), targets, samples)

        sizes = [batch.segments.tokens for batch in batches]
        no_recompute = layout.no_recompute_in_pass(sum(sizes), len(model.blocks))
        self.passes.append(PassSize(sum(sizes), max(sizes), no_recompute))
        this_pass = Pass(
            model, batches, self.on_block, open_stack(layout.offload, model.device, self.scratch), no_recompute
        )
        after_blocks = _Blocks.apply(torch.empty(0, requires_grad=True), this_pass, self.after_backward)  # type: ignore[no-untyped-call]
        return HiddenStates(_FinalNorm.apply(after_blocks, this_pass), targets, samples)  # type: ignore[no-untyped-call]


class _Blocks(torch.autograd.Function):
    """The node for a pass's blocks. Its input and output are empty tensors, since the `Pass` holds the real ones.

    The final norm is a node of its own so that autograd frees the head's gradient before the blocks' turn.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, this_pass: Pass, after_block: Callable[[int], None]) -> Tensor:
        ctx.this_pass, ctx.after_block = this_pass, after_block
        this_pass.forward()
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.this_pass.backward(ctx.after_block)
        return None, None, None


class _FinalNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, after_blocks: Tensor, this_pass: Pass) -> Tensor:
        ctx.this_pass = this_pass
        return this_pass.final_states()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.this_pass.backward_final_norm(grad)
        return torch.empty(0), None
