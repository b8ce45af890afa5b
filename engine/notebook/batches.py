"""Turns a trainer's padded or packed batch into the engine's samples, and their results back into its shape."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from trickletune.engine.data.packing import Sample
from trickletune.engine.notebook.arguments import cannot_honour

IGNORED = -100
"""The label of a token that the loss does not cover."""


class Batch:
    """The sequences in a (rows, columns) tensor of token ids. A sample's key is its first token's flat index there."""

    def __init__(
        self, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, is_wanted: Tensor
    ) -> None:
        """`is_wanted` says for which positions the samples ask the hidden state."""
        self.shape = input_ids.shape
        ids = input_ids.cpu().numpy().astype(np.int64).ravel()
        wanted = is_wanted.expand(self.shape).cpu().numpy().ravel()
        self.samples = [
            Sample(ids[span], np.append(False, wanted[span][:-1]), span.start, is_open_ended=wanted[span][-1])
            for span in _sequences(self.shape, attention_mask, position_ids)
            if wanted[span].any()
        ]

    @classmethod
    def of_labels(
        cls, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, labels: Tensor
    ) -> Self:
        """Ask for each position that has a label after it in the same sequence."""
        is_labelled = labels.cpu() != IGNORED
        if labels.shape != input_ids.shape:
            raise cannot_honour("labels of another shape than input_ids", "Give a label for each token.")
        batch = cls(input_ids, attention_mask, position_ids, is_labelled.roll(-1, 1))
        if attention_mask is not None and (is_labelled & (attention_mask.cpu() == 0)).any():
            raise cannot_honour("labels on padding", f"Set them to {IGNORED} wherever the attention_mask is 0.")
        batch.samples = [replace(each, is_open_ended=False) for each in batch.samples if each.supervised]
        return batch

    @staticmethod
    def positions(samples: Sequence[Sample]) -> Tensor:
        """Return the flat index of each position that the samples ask for, in the order of their hidden states."""
        indices = [each.key + np.flatnonzero(each.wanted_states) for each in samples]
        return torch.from_numpy(np.concatenate(indices))

    def scattered(self, values: Tensor, positions: Tensor) -> Tensor:
        """Put each position's value in its place, as (rows, columns). All other places are zero."""
        flat = values.new_zeros(self.shape.numel())
        return flat.index_put((positions.to(values.device),), values).view(self.shape)


def _sequences(shape: torch.Size, attention_mask: Tensor | None, position_ids: Tensor | None) -> list[slice]:
    """Return each sequence's flat indices. As in transformers, a row is packed if it has positions and no mask."""
    rows, columns = shape
    if attention_mask is not None and attention_mask.shape != shape:
        raise cannot_honour("an attention_mask of another shape than input_ids", "Give one of zeros and ones.")
    is_token = np.ones(shape, bool) if attention_mask is None else attention_mask.cpu().numpy() != 0
    positions = None if position_ids is None else position_ids.expand(shape).cpu().numpy().ravel()
    spans = []
    for row in range(rows):
        if not len(tokens := row * columns + np.flatnonzero(is_token[row])):
            continue
        if tokens[-1] - tokens[0] >= len(tokens):
            raise cannot_honour("an attention_mask with a gap between its ones", "Pad only at a row's ends.")
        starts = tokens[:1]
        if positions is not None and attention_mask is None:
            starts = np.union1d(starts, tokens[positions[tokens] == 0])
        spans += [slice(int(start), int(stop)) for start, stop in pairwise([*starts, tokens[-1] + 1])]
    if positions is not None and not all(_counts_from_zero(positions[span]) for span in spans):
        raise cannot_honour("position_ids that do not count each sequence's tokens from 0")
    return spans


def _counts_from_zero(positions: NDArray[np.int64]) -> bool:
    return bool((positions == np.arange(len(positions))).all())
