"""Computes what a notebook's model returns for a batch, through the engine's backbone and tiled head."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from trickletune.engine.data.packing import pack
from trickletune.engine.errors import UserError
from trickletune.engine.notebook.arguments import cannot_honour
from trickletune.engine.notebook.batches import Batch
from trickletune.engine.notebook.budgeted_model import BudgetedModel, Demand
from trickletune.engine.notebook.head_outputs import STATISTICS, OnlyMeasured, WholeLogits, logit_statistics
from trickletune.engine.streaming.context import ForwardContext
from trickletune.engine.streaming.head import LogitTransform

_COPIES_OF_LOGITS = 4  # the head's, the batch's, and a loss's softmax and gradient


@dataclass(frozen=True)
class Forward:
    """One call of the model."""

    streamed: BudgetedModel
    context: ForwardContext
    adapter_weights: int
    """The number of weights in all the model's adapters."""

    @property
    def has_trained_parameters(self) -> bool:
        adapter = self.context.adapter
        return bool(adapter and any(each.requires_grad for each in adapter.parameters.values()))

    def logits(self, batch: Batch, columns: Tensor) -> Tensor:
        """Return the logits in the columns that the batch asks for, as (rows, columns, vocabulary)."""
        model, (rows, width) = self.streamed.model, batch.shape
        shape = rows, len(columns), model.head.stored.shape[0]
        place = torch.zeros(width, dtype=torch.long).index_put_((columns,), torch.arange(len(columns)))
        passes = list(self._passes(batch, _COPIES_OF_LOGITS * math.prod(shape) * torch.float32.itemsize))
        logits = torch.zeros(shape, device=model.device.torch)
        for states, positions in passes:
            where = (positions // width).to(states.device), place[positions % width].to(states.device)
            logits.index_put_(where, WholeLogits.apply(states, model.head))  # type: ignore[no-untyped-call]
        return logits

    def token_values(
        self, batch: Batch, labels: Tensor, temperature: float = 1.0, statistics: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Return `label_mask`, and each label's `log_probs` and these statistics, as (rows, columns - 1)."""
        model, names = self.streamed.model, ["log_probs", *(name for name in STATISTICS if name in statistics)]
        scale, cap = model.head.transform.scale, model.head.transform.cap
        head = replace(model.head, transform=LogitTransform(scale / temperature, cap and cap / temperature))
        # A batch with no label at all still gives a loss that can be differentiated.
        nothing = torch.zeros(0, device=model.device.torch, requires_grad=torch.is_grad_enabled())
        parts = {name: [nothing.bool() if name == "is_top1" else nothing] for name in names}
        all_positions = [torch.zeros(0, dtype=torch.long)]
        for states, positions in self._passes(batch):
            targets = labels.cpu().flatten()[positions + 1].to(states.device)
            values = logit_statistics(head, states, targets) if len(names) > 1 else {}
            values["log_probs"] = head.log_probs(states, targets, self.context)
            if "entropy" in values:
                values["entropy"] = OnlyMeasured.apply(values["entropy"], values["log_probs"])  # type: ignore[no-untyped-call]
            all_positions.append(positions)
            for name in names:
                parts[name].append(values[name])
        values = {name: torch.cat(parts[name]) for name in names}
        values["label_mask"] = torch.ones_like(values["log_probs"], dtype=torch.bool)
        return {name: batch.scattered(each, torch.cat(all_positions))[:, :-1] for name, each in values.items()}

    def _passes(self, batch: Batch, logits_bytes: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the blocks, and yield each pass's hidden states with their flat positions in the batch."""
        if not batch.samples:
            return
        streamed, adapter, backbone = self.streamed, self.context.adapter, self.streamed.backbone()
        groups = backbone.share_prefixes(batch.samples, self.context)
        demand = Demand(longest=max(map(len, groups)), logits_bytes=logits_bytes)
        if torch.is_grad_enabled():
            assert adapter
            streamed.model.train_adapter(adapter)
            demand = demand._replace(
                tokens=sum(map(len, groups)),
                trained_weights=sum(each.numel() for each in adapter.parameters.values()),
                rank=max(min(each.shape) for each in adapter.parameters.values()),
                dropout=self.context.has_dropout,
            )
        streamed.arrange_for_passes(demand, self.adapter_weights)
        for members in pack(groups, streamed.model.layout.pass_tokens):
            states = backbone.hidden_states(members, self.context)
            yield states.values, batch.positions(states.samples)


def require_right_gradients(dtype: torch.dtype, device: torch.device) -> None:
    """Refuse to train where the trainer's way of working would spoil the engine's gradients."""
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise cannot_honour("a trainer with several processes", "Use TrainingJob with the setting processes.")
    has_loss_scale = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    if dtype == torch.float16 and not has_loss_scale:
        raise UserError(
            "The model computes in fp16, whose gradients vanish unless the loss is scaled. Give the trainer "
            "fp16=True, or from_pretrained dtype=torch.float32."
        )
