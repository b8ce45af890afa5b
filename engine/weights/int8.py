"""A frozen matrix in 8-bit integers, ready for products in both directions.

An integer product can have one scale for each row of its left side and one for each column of its right side. A few
huge channels would then set every scale, and the other channels would round to nothing. So both sides are first rotated
along the product's inner dimension by a block-Hadamard matrix H, as in QuaRot (Ashkboos et al. 2024, arXiv:2404.00456).
That spreads each outlier over 64 channels, and since H @ H is the identity, (x @ H) @ (H @ W) is still x @ W.

For the forward product, x may first be multiplied by smoothing factors, by which W's columns have been divided.

The forward and the backward product have different inner dimensions, so a matrix is stored once for each. It is cut
into tiles of rows, which lie one after another. A tile is its two operands' values, and then their fp32 scales.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from trickletune.engine.hardware.allocation import empty
from trickletune.engine.hardware.integer_kernels import LARGEST_WEIGHT, LARGEST_WEIGHT_PAIR
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.int8_format import ROTATION_WIDTH, padded, stored_bytes
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.matrices import Fetch, Matrix

_PIECE_WEIGHTS = 2**19  # that are in fp32 at a time, while a tile is made
_SMALLEST_SCALE = 1e-30  # for a row of zeros


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION_WIDTH:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div_(ROTATION_WIDTH**0.5).to(device, dtype)


def rotate(x: Tensor) -> Tensor:
    """Return x @ H as a new tensor, for x of (rows, columns). The columns are first padded to whole blocks."""
    columns = x.shape[1]
    if columns % ROTATION_WIDTH:
        x = torch.nn.functional.pad(x, (0, padded(columns) - columns))
    rotated = empty(x)
    torch.mm(x.reshape(-1, ROTATION_WIDTH), _hadamard(x.dtype, x.device), out=rotated.view(-1, ROTATION_WIDTH))
    return rotated


def _rotate_rows(x: Tensor) -> Tensor:
    """Return H @ x as a new tensor. The rows are first padded to whole blocks."""
    rows, columns = x.shape
    if rows % ROTATION_WIDTH:
        x = torch.nn.functional.pad(x, (0, 0, 0, padded(rows) - rows))
    blocks = x.view(-1, ROTATION_WIDTH, columns)
    return torch.bmm(_hadamard(x.dtype, x.device).expand(len(blocks), -1, -1), blocks).view(-1, columns)


def scales_of(x: Tensor, largest: int, dim: int = 1) -> Tensor:
    """Return the scale that brings the largest magnitude of each row, or with `dim` 0 of each column, to `largest`."""
    magnitude = torch.maximum(x.amax(dim, keepdim=True), x.amin(dim, keepdim=True).neg_())
    return magnitude.div_(largest).clamp_min_(_SMALLEST_SCALE)


def _weight_scales(weights: Tensor, inner: int) -> Tensor:
    """Return scales that keep each weight, and each pair along the inner dimension, within the kernels' limits."""
    even, odd = weights.unflatten(inner, (-1, 2)).unbind(inner + 1)
    for_pairs = scales_of(even + odd, LARGEST_WEIGHT_PAIR - 1, inner)  # rounding both may add one to their sum
    return torch.maximum(scales_of(weights, LARGEST_WEIGHT, inner), for_pairs)


def round_to_int8_(x: Tensor, scales: Tensor) -> Tensor:
    """Return the fp32 values in units of their scales, as int8. This overwrites `x`."""
    return x.mul_(scales.reciprocal()).round_().to(torch.int8)


class Operand(NamedTuple):
    """The right side of an integer product, which is rotated along its inner dimension."""

    values: Tensor
    """(inner, outer) int8"""
    scales: Tensor
    """(outer,) fp32"""


class Int8Tile(NamedTuple):
    """A run of a matrix's rows, W."""

    transposed: Operand
    """For x @ W.T."""
    straight: Operand
    """For x @ W."""

    @classmethod
    def of_bytes(cls, raw: Tensor, rows: int, columns: int) -> "Int8Tile":
        """Return views of a tile's stored bytes."""
        rows, columns, size = padded(rows), padded(columns), padded(rows) * padded(columns)
        values, scales = raw[: 2 * size].view(torch.int8), raw[2 * size :].view(torch.float32)
        return cls(
            Operand(values[:size].view(columns, rows), scales[:rows]),
            Operand(values[size:].view(rows, columns), scales[rows:]),
        )


