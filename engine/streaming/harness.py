"""Runs the parts of a model's own forward that lie before and after its blocks.

The engine calls the blocks itself, in its own order. To learn what each should be called with, it runs the model's
forward with stand-ins for them that note their arguments. Embedding scales, rotary tables, the final norm and any
transform of the logits thus stay transformers' business, and there is no copy here of any family's code.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engine.weights.skeleton import Skeleton, Unsupported


@dataclass(frozen=True)
class BlockCall:
    """A block's arguments, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Reached(Exception):
    """Ends the model's forward once it has got far enough."""


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        with suppress(_Reached):
            yield
    finally:
        for module in forwards:
            del module.forward


class Harness:
    def __init__(self, skeleton: Skeleton) -> None:
        self._model, self._blocks, self._head = skeleton.model, skeleton.blocks, skeleton.head
        self._model_type = skeleton.model_type

    def enter(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[BlockCall]]:
        """The first block's input, (1, tokens, hidden), and every block's other arguments."""
        inputs: list[Tensor] = []
        calls: list[BlockCall] = []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if inputs and hidden_states is not inputs[0]:
                raise Unsupported(self._model_type, "it changes its hidden states between blocks")
            if not _is_constant((*args, *kwargs.values())):
                raise Unsupported(self._model_type, "its blocks share more than hidden states with each other")
            inputs.append(hidden_states)
            calls.append(BlockCall(args, kwargs))
            if len(calls) == len(self._blocks):
                raise _Reached
            return hidden_states

        with standing_in(dict.fromkeys(self._blocks, note)):
            self._model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        return inputs[0], calls

    def leave(self, hidden: Tensor) -> Tensor:
        """What the head receives when the last block gives `hidden`. Differentiable."""
        received = []

        def head(states: Tensor) -> Tensor:
            received.append(states)
            raise _Reached

        self._finish(hidden, head)
        return received[0]

    def transform_logits(self, hidden: Tensor, raw: Tensor) -> Tensor:
        """The model's logits if its head gave `raw`, (1, 1, n), for one token's `hidden`."""
        logits: Tensor = self._finish(hidden, lambda states: raw).logits
        return logits

    def _finish(self, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Any:
        stand_ins: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(self._blocks, lambda *_, **__: hidden)
        positions = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        with standing_in(stand_ins | {self._head: head}):
            return self._model(inputs_embeds=hidden.detach(), position_ids=positions, use_cache=False)


def _is_constant(value: Any) -> bool:
    """False for anything through which one block could reach another, or through which a gradient should flow."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, Tensor):
        return not value.requires_grad
    return value is None or isinstance(value, int | float | str)
