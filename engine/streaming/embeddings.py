"""Embedding tables that stay on disk, and the rows of them, or of the head, that are trained."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trickletune.engine.hardware.buckets import Buckets
from trickletune.engine.streaming.padding import pad
from trickletune.engine.weights.matrices import StoredMatrix, gradient_of
from trickletune.engine.weights.rounding import RoundingNoise


def placeholder(shape: Sequence[int], device: torch.device | None = None) -> nn.Parameter:
    """Return one NaN expanded to a shape. The layer keeps a weight of the right size, and any real use of it shows."""
    return nn.Parameter(torch.full((), torch.nan, device=device).expand(shape), requires_grad=False)


class Lora(NamedTuple):
    """LoRA's parameters for one layer. The inputs of an embedding table are its rows."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float


class TrainedRows:
    """Trainable fp32 rows that replace some rows of a table: a few chat tokens' rows, or all in full fine-tuning."""

    def __init__(
        self, values: nn.Parameter, ids: Sequence[int], table_rows: int, noise: RoundingNoise | None = None
    ) -> None:
        """`values` is (len(ids), hidden). With `noise`, they reach a narrower format by stochastic rounding."""
        self._noise = noise
        self.values, self.ids = values, torch.as_tensor(ids, device=values.device)
        self.slots = torch.full((table_rows,), -1, device=values.device)
        """For each row of the table, its index in `values`, or -1 if it is not trained."""
        self.slots[self.ids] = torch.arange(len(ids), device=values.device)

    def take(self, slots: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """Return some of the values in the arithmetic's format, detached."""
        values = self.values.detach()[slots]
        if self._noise is None or dtype == values.dtype:
            return values.to(dtype)
        return self._noise.of_rows(slots).round_into(torch.empty_like(values, dtype=dtype), values)

    @property
    def gradient(self) -> Tensor:
        return gradient_of(self.values)


class RowLookup:
    """Gives an `nn.Embedding` just the rows that each call needs, read from disk.

    Hooks swap in a small table and renumber the ids, so the module's own forward, with any scaling, still runs.
    """

    def __init__(
        self,
        embedding: nn.Embedding,
        table: StoredMatrix,
        dtype: torch.dtype,
        device: torch.device,
        buckets: Buckets,
        trained_rows: Callable[[], TrainedRows | None],
        lora: Callable[[], Lora | None],
    ) -> None:
        """`trained_rows` and `lora` return what applies to the call in progress. A table never has both."""
        self._table, self._dtype, self._device, self._trained_rows = table, dtype, device, trained_rows
        self._buckets, self._lora = buckets, lora
        self._padding, embedding.padding_idx = embedding.padding_idx, None
        embedding.register_forward_pre_hook(self._load_rows)
        embedding.register_forward_hook(self._drop_rows)

    def _load_rows(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ids, renumbered = args[0].cpu().unique(return_inverse=True)
        if int(ids[-1]) >= self._table.shape[0]:
            raise IndexError(f"Row {int(ids[-1])} is outside an embedding table of {self._table.shape[0]} rows.")
        ids, trained = pad(ids, self._buckets.tokens(len(ids))).to(self._device), self._trained_rows()
        if lora := self._lora():
            module.weight = self._with_lora(ids, lora)
        elif trained is None:
            module.weight = nn.Parameter(self._read(ids), requires_grad=False)
        else:
            module.weight = self._with_trained_rows(ids, trained)
        return (renumbered.to(self._device), *args[1:])

    def _with_trained_rows(self, ids: Tensor, trained: TrainedRows) -> nn.Parameter:
        """Return the small table for these ids. Its gradient is passed on to the trained rows."""
        slots = trained.slots[ids]
        values = trained.take(slots, self._dtype)
        if (frozen := slots < 0).any():
            values[frozen] = self._read(ids[frozen])
        learning = ~frozen
        if self._padding is not None:  # torch never trains the padding token's row
            learning &= ids != self._padding

        def pass_gradient_on(weight: Tensor) -> None:
            assert weight.grad is not None
            trained.gradient.index_add_(0, slots.clamp(min=0), weight.grad.masked_fill_(~learning[:, None], 0).float())

        weight = nn.Parameter(values)
        weight.register_post_accumulate_grad_hook(pass_gradient_on)
        return weight

    def _with_lora(self, ids: Tensor, lora: Lora) -> nn.Parameter:
        """Return the small table for these ids, plus scale * (B A)^T. Its gradient is passed on to A and B."""

        def change() -> Tensor:
            return nn.functional.embedding(ids, lora.a.T, self._padding) @ lora.b.T * lora.scale

        def pass_gradient_on(weight: Tensor) -> None:
            assert weight.grad is not None
            with torch.enable_grad():
                torch.autograd.backward(change(), weight.grad.float())

        weight = nn.Parameter((self._read(ids) + change().detach()).to(self._dtype))
        weight.register_post_accumulate_grad_hook(pass_gradient_on)
        return weight

    def _read(self, ids: Tensor) -> Tensor:
        return self._table.gather(ids.tolist()).to(self._device, self._dtype)

    def _drop_rows(self, module: nn.Module, args: Any, output: Any) -> None:
        module.weight = placeholder(self._table.shape)
