"""Measures a device's `Rates` in a few seconds. It runs as a task, never in the app's process."""

import mmap
import os
import statistics
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from trickletune.engine.hardware import heap
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.hardware.disk import read_rates
from trickletune.engine.hardware.integer_kernels import integer_kernel
from trickletune.engine.hardware.kernels import (
    by_onednn,
    faster_matmul,
    has_onednn,
    mean_seconds,
    median_seconds,
    one_thread,
)
from trickletune.engine.hardware.probes import TORCH_DTYPES
from trickletune.engine.hardware.process import refuse_hub_kernels
from trickletune.engine.hardware.rates import PACKING_TOKENS
from trickletune.engine.units import MIB

_TOKENS, _WIDTH, _RANK = 256, 1024, 16
_FRESH_MIB = 8
_SHARES_S = 4
_EMULATED_FLOP = 1e10  # a thread that is slower than this has no units for the format
_OPERATIONS_PER_BLOCK = 1500  # this many tiny operations take as long as Python needs for one block


def matmul_ceiling(device: str, dtype: str, total_s: float = 1.5) -> float:
    """Return the sustained FLOP a second of a square product that is large enough to be as fast as any."""
    heap.reuse_freed(True)  # or the library's own scratch memory would be new, and slow, each time

    def rate(size: int, seconds: float) -> float:
        a, b, out = (torch.randn(size, size).to(device, TORCH_DTYPES[dtype]) for _ in range(3))
        return 2 * size**3 / median_seconds(lambda: torch.mm(a, b, out=out), device, seconds)

    with one_thread():
        one_thread_rate = rate(128, 0.02)
    if (
        one_thread_rate < _EMULATED_FLOP and traits_of(device).is_cpu and dtype != "fp32"
    ):  # the large product would take minutes
        return max(one_thread_rate, rate(128, 0))
    return rate(1536 if traits_of(device).is_cpu else 4096, total_s)


def measure_rates(device: str, dtype: str, folder: str) -> dict[str, Any]:
    """Measure the fields of `Rates`. Training will use `dtype`, and will read from the drive that holds `folder`."""
    is_cpu, flop = traits_of(device).is_cpu, {}
    for name in TORCH_DTYPES:
        with suppress(RuntimeError, TypeError):  # a format that the device lacks
            thorough_s = 0.5 if is_cpu else 1.5  # the other formats are only shown, so they are timed briefly
            flop[name] = matmul_ceiling(device, name, thorough_s if name == dtype else 0.1)
    if is_cpu and has_onednn():
        x = torch.randn(1024, 1024)
        seconds = median_seconds(lambda: by_onednn(x, x.T), device, 0.2)
        flop["fp32"] = max(flop["fp32"], 2 * len(x) ** 3 / seconds)
    disk, cached = read_rates(Path(folder))
    tiny = torch.ones(4, device=device, requires_grad=True)
    return {
        "flop": dict.fromkeys(TORCH_DTYPES, min(flop.values())) | flop,
        "memory_bytes": _memory_rate(device),
        "dequantised": _dequantising_rate(device),
        "int8_gain": _int8_gain(device, TORCH_DTYPES[dtype]),
        "disk_bytes": disk,
        "load_bytes": cached if is_cpu else min(cached, _copy_rate(device)),
        "call_s": median_seconds(lambda: [tiny * tiny for _ in range(_OPERATIONS_PER_BLOCK)], device, 0.05),
        **(_cpu_shares(TORCH_DTYPES[dtype], flop[dtype]) if is_cpu else {}),
    }


