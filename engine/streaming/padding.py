"""Pads tensors to the lengths that `hardware.buckets` chooses. Padding never changes a result or a gradient."""

import torch
from torch import Tensor


def pad(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Append zeros along a dimension, up to that length. A tensor that has the length already is returned itself.

    This concatenates, because on MPS `functional.pad` would itself compile a graph for each shape.
    """
    missing = list(tensor.shape)
    missing[dim] = length - tensor.shape[dim]
    return torch.cat([tensor, tensor.new_zeros(missing)], dim) if missing[dim] else tensor


def unpad(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Undo `pad`. Without padding this adds no node to the graph, whose backward pass would copy the gradient."""
    return tensor if tensor.shape[dim] == length else tensor.narrow(dim, 0, length)
