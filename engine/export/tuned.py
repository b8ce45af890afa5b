"""The tuned model's weights, a few rows at a time: the base that was trained on, plus the adapter's change."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from engine.errors import UserError
from engine.files import read_json_object
from engine.planning.adapters import WEIGHTS_FILE, describe_adapter
from engine.weights.checkpoint import Span, read_checkpoint, read_header
from engine.weights.mapping import DTYPES, read_span
from engine.weights.matrices import DenseMatrix, Matrix, QuantisedMatrix, stored_matrix
from engine.weights.skeleton import Skeleton

PIECE_WEIGHTS = 2**19


class Piece(NamedTuple):
    """Rows of a tensor, in fp32."""

    base: Tensor
    change: Tensor | None = None

    @property
    def value(self) -> Tensor:
        return self.base if self.change is None else self.base + self.change


class LowRank(NamedTuple):
    a: Span
    b: Span
    scale: float


@dataclass(frozen=True)
class Weight:
    """Any tensor of the model, of any number of dimensions."""

    stored: Matrix
    lora: LowRank | None = None
    flipped: bool = False
    """Its rows are a layer's inputs, as in GPT-2."""

    @property
    def _stored_across(self) -> bool:
        return self.flipped and isinstance(self.stored, QuantisedMatrix)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self._stored_across else self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        if isinstance(self.stored, DenseMatrix):
            return DTYPES[self.stored.span.dtype]
        dtype: torch.dtype = getattr(torch, self.stored.state["dtype"])
        return dtype

    def pieces(self, multiple: int = 1, weights: int = PIECE_WEIGHTS) -> Iterator[Piece]:
        """Each has a `multiple` of rows."""
        if self.lora is None:
            yield from map(Piece, self._bases(multiple, weights))
            return
        a, b = (read_span(span).float() for span in self.lora[:2])
        (left, right), first = (a.T, b.T) if self.flipped else (b, a), 0
        for base in self._bases(multiple, weights):
            yield Piece(base, (left[first : (first := first + len(base))] @ right).mul_(self.lora.scale))

    def _bases(self, multiple: int, weights: int) -> Iterator[Tensor]:
        if len(self.shape) != 2 or self._stored_across:  # GPT-2's largest matrix is 40 MiB
            yield _decoded(self.stored).T.contiguous() if self._stored_across else _decoded(self.stored)
            return
        unit = math.lcm(multiple, self.stored.row_step)
        rows = max(1, weights // self.shape[1] // unit) * unit
        for first in range(0, self.shape[0], rows):
            yield _decoded(self.stored.rows(first, first + rows))


def _decoded(matrix: Matrix) -> Tensor:
    if isinstance(matrix, DenseMatrix):
        return read_span(matrix.span).float()
    return matrix.decode(read_span, 0, torch.empty(matrix.shape))


class TunedModel:
    def __init__(self, source: Path, trained: Path, adapter: Path) -> None:
        """`trained` is the source itself, or its 4-bit copy: the adapter has learned to suit those very weights."""
        self.source, self.skeleton = source, Skeleton(trained)
        self._loras = _read_loras(adapter)
        for name, (a, b, _) in self._loras.items():
            layer = name.removesuffix(".weight")
            if name not in self.skeleton.spans or sorted(self.weight(name).shape) != sorted((a.shape[1], b.shape[0])):
                raise UserError(f"The adapter in {adapter} does not match the model, at {layer}. Train it again.")
        self.names = [name for name in self.skeleton.stored if ".weight." not in name]
        """As transformers' class names them, without the scales of 4-bit weights."""

    def weight(self, name: str) -> Weight:
        spans, module = self.skeleton.spans, self.skeleton.model.get_submodule(name.rpartition(".")[0])
        if not name.endswith(".weight"):
            return Weight(DenseMatrix(spans[name]))
        return Weight(stored_matrix(spans, name), self._loras.get(name), isinstance(module, Conv1D))

    def by_source_key(self) -> dict[str, Weight]:
        """Under the keys of the source's files, with whatever else those hold."""
        stored, known = read_checkpoint(self.source), Skeleton(self.source).stored
        keys, used = {span: key for key, span in stored.items()}, set(known.values())
        others = {key: Weight(DenseMatrix(span)) for key, span in stored.items() if span not in used}
        return {keys[known[name]] if name in known else name: self.weight(name) for name in self.names} | others


def _read_loras(adapter: Path) -> dict[str, LowRank]:
    """By the name of the weight that each changes."""
    saved, spans = describe_adapter(adapter), read_header(adapter / WEIGHTS_FILE)
    alphas = read_json_object(adapter / "adapter_config.json").get("alpha_pattern") or {}
    loras = {}
    for stem in {key.rpartition(".lora_")[0] for key in spans}:
        try:
            a, b = (spans[f"{stem}.lora_{part}.weight"] for part in "AB")
        except KeyError as error:
            raise UserError(f"The adapter in {adapter} lacks {error}. Export another checkpoint.") from error
        layer = stem.removeprefix("base_model.model.")
        alpha = alphas.get(get_pattern_key(alphas, layer), saved.alpha)
        loras[f"{layer}.weight"] = LowRank(a, b, alpha / a.shape[0] ** (0.5 if saved.rslora else 1))
    return loras
