"""Adds the simulated GPU to torch, under the names cuda or mps, with the calls of `torch.cuda` and `torch.mps`.

torch lets Python code supply one backend of its own, whose tensors are then really on another device than the CPU.
Only this project is told that the GPU exists. Libraries would go looking for its driver.
"""

import contextlib
import functools
import os
import sys
import time
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.support.simulated.profiles import UUID
from tests.support.simulated.state import Stream, gpu
from tests.support.simulated.tensors import BACKEND, FusedAttention, device_generators, run

_KIND = torch.device(gpu.profile.device).type
_libraries = []  # a library's kernels last only as long as it does


class _BackendModule(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def install():
    _setup_privateuseone_for_python_backend(BACKEND, _BackendModule())
    aten = torch.ops.aten
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for operator in (aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default):
        library.impl(operator, functools.partial(run, operator), "PrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")

    for function in (*_device_constructors(), torch.empty_like, torch.zeros_like):
        if getattr(torch, function.__name__, None) is function:
            setattr(torch, function.__name__, _with_simulated_names(function))
    torch.Tensor.to = _with_simulated_names(torch.Tensor.to)
    torch.Generator = _Generator
    real_clock = time.perf_counter
    time.perf_counter = lambda: real_clock() + gpu.busy_s
    torch.accelerator.synchronize = _synchronize
    module = torch.mps if _KIND == "mps" else torch.cuda
    for name, function in (_MPS_CALLS if _KIND == "mps" else _CUDA_CALLS).items():
        assert hasattr(module, name), f"{module.__name__} has no {name}."
        setattr(module, name, function)
    if _KIND == "mps":
        torch.backends.mps.is_available = _is_available
    if gpu.profile.build == "rocm":
        torch.version.hip = "7.2.0"


def _is_ours(device):
    return isinstance(device, str | torch.device) and str(device).partition(":")[0] == _KIND


def _with_simulated_names(function):
    """Wrap a torch function so that it takes the real GPU's name for the simulated backend's, and can pin memory."""

    def renamed(value):
        return torch.device(BACKEND, 0) if _is_ours(value) else value

    @functools.wraps(function)
    def call(*args, pin_memory=False, **kwargs):
        result = function(*map(renamed, args), **{name: renamed(value) for name, value in kwargs.items()})
        if pin_memory:
            assert _KIND == "cuda", "Only CUDA pins memory."
            gpu.pinned[result.untyped_storage()] = None
        return result

    return call


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        generator = super().__new__(cls)
        is_on_gpu = _is_ours(device) or str(device).startswith(BACKEND)
        (device_generators.add if is_on_gpu else device_generators.discard)(generator._cdata)
        return generator

    def __init__(self, device=None):
        pass


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    return FusedAttention.apply(q, k, v, attn_mask, {"is_causal": is_causal, "scale": scale})


def _is_available():
    """Say yes to this project alone. A broken driver fails for anyone who asks, unless the GPU has been hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1":
        return False
    if gpu.profile.fault == "crash":
        os._exit(139)  # as after a segmentation fault, but without a core file
    if gpu.profile.fault == "error":
        raise RuntimeError("CUDA unknown error - this may be due to an incorrectly set up environment")
    return sys._getframe(1).f_globals["__name__"].startswith(("trickletune.", "tests.", "benchmarks."))


def _synchronize(device=None):
    """Wait for every stream."""
    for stream in Stream.all:
        stream.record_event().synchronize()


@contextlib.contextmanager
def _on_stream(stream):
    earlier, gpu.thread.stream = gpu.stream, stream
    try:
        yield
    finally:
        gpu.thread.stream = earlier


def _limit_memory(fraction, device=None):
    if not isinstance(fraction, float) or not 0 <= fraction <= (2 if _KIND == "mps" else 1):
        raise ValueError(f"Invalid fraction value: {fraction}.")
    gpu.limit = int(fraction * gpu.total) if fraction or _KIND == "cuda" else sys.maxsize  # to MPS, 0 means no limit


def _memory_info(device=None):
    """Return the free and the total bytes. On Windows, CUDA does not see what other programs hold."""
    return max(0, gpu.total - gpu.allocated - (0 if gpu.profile.windows else gpu.others)), gpu.total


_CUDA_CALLS = {
    "is_available": _is_available,
    "device_count": lambda: 1,
    "set_device": lambda device: None,
    "device": lambda device: contextlib.nullcontext(),
    "get_device_name": lambda device: gpu.profile.name,
    "get_device_capability": lambda device: gpu.profile.capability,
    "get_device_properties": lambda device: SimpleNamespace(total_memory=gpu.total, uuid=UUID),
    "mem_get_info": _memory_info,
    "set_per_process_memory_fraction": _limit_memory,
    "memory_reserved": lambda device=None: gpu.allocated,
    "max_memory_reserved": lambda device=None: gpu.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak", gpu.allocated),
    "empty_cache": lambda: None,
    "synchronize": _synchronize,
    "Stream": Stream,
    "stream": _on_stream,
    "current_stream": lambda device=None: gpu.stream,
}
_MPS_CALLS = {
    "recommended_max_memory": lambda: gpu.total,
    "driver_allocated_memory": lambda: gpu.allocated,
    "set_per_process_memory_fraction": _limit_memory,
    "empty_cache": lambda: None,
}
