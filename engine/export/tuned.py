"""The tuned model's weights, a few rows at a time: the base that was trained on, plus training's change."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from trickletune.engine.planning.adapters import WEIGHTS_FILE, SavedLayer
from trickletune.engine.streaming.saved_adapter import Placement
from trickletune.engine.weights.checkpoint import Span, read_header
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.matrices import DenseMatrix, StoredMatrix, read_matrix, stored_matrix, stored_tensor
from trickletune.engine.weights.meta_model import MetaModel
from trickletune.engine.weights.saving import PIECE_WEIGHTS
from trickletune.engine.weights.source import ModelSource, open_source
from trickletune.engine.weights.store import read_tuned


class Piece(NamedTuple):
    """Some rows of a tensor in fp32: their values in the base model, and training's change to them."""

    base: Tensor
    change: Tensor | None = None

    @property
    def value(self) -> Tensor:
        return self.base if self.change is None else self.base + self.change


Changer = Callable[[int, Tensor], Tensor]
"""Gives the change to some rows, from the first one's number and their values in the base."""


class LowRank(NamedTuple):
    """LoRA's change to a matrix: scale * B @ A."""

    layer: SavedLayer
    scale: float

    def _read(self) -> tuple[Tensor, Tensor]:
        """Return A and B. An embedding's inputs are the table's rows, so its two swap places."""
        a, b = (read_span(span).float().flatten(1) for span in (self.layer.a, self.layer.b))
        return (b.T, a.T) if self.layer.is_embedding else (a, b)

    def open(self, transposed: bool) -> Changer:
        a, b = self._read()
        left, right = (a.T, b.T) if transposed else (b, a)
        return lambda first, base: (left[first : first + len(base)] @ right).mul_(self.scale).view_as(base)

    def factors(self, stored: StoredMatrix) -> tuple[Tensor, Tensor]:
        a, b = self._read()
        return a, b * self.scale


class NewRows(NamedTuple):
    """An adapter's trained rows of the embeddings or the head."""

    values: Span
    ids: list[int]

    def open(self, transposed: bool) -> Changer:
        values, ids = read_span(self.values).float(), torch.tensor(self.ids)

        def change(first: int, base: Tensor) -> Tensor:
            here = (ids >= first) & (ids < first + len(base))
            return base.index_put((ids[here] - first,), values[here]).sub_(base)

        return change

    def factors(self, stored: StoredMatrix) -> tuple[Tensor, Tensor]:
        """A holds each row's change, and B puts it in its row."""
        placing = torch.zeros(stored.shape[0], len(self.ids))
        placing[self.ids, range(len(self.ids))] = 1
        return read_span(self.values).float() - stored.gather(self.ids).float(), placing


class NewValues(NamedTuple):
    """A tensor that was itself trained."""

    values: Span

    def open(self, transposed: bool) -> Changer:
        return lambda first, base: read_span(self.values.rows(first, first + len(base))).float().sub_(base)


Change = LowRank | NewRows | NewValues


