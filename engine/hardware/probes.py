"""Answers the questions about the hardware that only torch can. They run as tasks, never in the app's process."""

import time
import warnings
from typing import Any

import torch
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.hardware.gpus import FreeMemory
from trickletune.engine.hardware.kernels import one_thread
from trickletune.engine.hardware.loans import lent_gpu_bytes, lent_ram_bytes

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CLEAR_WIN = 1.5
"""How many times faster one number format must be than the usual one for a device, to be chosen instead."""
_CPU_PRODUCT, _GPU_PRODUCT = (128, 1024), (2048, 2048)  # the tokens and the width of the layer that is timed


def probe_gpus() -> tuple[list[dict[str, Any]], list[str]]:
    """Describe each GPU that torch can really use, by the fields of `Target`, and say why it cannot use any other."""
    gpus = []
    with warnings.catch_warnings(record=True) as complaints:  # torch reports a driver that fails to start as a warning
        warnings.simplefilter("always")
        has_cuda = torch.cuda.is_available()
    faults = [] if has_cuda else [str(complaint.message) for complaint in complaints]
    for index in range(torch.cuda.device_count() if has_cuda else 0):
        try:
            gpus.append(_cuda_gpu(index))
        except RuntimeError as error:  # a GPU that is full, or that this build has no kernels for
            faults.append(str(error).partition("\n")[0])
    if torch.backends.mps.is_available():
        gpus.append(_apple_gpu())
    return gpus, faults


def _try_a_product(device: str) -> None:
    ones = torch.ones(8, 8, device=device)
    (ones @ ones).sum().item()


def _cuda_gpu(index: int) -> dict[str, Any]:
    _try_a_product(f"cuda:{index}")
    rocm, nvml = torch.version.hip is not None, FreeMemory(str(torch.cuda.get_device_properties(index).uuid))
    return {
        "device": f"cuda:{index}",
        "name": torch.cuda.get_device_name(index),
        "free_bytes": nvml.at_most(torch.cuda.mem_get_info(index)[0]) + lent_gpu_bytes(f"cuda:{index}"),
        "fast_dtype": gpu_dtype(torch.cuda.get_device_capability(index), rocm),
        "fused_attention": not rocm,  # ROCm has fused kernels for some GPUs only
    }


def _apple_gpu() -> dict[str, Any]:
    from trickletune.engine.hardware.computer import ram  # no other probe needs this module's many imports

    _try_a_product("mps")  # on a virtual Mac, MPS says that it is available and then cannot allocate
    return {
        "device": "mps",
        "name": "Apple GPU",
        "free_bytes": min(torch.mps.recommended_max_memory(), ram()[1] + lent_ram_bytes()),
        "fast_dtype": "bf16",  # torch needs macOS 14, which has it
        "fused_attention": False,
    }


def gpu_dtype(capability: tuple[int, int], rocm: bool) -> str:
    """Return the best number format that a GPU of this generation has units for. `time_formats` has the last word.

    It goes by the generation because `is_bf16_supported` also says yes to slow emulation.
    """
    if rocm:  # the capability is the gfx number; gfx10 (RDNA 1 and 2) and the first gfx9 GPUs have no bf16 units
        return "bf16" if capability >= (11, 0) or (9, 4) <= capability < (10, 0) else "fp16"
    if capability >= (8, 0):
        return "bf16"
    return "fp16" if capability >= (7, 0) else "fp32"


def time_formats(device: str, candidate: str) -> str:
    """Time a linear layer in a 16-bit format and in fp32, and return the one to train in.

    A GPU keeps 16 bits, which also halve its activations, unless fp32 clearly wins. It does on the GTX 16 series, which
    has the generation of the RTX 20 series but no tensor cores. A CPU keeps fp32 unless 16 bits clearly win.
    """
    with one_thread():
        narrow_s, fp32_s = (_linear_seconds(device, TORCH_DTYPES[dtype]) for dtype in (candidate, "fp32"))
    if traits_of(device).is_gpu:
        return "fp32" if fp32_s * CLEAR_WIN < narrow_s else candidate
    return candidate if narrow_s * CLEAR_WIN < fp32_s else "fp32"


def _linear_seconds(device: str, dtype: torch.dtype) -> float:
    """Return the best of a few times for a linear layer's forward and backward products.

    Both are timed because on some CPUs bf16 is quick forward and hundreds of times slower backward. A GPU gets more
    tries, since an idle one starts at a low clock.
    """
    is_gpu = traits_of(device).is_gpu
    tokens, width = _GPU_PRODUCT if is_gpu else _CPU_PRODUCT
    inputs, weight = (torch.randn(rows, width).to(device, dtype) for rows in (tokens, width))
    times = []
    for _ in range(20 if is_gpu else 3):
        start = time.perf_counter()
        torch.mm(torch.mm(inputs, weight.T), weight)
        if is_gpu:
            torch.accelerator.synchronize(torch.device(device))
        times.append(time.perf_counter() - start)
    return min(times)
