"""The dequantising matmul: products with a `Matrix`, which is expanded a tile of rows at a time into one buffer.

A stored matrix is rarely in the number format of the arithmetic. Converting it whole would cost a matrix's memory, and
converting into a fresh tensor is about nine times slower than into a reused one.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from trickletune.engine.hardware.allocation import empty
from trickletune.engine.hardware.integer_kernels import integer_kernel
from trickletune.engine.hardware.kernels import by_onednn
from trickletune.engine.hardware.probes import TORCH_DTYPES
from trickletune.engine.planning.layout import Layout
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.integer_matmul import IntegerMatmul
from trickletune.engine.streaming.packed import PackedMatrix
from trickletune.engine.weights.int8 import Int8Matrix
from trickletune.engine.weights.matrices import Fetch, Matrix, tile_rows

_FEW_TOKENS = 32


class MatmulKernel(Protocol):
    """A library's matrix product, for x of (tokens, inputs) and a weight of (inputs, outputs)."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return x @ weight."""

    def write(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        """Set `out`, which may be some columns of a wider tensor, to x @ weight."""

    def add(self, out: Tensor, x: Tensor, weight: Tensor, first: bool) -> None:
        """Add x @ weight to `out`. The first term replaces whatever `out` holds."""


class Blas:
    """torch's own product, on any device."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(x, weight, out=empty(x, (len(x), weight.shape[1])))

    def write(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        torch.mm(x, weight, out=out)

    def add(self, out: Tensor, x: Tensor, weight: Tensor, first: bool) -> None:
        out.addmm_(x, weight, beta=0 if first else 1)


class BlasIntoWholeTensors(Blas):
    """torch's own product, on a device where it cannot write into some columns of a wider tensor."""

    def write(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        out.copy_(x @ weight)


class BlasForFewTokens(Blas):
    """torch's own product on a CPU, in which each thread takes the rows of a tile that it has just converted.

    With few tokens, BLAS does not share a product out by those rows. The tile then travels between the cores' caches,
    which can take longer than the conversion and the arithmetic together.
    """

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        tokens, (inputs, outputs) = x.shape[0], weight.shape
        if not 0 < tokens <= _FEW_TOKENS or weight.stride() != (1, inputs):
            return x @ weight
        parts = max(count for count in range(1, torch.get_num_threads() + 1) if outputs % count == 0)
        columns = torch.bmm(weight.T.view(parts, -1, inputs), x.T.expand(parts, -1, -1))
        return columns.view(outputs, tokens).T.contiguous()

    def write(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        if x.shape[0] <= _FEW_TOKENS:
            out.copy_(self.product(x, weight))
        else:
            super().write(out, x, weight)


class OneDnn:
    """oneDNN's fp32 product, which is faster than BLAS on some CPUs. It cannot write into a given tensor."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return by_onednn(x, weight) if len(x) else x @ weight

    def write(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        out.copy_(self.product(x, weight))

    def add(self, out: Tensor, x: Tensor, weight: Tensor, first: bool) -> None:
        if first:
            self.write(out, x, weight)
        else:
            out.add_(self.product(x, weight))


_KERNELS: dict[str, MatmulKernel] = {"blas": Blas(), "onednn": OneDnn()}


class DequantisingMatmul:
    """Multiplies by the matrices that the window holds. One instance, and so one buffer, serves a whole model."""

    def __init__(self, fetch: Fetch, layout: Layout, device: Device) -> None:
        self._fetch, self._tile_weights, self._device = fetch, layout.tile_weights, device
        self._kernel = _KERNELS[layout.matmul] if device.traits.has_strided_products else BlasIntoWholeTensors()
        self._buffer = torch.empty(0, dtype=TORCH_DTYPES[layout.dtype], device=device.torch)
        self.flop = 0
        """The floating-point operations done so far in the linear layers, their adapters and the head."""

    @cached_property
    def integers(self) -> IntegerMatmul:
        """What multiplies by a matrix in int8, which is never dequantised."""
        kernel = integer_kernel(str(self._device.torch))
        assert kernel, "a model is given an int8 copy only on a device that can use it"
        return IntegerMatmul(self._fetch, kernel)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Use the kernel that suits generation. Its sums have another order, so training does not use it."""
        usual = self._kernel
        if self._device.traits.is_cpu and usual is _KERNELS["blas"] and self._buffer.dtype == torch.float32:
            self._kernel = BlasForFewTokens()
        try:
            yield
        finally:
            self._kernel = usual

    def watch_memory(self) -> None:
        """Let the device look at its memory, in work that does not pass through `tiles` often enough."""
        self._device.watch_memory()

    def count(self, tokens: int, *weights: Tensor) -> None:
        """Add to `flop` a product of so many tokens with each of these weights."""
        self.flop += 2 * tokens * sum(weight.numel() for weight in weights)

    def tiles(self, matrix: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """Yield runs of the matrix's rows in the arithmetic's format. Each is valid until the next is asked for."""
        rows, columns = matrix.shape
        if (whole := matrix.as_tensor(self._fetch, self._buffer.dtype)) is not None:
            self.watch_memory()
            yield slice(0, rows), whole
            return
        step = tile_rows(matrix, self._tile_weights)
        for first in range(0, rows, step):
            self.watch_memory()
            count = min(step, rows - first)
            if len(self._buffer) < count * columns:
                self._buffer = self._buffer.new_empty(count * columns)
            out = self._buffer[: count * columns].view(count, columns)
            yield slice(first, first + count), matrix.dequantise(self._fetch, first, out)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return x @ weight, for a weight that is already a tensor, such as a tile."""
        self.count(len(x), weight)
        return self._kernel.product(x, weight)

    def multiply(self, x: Tensor, matrix: Matrix, transposed: bool) -> Tensor:
        """Return x @ matrix.T if `transposed`, and otherwise x @ matrix."""
        if isinstance(matrix, Int8Matrix):
            self.watch_memory()
            self.flop += 2 * len(x) * math.prod(matrix.shape)
            return self.integers.multiply(x, matrix, transposed)
        if isinstance(matrix, PackedMatrix) and transposed and (tokens := x.shape[0]):
            if tokens > _FEW_TOKENS:  # a few tokens cannot grow the heap
                self.watch_memory()
            self.flop += 2 * tokens * matrix.shape[0] * matrix.shape[1]
            return matrix.multiply(x)
        result = None
        for rows, tile in self.tiles(matrix):
            if len(tile) == matrix.shape[0]:
                return self.product(x, tile.T if transposed else tile)
            if result is None:
                result = empty(x, (len(x), matrix.shape[0 if transposed else 1]))
            self.count(len(x), tile)
            if transposed:  # each tile gives some of the result's columns
                self._kernel.write(result[:, rows], x, tile.T)
            else:  # each tile gives a term of the whole result
                self._kernel.add(result, x[:, rows], tile, first=rows.start == 0)
        assert result is not None
        return result

    def accumulate(self, gradient: Tensor, left: Tensor, right: Tensor) -> None:
        """Add left.T @ right to an fp32 gradient, with no temporary larger than a tile."""
        self.count(len(left), gradient)
        step = max(1, self._tile_weights // gradient.shape[1])
        for rows, columns in zip(gradient.split(step), left.split(step, 1), strict=True):
            self.watch_memory()
            if left.dtype == rows.dtype:
                rows.addmm_(columns.T, right)
            else:
                rows += columns.T @ right
