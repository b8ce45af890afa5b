"""Resident 16-bit weights in the order that a CPU's kernel reads them, for products with only a few tokens.

A decoding step multiplies each weight by a few tokens. Converting the weight to fp32, and BLAS's own repacking of it,
then take longer than the arithmetic. FBGEMM (Khudia et al. 2021, arXiv:2101.05615), which torch includes on x86, keeps
a matrix packed in fp16, and widens it in registers. The inputs, the products and the sums are all fp32.

bf16 has fewer digits than fp16, but a wider range. So a tile is first scaled by a power of two, which puts its largest
weight near the top of fp16's range. Every weight down to 2^-30 of that one is then held exactly.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trickletune.engine.hardware.kernels import one_thread
from trickletune.engine.planning.generation_memory import PACKED_TILE_WEIGHTS, PACKING_THREADS
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.mapping import map_span, read_span
from trickletune.engine.weights.matrices import DenseMatrix, Fetch, Matrix, QuantisedMatrix, tile_rows

_TOP_EXPONENT = 15  # fp16 holds everything below 2^15 without overflow
_MOST_SHIFT = 100  # keeps the scale of a tile of zeros or subnormals within fp32's range


class _Tile(NamedTuple):
    packed: Any
    scale: Tensor
    """What a product with the packed values is multiplied by."""

    def multiply(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self.packed)
        return y.mul_(self.scale)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A `Matrix` that is in memory, packed for x @ matrix.T. Any other use reads the stored one from disk."""

    stored: Matrix
    tiles: Sequence[_Tile]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def spans(self) -> list[Span]:
        return []

    @property
    def row_step(self) -> int:
        return self.stored.row_step

    def rows(self, first: int, last: int) -> Matrix:
        return self.stored.rows(first, last)

    def as_tensor(self, fetch: Fetch, dtype: torch.dtype) -> None:
        return None

    def dequantise(self, fetch: Fetch, first: int, out: Tensor) -> Tensor:
        return self.stored.rows(first, first + len(out)).dequantise(read_span, 0, out)

    def multiply(self, x: Tensor) -> Tensor:
        """Return x @ matrix.T, for an fp32 `x` of (tokens, columns)."""
        if len(self.tiles) == 1:
            return self.tiles[0].multiply(x)
        return torch.cat([tile.multiply(x) for tile in self.tiles], dim=1)


@cache
def is_available() -> bool:
    """Return whether this torch has FBGEMM's operators for this CPU, and they are as precise as fp32."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(3, 40, generator=generator), torch.randn(50, 40, generator=generator).bfloat16().float()
    try:
        return torch.allclose(_pack_tile(weight.clone()).multiply(x), x @ weight.T, atol=1e-4)
    except (AttributeError, RuntimeError):  # they have gone, or this is not an x86 CPU with AVX2
        return False


def pack_matrices(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Read and pack those matrices whose values have 16 bits, and return the others as they are.

    FBGEMM packs on one thread and releases the GIL, so several threads take a matrix each.
    """
    threads = min(PACKING_THREADS, torch.get_num_threads())
    buffers: SimpleQueue[Tensor] = SimpleQueue()
    for _ in range(threads):
        buffers.put(torch.empty(0))

    def pack(matrix: Matrix) -> Matrix:
        if not isinstance(matrix, DenseMatrix | QuantisedMatrix) or matrix.dtype.itemsize != 2:
            return matrix
        buffer, step = buffers.get(), tile_rows(matrix, PACKED_TILE_WEIGHTS)
        try:
            pieces = (matrix.rows(first, first + step) for first in range(0, matrix.shape[0], step))
            tiles = [_pack_tile(piece.dequantise(map_span, 0, buffer.resize_(piece.shape))) for piece in pieces]
        finally:
            buffers.put(buffer)
        return PackedMatrix(matrix, tiles)

    with one_thread(), ThreadPoolExecutor(threads, "trickletune-packer") as pool:
        return list(pool.map(pack, matrices))


def _pack_tile(weight: Tensor) -> _Tile:
    """Pack fp32 values that came from 16 bits. This overwrites them."""
    lowest, highest = weight.aminmax()
    shift = min(_MOST_SHIFT, _TOP_EXPONENT - math.frexp(max(-float(lowest), float(highest)))[1])
    return _Tile(torch.ops.quantized.linear_prepack_fp16(weight.mul_(2.0**shift), None), torch.tensor(2.0**-shift))
