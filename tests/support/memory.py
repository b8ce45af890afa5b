"""Measures the peak size of the tensors that some code allocates."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _with_storage(values):
    """oneDNN's copy of an int8 tile has none. The memory model counts that among the weights."""
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and not each.is_mkldnn]


class PeakOfNewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {id(t.untyped_storage()) for t in _with_storage((args, kwargs))}
        if function is torch.ops.aten.lift_fresh.default:  # memory that NumPy allocated, as in `hardware.allocation`
            given = set()
        for tensor in _with_storage(result):
            if id(tensor.untyped_storage()) not in given:
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result