@dataclass(frozen=True)
class Weight:
    """Any tensor of the model, of any number of dimensions."""

    stored: StoredMatrix
    change: Change | None = None
    transposed: bool = False
    """True if its rows are a layer's inputs, as in GPT-2."""

    @property
    def _needs_transposing(self) -> bool:
        """bitsandbytes and GGUF store even GPT-2's matrices as (outputs, inputs), so those are turned back."""
        return self.transposed and not isinstance(self.stored, DenseMatrix)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self._needs_transposing else self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def low_rank(self) -> tuple[Tensor, Tensor] | None:
        """Return A, (rank, inputs), and B, (outputs, rank), whose product B @ A is an adapter's change, or None."""
        return self.change.factors(self.stored) if isinstance(self.change, LowRank | NewRows) else None

    def pieces(self, weights: int = PIECE_WEIGHTS) -> Iterator[Piece]:
        """Yield the tensor in pieces of about so many weights."""
        change, first = self.change and self.change.open(self.transposed), 0
        for base in self._bases(weights):
            yield Piece(base, change(first, base) if change else None)
            first += len(base) if change else 0

    def gathered(self, row_lists: Iterable[Tensor]) -> Iterator[Piece]:
        """Yield a piece for each list of rows. All the rows from a list's lowest to its highest are read."""
        change, step = self.change and self.change.open(self.transposed), self.stored.row_step
        for rows in row_lists:
            first, last = int(rows.min()) // step * step, (int(rows.max()) // step + 1) * step
            base = read_matrix(self.stored.rows(first, last))
            yield Piece(base[rows - first], change(first, base)[rows - first] if change else None)

    def _bases(self, weights: int) -> Iterator[Tensor]:
        if len(self.shape) < 2 or self._needs_transposing:  # GPT-2's largest matrix is 40 MiB
            yield read_matrix(self.stored).T.contiguous() if self._needs_transposing else read_matrix(self.stored)
            return
        step = self.stored.row_step
        rows = max(1, weights // math.prod(self.shape[1:]) // step) * step
        for first in range(0, self.shape[0], rows):
            yield read_matrix(self.stored.rows(first, first + rows))


class TunedModel:
    """Every tensor of a model, with the change that training made to it. Nothing is read until it is asked for."""

    def __init__(
        self, original: MetaModel, trained_on: Path | ModelSource, tuned_weights: Path, strength: float = 1.0
    ) -> None:
        """`trained_on` is the original or its 4-bit copy, since an adapter has learned to suit those very weights.

        `tuned_weights` is the adapter, checkpoint or model that holds what was learned. `strength` multiplies an
        adapter's low-rank changes, and not its trained rows.
        """
        self.original = original
        self.meta_model = original if open_source(trained_on) == original.source else MetaModel(trained_on)
        self.names = [name for name in self.meta_model.stored if ".weight." not in name]
        """The tensors' names in transformers' class, without the companions of 4-bit weights."""
        self._transposed = {f"{name}.weight" for module, name in original.names.items() if isinstance(module, Conv1D)}
        changes = (
            self._read_adapter(tuned_weights, strength)
            if (tuned_weights / WEIGHTS_FILE).exists()
            else self._read_weights(tuned_weights)
        )
        tied = self.meta_model.tied
        self.unties = any(isinstance(changes.get(name), LowRank) for name in tied)
        """True if the head no longer equals the embeddings, since a LoRA changes only the one that it is on."""
        if self.unties:
            self.names += [name for name in tied if name not in self.names]
        else:
            changes = {partner: changes[name] for name, partner in tied.items() if name in changes} | changes
        self._changes = changes

    def weight(self, name: str) -> Weight:
        spans = self.meta_model.spans
        stored = stored_matrix(spans, name) if name.endswith(".weight") else stored_tensor(spans[name])
        return Weight(stored, self._changes.get(name), name in self._transposed)

    def by_source_key(self) -> dict[str, Weight]:
        """Return the weights under the keys of the original's files, with whatever else those files hold."""
        keys, used = self.original.keys, set(self.original.keys.values())
        others = {
            key: Weight(stored_tensor(span), self._changes.get(key))
            for key, span in self.original.files.items()
            if key not in used
        }
        return {keys.get(name, name): self.weight(name) for name in self.names} | others

    def _read_weights(self, tuned_weights: Path) -> dict[str, Change]:
        tuned, trainable = (
            read_tuned(tuned_weights),
            self.meta_model.trainable_in(self.meta_model.model.get_decoder(), self.meta_model.head),
        )
        return {name: NewValues(tuned[key]) for name in trainable if (key := self.meta_model.keys[name]) in tuned}

    def _read_adapter(self, adapter: Path, strength: float) -> dict[str, Change]:
        """Return the adapter's changes, by the name of the weight that each applies to."""
        placement, spans = Placement(adapter, self.original), read_header(adapter / WEIGHTS_FILE)
        changes: dict[str, Change] = {
            self.original.locate(table).name: NewRows(spans[key], ids) for key, table, ids in placement.rows
        }
        return changes | {
            f"{each.name}.weight": LowRank(each.saved, each.scale * strength) for each in placement.layers
        }
