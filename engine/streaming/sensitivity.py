"""Measures how much each layer's rounding to int8 disturbs the loss, so that the worst layers can be kept exact.

Rounding adds noise of a known variance to each token's output. To first order, the loss then varies by that variance
times the square of the gradient at that output. The weighting matters: a few layers give a sequence's first token its
huge activations, and noise there can spoil the whole gradient although their products are no noisier than the others'.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from trickletune.engine.weights.int8 import Operand
from trickletune.engine.weights.int8_format import ROTATION_WIDTH

_ROUNDING_VARIANCE = 1 / 12  # of rounding to a whole number


class Sensitivity:
    """Is shown the integer products, forward and backward. It tells micro-batches apart by their lengths."""

    def __init__(self) -> None:
        self._variances: dict[tuple[str, int], Tensor] = {}
        self.loss_variances: defaultdict[str, float] = defaultdict(float)
        """By layer, for those that had a backward product."""

    def note_forward(self, layer: str, x: Tensor, x_scales: Tensor, tiles: Iterable[Operand]) -> None:
        """Note the variance that rounding both sides gives each token's mean output. `x` is int8, (tokens, inner)."""
        weight_squares = scale_squares = 0.0
        outputs = 0
        for values, scales in tiles:
            weight_squares += sum(float(rows.mul(scales).square_().sum()) for rows in values.split(ROTATION_WIDTH))
            scale_squares += float(scales.square().sum())
            outputs += len(scales)
        in_steps_of_x = weight_squares + scale_squares * x.float().square_().sum(1)
        self._variances[layer, len(x)] = _ROUNDING_VARIANCE * x_scales[:, 0].square() * in_steps_of_x / outputs

    def note_backward(self, layer: str, gradient: Tensor) -> None:
        """Weigh the noise of the layer's forward product by the gradient of its output, (tokens, outputs).

        The head multiplies by its softmax before that is normalised. That overstates it, which is the safe side.
        """
        if (variance := self._variances.get((layer, len(gradient)))) is not None:
            squares = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square_()
            self.loss_variances[layer] += float(variance @ squares)

    def unmeasured(self) -> list[str]:
        """Return the layers without a backward product: the first ones, whose input needs no gradient."""
        return sorted({layer for layer, _ in self._variances} - self.loss_variances.keys())

    def worst_first(self) -> list[str]:
        return sorted(self.loss_variances, key=lambda layer: -self.loss_variances[layer])
