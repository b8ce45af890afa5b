"""A weight matrix in any format, and how to turn a run of its rows into ordinary numbers.

Linear layers, embedding tables and the head all reach their weights through the `Matrix` protocol, so a new weight
format is a new class here. The products themselves are in `streaming.matmul`.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from torch import Tensor
from trickletune.engine.errors import UserError
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.gguf.matrix import GgufMatrix
from trickletune.engine.weights.gguf.tensors import GgufSpan
from trickletune.engine.weights.mapping import DTYPES, read_rows, read_span
from trickletune.engine.weights.rounding import RoundingNoise

Fetch = Callable[[Span], Tensor]
"""Returns a span's stored values: from the window during a pass, or else from disk."""


class Matrix(Protocol):
    """A matrix whose rows can be had a run at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def spans(self) -> list[Span]:
        """What must be fetched from disk in order to use it."""

    @property
    def row_step(self) -> int:
        """It can be cut only at multiples of this many rows."""

    def rows(self, first: int, last: int) -> "Matrix":
        """Return these rows as a matrix of their own. Nothing is read."""

    def as_tensor(self, fetch: Fetch, dtype: torch.dtype) -> Tensor | None:
        """Return the whole matrix without copying it, or None if it is not already in that number format."""

    def dequantise(self, fetch: Fetch, first: int, out: Tensor) -> Tensor:
        """Fill `out`, (rows, columns), with the rows from `first` on, and return it."""


class StoredMatrix(Matrix, Protocol):
    """A matrix in a model's files."""

    @property
    def dtype(self) -> torch.dtype:
        """The number format that it has when it is not quantised."""

    def rows(self, first: int, last: int) -> "StoredMatrix": ...

    def gather(self, ids: Sequence[int]) -> Tensor:
        """Read scattered rows from disk, as an embedding lookup needs them."""


@dataclass(frozen=True)
class DenseMatrix:
    """A matrix of plain floating-point numbers."""

    span: Span
    row_step = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.span.shape

    @property
    def spans(self) -> list[Span]:
        return [self.span]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.span.dtype]

    def rows(self, first: int, last: int) -> "DenseMatrix":
        return DenseMatrix(self.span.rows(first, last))

    def as_tensor(self, fetch: Fetch, dtype: torch.dtype) -> Tensor | None:
        return fetch(self.span) if self.dtype == dtype else None

    def dequantise(self, fetch: Fetch, first: int, out: Tensor) -> Tensor:
        return out.copy_(fetch(self.span)[first : first + len(out)])

    def gather(self, ids: Sequence[int]) -> Tensor:
        return read_rows(self.span, ids)


@dataclass(frozen=True)
class QuantisedMatrix:
    """A matrix in bitsandbytes' 4-bit layout (QLoRA, Dettmers et al. 2023, arXiv:2305.14314).

    A byte holds two weights. Each block of consecutive weights has a scale. With double quantisation those scales are
    in 8 bits, and each block of them has a nested scale.
    """

    shape: tuple[int, ...]
    packed: Span
    scales: Span
    nested_scales: Span | None
    nested_code: Span | None
    state: Mapping[str, Any]

    @property
    def spans(self) -> list[Span]:
        return [span for span in (self.packed, self.scales, self.nested_scales, self.nested_code) if span]

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.state["dtype"])
        return dtype

    @property
    def _group(self) -> int:
        """How many weights share the outermost scale."""
        return int(self.state["blocksize"] * self.state.get("nested_blocksize", 1))

    @property
    def row_step(self) -> int:
        return self._group // math.gcd(self._group, self.shape[1])

    def _range(self, first: int, last: int, weights_each: int) -> tuple[int, int]:
        """Return the entries for these rows in a tensor that has one entry for so many weights."""
        return first * self.shape[1] // weights_each, -(-last * self.shape[1] // weights_each)

    def rows(self, first: int, last: int) -> "QuantisedMatrix":
        last = min(last, self.shape[0])
        return replace(
            self,
            shape=(last - first, self.shape[1]),
            packed=self.packed.rows(*self._range(first, last, 2)),
            scales=self.scales.rows(*self._range(first, last, self.state["blocksize"])),
            nested_scales=self.nested_scales and self.nested_scales.rows(*self._range(first, last, self._group)),
        )

    def as_tensor(self, fetch: Fetch, dtype: torch.dtype) -> None:
        return None

    def dequantise(self, fetch: Fetch, first: int, out: Tensor) -> Tensor:
        """Fill `out` with the rows from `first` on, rounded as bitsandbytes itself would round them."""

        def part(span: Span, weights_each: int) -> Tensor:
            return fetch(span)[slice(*self._range(first, first + len(out), weights_each))]

        # bitsandbytes' AVX-512 kernel takes each row to start a block, and otherwise uses the wrong scales.
        rows_are_whole_blocks = self.shape[1] % self.state["blocksize"] == 0
        nested = None
        if self.nested_scales and self.nested_code:
            nested = QuantState(
                part(self.nested_scales, self._group),
                code=fetch(self.nested_code),
                blocksize=self.state["nested_blocksize"],
                dtype=torch.float32,
            )
        state = QuantState(
            part(self.scales, self.state["blocksize"]),
            shape=out.shape if rows_are_whole_blocks else torch.Size([1, out.numel()]),
            blocksize=self.state["blocksize"],
            quant_type=self.state["quant_type"],
            dtype=self.dtype,
            offset=self.state.get("nested_offset"),
            state2=nested,
        )
        return out.copy_(dequantize_4bit(part(self.packed, 2).unsqueeze(1), state).view(out.shape))

    def gather(self, ids: Sequence[int]) -> Tensor:
        out = torch.empty(len(ids), self.shape[1], dtype=self.dtype)
        for into, row in zip(out, ids, strict=True):
            within = row % self.row_step
            into.copy_(read_matrix(self.rows(row - within, row - within + self.row_step))[within])
        return out


