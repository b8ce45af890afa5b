"""Takes a gated MLP's product, activation(gate) * up, into the backward pass of the linear layer that it feeds.

Left to autograd, the MLP would save four tensors of its width: the gate, its activation, the up projection and the
product. The linear layer finds the gate and the up projection in its input's own graph, and attaches itself to those.
The nodes between are then freed with what they saved, and the backward pass recomputes the rest. Because the pattern is
found in the graph, it is right for any family. If this torch does not show it, the input itself is saved.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]
    """Takes the gradient and the activation's input, and writes into `grad_input`."""


class Gating(NamedTuple):
    """What a tensor is the gated product of."""

    gate: Tensor
    up: Tensor
    activation: Activation


def find_gating(x: Tensor) -> Gating | None:
    """Return the gate and the up projection of which `x` was made, or None if it was made in another way."""
    if type(x.grad_fn).__name__ != "MulBackward0":
        return None
    factors: list[Any] = [getattr(x.grad_fn, name, None) for name in ("_saved_self", "_saved_other")]
    if not all(factor is not None and (factor.shape, factor.dtype) == (x.shape, x.dtype) for factor in factors):
        return None
    for activated, up in (factors, factors[::-1]):
        gate = getattr(activated.grad_fn, "_saved_self", None)
        if gate is not None and (activation := _activation(activated.grad_fn)):
            return Gating(gate, up, activation)
    return None


def _activation(node: Any) -> Activation | None:
    if type(node).__name__ == "SiluBackward0":
        return Activation(silu, torch.ops.aten.silu_backward.grad_input)
    if type(node).__name__ == "GeluBackward0" and (approximate := getattr(node, "_saved_approximate", None)):
        backward = partial(torch.ops.aten.gelu_backward.grad_input, approximate=approximate)
        return Activation(partial(gelu, approximate=approximate), backward)
    return None