def _cpu_shares(dtype: torch.dtype, ceiling: float) -> dict[str, float]:
    """Measure what share of the ceiling a real layer, LoRA's thin products and attention each reach.

    CPUs differ most in these: wider instructions speed up large products, and leave the rest behind.
    """
    x, weights = torch.randn(_TOKENS, _WIDTH, dtype=dtype), torch.randn(_WIDTH, _WIDTH, dtype=dtype).repeat(24, 1, 1)
    a, b = torch.randn(2, _RANK, _WIDTH, dtype=dtype)
    heads = torch.randn(1, _WIDTH // 64, _TOKENS, 64, dtype=dtype, requires_grad=True)
    matmul = by_onednn if dtype == torch.float32 and faster_matmul() == "onednn" else torch.mm

    def layers() -> None:
        for forward, back in zip(weights[::2], weights[1::2], strict=True):
            matmul(matmul(x, forward.T), back)

    def low_rank() -> None:
        for weight in weights:
            low, grad_low = x @ a.T, x @ b.T
            weight[:_TOKENS].addmm_(low, b, alpha=1e-6).addmm_(grad_low, a, alpha=1e-6)
            _ = x.T @ low, grad_low.T @ x

    def attention() -> None:
        torch.autograd.grad(scaled_dot_product_attention(heads, heads, heads, is_causal=True), heads, heads)

    def fresh() -> None:
        for _ in range(_FRESH_MIB):  # each mapping is too small for huge pages
            torch.frombuffer(mmap.mmap(-1, MIB, access=mmap.ACCESS_COPY), dtype=torch.float32).fill_(1)

    layers_s, low_rank_s, attention_s, fresh_s = mean_seconds([layers, low_rank, attention, fresh], _SHARES_S)
    # FLOP are counted as `planning.speed` counts them, so that the shares apply to its terms.
    layers_flop = 2 * weights.numel() * (_TOKENS + PACKING_TOKENS)
    low_rank_flop = 2 * 6 * len(weights) * x.numel() * _RANK  # there are six thin products for each layer
    attention_flop = (2 + 5) * x.numel() * _TOKENS  # two products forward and five back, each over half the keys
    return {
        "layer_share": layers_flop / layers_s / ceiling,
        "low_rank_share": low_rank_flop / low_rank_s / ceiling,
        "attention_share": attention_flop / attention_s / ceiling,
        "fresh_bytes": _FRESH_MIB * MIB / fresh_s,
    }


def _int8_gain(device: str, dtype: torch.dtype) -> float | None:
    """Return how many times faster a product is in int8 than in `dtype`, or None if the device has no use for int8."""
    kernel, is_cpu = integer_kernel(device), traits_of(device).is_cpu
    if kernel is None:
        return None
    tokens, width = (2 * _TOKENS, _WIDTH) if is_cpu else (4096, 4096)
    x, weight = (torch.randint(-63, 64, (rows, width), dtype=torch.int8, device=device) for rows in (tokens, width))
    float_x, float_weight, scales = x.to(dtype), weight.to(dtype).T, torch.ones(width, device=device)
    matmul = by_onednn if is_cpu and dtype == torch.float32 and faster_matmul() == "onednn" else torch.mm

    def gain() -> float:
        float_s = median_seconds(lambda: matmul(float_x, float_weight), device, 0.02)
        return float_s / median_seconds(lambda: kernel.product(x, weight, scales), device, 0.02)

    return statistics.median(gain() for _ in range(5))  # they take turns, so that a busy moment slows both


def _memory_rate(device: str) -> float:
    """Return the bytes a second of an elementwise product, over more tensors than any cache holds."""
    triples = cycle(torch.ones(4, 3, 4 * MIB, device=device))

    def multiply() -> None:
        a, b, out = next(triples)
        torch.mul(a, b, out=out)

    return 3 * 16 * MIB / median_seconds(multiply, device, 0.2)


def _dequantising_rate(device: str) -> float:
    """Return the number of NF4 weights that bitsandbytes dequantises in a second."""
    refuse_hub_kernels()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(1024 if traits_of(device).is_cpu else 8192, 2048, dtype=torch.bfloat16, device=device)
    packed, state = quantize_4bit(weights, quant_type="nf4", compress_statistics=True)
    return weights.numel() / median_seconds(lambda: dequantize_4bit(packed, state), device, 0.2)


def _copy_rate(device: str) -> float:
    """Return the bytes a second that are copied from RAM to a GPU."""
    source = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=traits_of(device).has_own_memory)
    into = torch.empty_like(source, device=device)
    return source.nbytes / median_seconds(lambda: into.copy_(source, non_blocking=True), device, 0.2)