@dataclass(frozen=True, eq=False)
class MasterMatrix:
    """A matrix that is being trained: some rows of an fp32 master weight."""

    parameter: Tensor
    value: Tensor
    """A view of those rows."""
    noise: RoundingNoise
    first_row: int = 0
    row_step = 1

    @property
    def gradient(self) -> Tensor:
        return gradient_of(self.parameter).view(-1, self.shape[1])[self.first_row : self.first_row + self.shape[0]]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def spans(self) -> list[Span]:
        return []

    def rows(self, first: int, last: int) -> "MasterMatrix":
        rows = slice(first, last)
        return MasterMatrix(self.parameter, self.value[rows], self.noise.of_rows(rows), self.first_row + first)

    def as_tensor(self, fetch: Fetch, dtype: torch.dtype) -> Tensor | None:
        return self.value if self.value.dtype == dtype else None

    def dequantise(self, fetch: Fetch, first: int, out: Tensor) -> Tensor:
        rows = slice(first, first + len(out))
        return self.noise.of_rows(rows).round_into(out, self.value[rows])


def gradient_of(parameter: Tensor) -> Tensor:
    """Return a parameter's gradient, to add to in place. It takes no memory until it is first asked for."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def stored_matrix(spans: Mapping[str, Span], key: str) -> StoredMatrix:
    """Return the matrix under `key`, with the companion tensors that bitsandbytes saves beside a 4-bit one."""
    for kind in ("nf4", "fp4"):
        if state_span := spans.get(f"{key}.quant_state.bitsandbytes__{kind}"):
            try:
                state = json.loads(read_span(state_span).numpy().tobytes())
                nested = "nested_offset" in state
                return QuantisedMatrix(
                    shape=tuple(state["shape"]),
                    packed=spans[key].as_bytes(),
                    scales=spans[f"{key}.absmax"],
                    nested_scales=spans[f"{key}.nested_absmax"] if nested else None,
                    nested_code=spans[f"{key}.nested_quant_map"] if nested else None,
                    state=state,
                )
            except (ValueError, KeyError) as error:
                raise UserError(f"The 4-bit weight {key} is incomplete ({error}). Download the model again.") from error
    if not (matrix := stored_tensor(spans[key])).dtype.is_floating_point:
        raise UserError(f"{key} is quantised in a way that cannot be trained. Get the model in bf16, fp16 or fp32.")
    return matrix


def stored_tensor(span: Span) -> StoredMatrix:
    """Return a tensor that has no companions, such as a norm or a block's fused experts."""
    return GgufMatrix.of(span) if isinstance(span, GgufSpan) else DenseMatrix(span)


def read_matrix(matrix: StoredMatrix) -> Tensor:
    """Read the whole matrix from disk, as fp32."""
    if isinstance(matrix, DenseMatrix):  # which may be a tensor of any number of dimensions
        return read_span(matrix.span).float()
    return matrix.dequantise(read_span, 0, torch.empty(matrix.shape))


def tile_rows(matrix: Matrix, weights: int) -> int:
    """Return how many rows to take at a time, so that a tile holds about so many weights."""
    return max(1, weights // matrix.shape[1] // matrix.row_step) * matrix.row_step
