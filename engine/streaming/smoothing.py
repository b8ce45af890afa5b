"""Finds the channels that are always large in each linear layer's input, so that int8 can even them out.

A rotation spreads such a channel only over its own block. Dividing it by some factor, and multiplying the weights that
it meets by the same, leaves the product as it is and shares the difficulty between both sides (SmoothQuant, Xiao et al.
2023, arXiv:2211.10438). The same channels are large for any text. So a fixed row of random tokens finds them, and the
model's int8 copy depends on no run's data.
"""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from trickletune.engine.data.packing import PrefixGroup, Sample
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import NO_ADAPTER
from trickletune.engine.streaming.linear import StreamedLinear
from trickletune.engine.streaming.model import StreamedModel

_TOKENS = 128
_COMMON_TOKENS = 20_000  # a vocabulary starts with those
_FLOOR = 0.1  # of the mean channel's size, so that one that was silent here is not blown up


@torch.no_grad()
def smoothing_factors(model: StreamedModel) -> dict[str, Tensor]:
    """Return, by layer, what to multiply each input channel by. Experts, and GPT-2's layers, get no factors."""
    factors: dict[str, Tensor] = {}

    def note(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        factors[name] = _factors(inputs[0])

    length = min(_TOKENS, getattr(model.config, "max_position_embeddings", _TOKENS))
    ids = np.random.default_rng(0).integers(min(_COMMON_TOKENS, model.head.stored.shape[0]), size=length)
    with ExitStack() as hooks:
        for module in model.blocks.modules():
            if isinstance(layer := module.forward, StreamedLinear) and not layer.transposed:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, layer.name)))
        states = Backbone(model).hidden_states([PrefixGroup([Sample(ids, np.ones(length, bool))])], NO_ADAPTER)
    return factors | {model.meta_model.names[model.meta_model.head]: _factors(states.values)}


def _factors(x: Tensor) -> Tensor:
    """Return one over the root of each channel's size, as a power of two of at most 1, which rounds nothing."""
    directions = nn.functional.normalize(x.flatten(0, -2).float().cpu())  # every token counts alike
    sizes = directions.square().mean(0).sqrt()
    exponents = (sizes + _FLOOR * sizes.mean()).log2().mul(-0.5).round()
    return (exponents - exponents.max()).exp2().nan_to_num(1.0).bfloat16()
