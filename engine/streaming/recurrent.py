"""Linear attention for packed examples, as in Qwen3.5's Gated DeltaNet layers.

Such a layer carries a state along the tokens, so one example would leak into the next. The layer's projections still
take the whole micro-batch. What lies between them stays transformers' own code, but runs an example at a time, and is
recomputed in the backward pass.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from trickletune.engine.streaming.attention import Segments, recomputed
from trickletune.engine.streaming.model_forward import stubbed
from trickletune.engine.streaming.padding import pad, unpad


def recurrent_layers(module: nn.Module) -> Iterator[nn.Module]:
    return (child for child in module.modules() if type(child).__name__.endswith("GatedDeltaNet"))


class BySegment:
    """Replaces the `forward` of a linear attention layer."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._stock_forward = layer, layer.forward

    def __call__(self, hidden_states: Tensor, *, segments: Segments, **_: Any) -> Tensor:
        in_projections = [child for name, child in self._layer.named_children() if name.startswith("in_proj")]
        out_projection = self._layer.get_submodule("out_proj")

        def mix(cache: Any, *example: Tensor) -> Tensor:
            """Run the stock layer on one example's hidden states, with stubs that return their projections."""
            length = example[0].shape[1]
            padded = length if segments.cache else segments.buckets.attention(length)  # padding would enter a cache
            hidden, *projected = (pad(tensor, padded, dim=1) for tensor in example)
            stubs = {layer: partial(_constant, value) for layer, value in zip(in_projections, projected, strict=True)}
            with stubbed({**stubs, out_projection: lambda mixed: mixed}):
                mixed: Tensor = self._stock_forward(hidden, cache=cache)
            return unpad(mixed, length, dim=1)

        lengths = [length for _, group in segments.groups for length in group]
        tensors = [hidden_states, *(layer(hidden_states) for layer in in_projections)]
        pieces = (unpad(tensor, segments.tokens, dim=1).split(lengths, 1) for tensor in tensors)
        outputs = []
        for index, example in enumerate(zip(*pieces, strict=True)):
            state = segments.cache.recurrent_state(self._layer, index) if segments.cache else None
            outputs.append(recomputed(partial(mix, state), *example))
        result: Tensor = out_projection(pad(torch.cat(outputs, 1), hidden_states.shape[1], dim=1))
        return result


def _constant(value: Tensor, hidden: Tensor) -> Tensor:
    return value