@dataclass(frozen=True)
class Int8Matrix:
    """A `Matrix` that `streaming.integer_matmul` multiplies by without dequantising it."""

    name: str
    shape: tuple[int, ...]
    span: Span
    row_step: int
    """The rows in a tile."""
    smoothing: Tensor | None = field(default=None, compare=False)
    """(columns,): what x must be multiplied by for x @ W.T. Layers with the same input share one tensor."""
    centre: Tensor | None = field(default=None, compare=False)
    """(columns,) fp32: what has been subtracted from every row for x @ W, and must be put back.

    The head's rows have much in common. Its x is probabilities, the many smallest of which round to zero, and their
    share of that common part would be lost.
    """

    @property
    def spans(self) -> list[Span]:
        return [self.span]

    def __len__(self) -> int:
        return self.shape[0]

    def _offset(self, row: int) -> int:
        return stored_bytes(row, self.shape[1], self.row_step)

    def rows(self, first: int, last: int) -> "Int8Matrix":
        last = min(last, len(self))
        span = self.span.rows(self._offset(first), self._offset(last))
        return replace(self, shape=(last - first, self.shape[1]), span=span)

    def tiles(self, fetch: Fetch) -> Iterator[tuple[slice, Int8Tile]]:
        raw = fetch(self.span)
        for first in range(0, len(self), self.row_step):
            last = min(first + self.row_step, len(self))
            stored = raw[self._offset(first) : self._offset(last)]
            yield slice(first, last), Int8Tile.of_bytes(stored, last - first, self.shape[1])

    def as_tensor(self, fetch: Fetch, dtype: torch.dtype) -> None:
        return None

    def dequantise(self, fetch: Fetch, first: int, out: Tensor) -> Tensor:
        for rows, ((values, scales), _) in self.tiles(fetch):
            if first <= rows.start < first + len(out):
                into = out[rows.start - first : rows.stop - first]
                into.copy_(rotate(values.T * scales[:, None])[: len(into), : self.shape[1]])
        return out if self.smoothing is None else out.mul_(self.smoothing)


def quantise_tile(matrix: Matrix, tile: range, smoothing: Tensor | None = None, centre: Tensor | None = None) -> Tensor:
    """Return the stored bytes of the tile of these rows, reading them from disk a few at a time.

    The rows are read twice, because a column's scale is known only once they have all been seen.
    """
    rows, columns = len(tile), matrix.shape[1]
    raw = torch.zeros(stored_bytes(rows, columns, rows), dtype=torch.uint8)
    transposed, straight = Int8Tile.of_bytes(raw, rows, columns)
    step = padded(max(1, _PIECE_WEIGHTS // columns))

    def pieces() -> Iterator[tuple[int, Tensor]]:
        for first in range(0, rows, step):
            yield first, _read_rows(matrix, tile[first : first + step])

    def centred(piece: Tensor) -> Tensor:
        return piece if centre is None else piece - centre

    column_scales = torch.zeros(1, columns)
    for first, piece in pieces():
        rotated = rotate(piece if smoothing is None else piece / smoothing)
        row_scales = _weight_scales(rotated, inner=1)
        transposed.values[:, first : first + len(piece)] = round_to_int8_(rotated, row_scales).T
        transposed.scales[first : first + len(piece)] = row_scales[:, 0]
        column_scales = torch.maximum(column_scales, _weight_scales(_rotate_rows(centred(piece)), inner=0))
    straight.scales[:columns] = column_scales[0]
    for first, piece in pieces():
        rotated = _rotate_rows(centred(piece))
        straight.values[first : first + len(rotated), :columns] = round_to_int8_(rotated, column_scales)
    return raw


def _read_rows(matrix: Matrix, rows: range) -> Tensor:
    """Read these rows as fp32, from a matrix that may be cut only at other rows."""
    before, after = rows.start % matrix.row_step, -rows.stop % matrix.row_step
    part = matrix.rows(rows.start - before, min(rows.stop + after, matrix.shape[0]))
    return part.dequantise(read_span, 0, torch.empty(part.shape))[before : before + len(rows)]
