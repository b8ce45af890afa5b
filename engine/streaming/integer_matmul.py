"""Products with an `Int8Matrix`: the activations are rotated and quantised, with a scale for each token.

A token's result therefore depends on no other token, and packing examples differently changes nothing here.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from trickletune.engine.hardware.allocation import empty
from trickletune.engine.hardware.integer_kernels import LARGEST_ACTIVATION, IntegerKernel
from trickletune.engine.streaming.sensitivity import Sensitivity
from trickletune.engine.weights.int8 import Int8Matrix, Operand, rotate, round_to_int8_, scales_of
from trickletune.engine.weights.matrices import Fetch


class _Quantised(NamedTuple):
    values: Tensor
    """(tokens, padded inner) int8"""
    scales: Tensor
    """(tokens, 1) fp32"""


class IntegerMatmul:
    """Multiplies by the int8 matrices that the window holds."""

    def __init__(self, fetch: Fetch, kernel: IntegerKernel) -> None:
        self._fetch, self._kernel = fetch, kernel
        self._latest: tuple[object, _Quantised] | None = None
        self.sensitivity: Sensitivity | None = None
        """If it is set, it is shown every product."""

    def multiply(self, x: Tensor, matrix: Int8Matrix, transposed: bool) -> Tensor:
        """Return x @ matrix.T if `transposed`, and otherwise x @ matrix, in the number format of x."""
        width = matrix.shape[0 if transposed else 1]
        if not len(x):
            return x.new_empty(0, width)
        if self.sensitivity and transposed:
            operands = (tile.transposed for _, tile in matrix.tiles(self._fetch))
            self.sensitivity.note_forward(matrix.name, *self._quantise_once(x, matrix.smoothing), operands)
        elif self.sensitivity:
            self.sensitivity.note_backward(matrix.name, x)
        result = None
        for rows, tile in matrix.tiles(self._fetch):
            if transposed:  # each tile gives some of the result's columns
                columns = rows.stop - rows.start
                part, scales = self._product(self._quantise_once(x, matrix.smoothing), tile.transposed, columns)
            else:  # each tile gives a term of the whole result
                part, scales = self._product(self._quantise(x[:, rows]), tile.straight, width)
            if result is None and part.shape[1] == width and part.is_contiguous():
                result = part.mul_(scales)
            elif transposed:
                result = x.new_empty(len(x), width) if result is None else result
                torch.mul(part, scales, out=result[:, rows])
            else:
                result = part * scales if result is None else result.addcmul_(part, scales)
            del part
        assert result is not None
        if matrix.centre is not None and not transposed:
            result.addr_(x.sum(1, dtype=result.dtype), matrix.centre)
        return result.to(x.dtype)

    def _product(self, x: _Quantised, weight: Operand, width: int) -> tuple[Tensor, Tensor]:
        """Return the product without its padding, and the tokens' scales, which are still to be applied to it."""
        return self._kernel.product(x.values, weight.values, weight.scales)[:, :width], x.scales

    def _quantise(self, x: Tensor) -> _Quantised:
        rotated = rotate(x).float()
        scales = scales_of(rotated, LARGEST_ACTIVATION)
        return _Quantised(round_to_int8_(rotated, scales), scales)

    def _quantise_once(self, x: Tensor, smoothing: Tensor | None) -> _Quantised:
        """Quantise x, unless the last product did. The queries, keys and values share an input, as do gate and up."""
        place = weakref.ref(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x.dtype, x._version
        identity = *place, id(smoothing)
        if self._latest is None or self._latest[0] != identity:
            self._latest = None  # freed first
            self._latest = identity, self._quantise(x if smoothing is None else torch.mul(x, smoothing, out=empty(x)))
        return self._latest[1]
