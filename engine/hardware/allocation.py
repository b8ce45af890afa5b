"""Allocates a block's large tensors so that a CPU's heap can reuse their memory for the next block's.

torch asks the C library for aligned memory, and glibc answers such a request only from a free chunk that is somewhat
larger. The hole that a tensor leaves is therefore just too small for the next tensor of its size. While blocks keep
their graphs, every temporary leaves such a hole, and the holes come to 40% of what is saved. A plain `malloc`, which is
what NumPy calls, does reuse a hole of the same size. So the alignment is done here.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_ROOM_TO_ALIGN = 3 * _ALIGNMENT  # enough that torch's own request for the same tensor fits the hole too
_SMALLEST_BYTES = 2**16


def empty(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return a contiguous, uninitialised tensor of the type and device of `like`, and by default of its shape."""
    shape = tuple(like.shape if shape is None else shape)
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size < _SMALLEST_BYTES:
        return like.new_empty(shape)
    memory = np.empty(size + _ROOM_TO_ALIGN, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size].reshape(*shape[:-1], -1)).view(like.dtype)
