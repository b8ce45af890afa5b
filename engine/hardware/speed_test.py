"""Measures a device's `Rates`, in a few seconds. Run as a task, never in the app's process."""

import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from engine.files import MIB, require_space, sync
from engine.hardware import heap
from engine.hardware.disk import open_uncached
from engine.hardware.probes import TORCH_DTYPES
from engine.hardware.process import refuse_hub_kernels

_FILE_BYTES = 128 * MIB
_PIECE_BYTES = 8 * MIB
_OPERATIONS_A_BLOCK = 400  # as many tiny operations take as long as Python does over a block


def median_seconds(work: Callable[[], object], device: str, total_s: float) -> float:
    """Of as many tries as the time allows, and at least three."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < total_s:
        started = time.perf_counter()
        work()
        if device != "cpu":
            torch.accelerator.synchronize(torch.device(device))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def matmul_ceiling(device: str, dtype: str, total_s: float = 1.5) -> float:
    """FLOP a second, sustained, of a square product that is large enough to be as fast as any."""
    heap.reuse_freed(True)  # or the library's own scratch memory would be new, and slow, each time
    for size in (128, 1536 if device == "cpu" else 4096):
        a, b, out = (torch.randn(size, size).to(device, TORCH_DTYPES[dtype]) for _ in range(3))
        rate = 2 * size**3 / median_seconds(lambda: torch.mm(a, b, out=out), device, total_s * (size > 128))  # noqa: B023
        if rate < 1e10 and device == "cpu" and dtype != "fp32":  # emulated, and the large one would take minutes
            break
    return rate


def measure_rates(device: str, dtype: str, folder: str) -> dict[str, Any]:
    """`dtype` is the one that training will use, and `folder` is on the drive that it will read."""
    flop = {}
    for name in TORCH_DTYPES:
        with suppress(RuntimeError, TypeError):  # a format that the device lacks
            flop[name] = matmul_ceiling(device, name, 1.5 if name == dtype else 0.1)
    if device == "cpu" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        x = torch.randn(1024, 1024)
        seconds = median_seconds(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""), device, 0.2)
        flop["fp32"] = max(flop["fp32"], 2 * len(x) ** 3 / seconds)
    disk, cached = _read_rates(Path(folder))
    tiny = torch.ones(4, device=device, requires_grad=True)
    return {
        "flop": dict.fromkeys(TORCH_DTYPES, min(flop.values())) | flop,
        "memory_bytes": _memory_rate(device),
        "dequantised": _dequantising_rate(device),
        "disk_bytes": disk,
        "load_bytes": cached if device == "cpu" else min(cached, _copy_rate(device)),
        "call_s": median_seconds(lambda: [tiny * tiny for _ in range(_OPERATIONS_A_BLOCK)], device, 0.05),
    }


def _memory_rate(device: str) -> float:
    """Over more tensors than any cache holds."""
    triples = cycle(torch.ones(4, 3, 4 * MIB, device=device))

    def multiply() -> None:
        a, b, out = next(triples)
        torch.mul(a, b, out=out)

    return 3 * 16 * MIB / median_seconds(multiply, device, 0.2)


def _dequantising_rate(device: str) -> float:
    refuse_hub_kernels()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(1024 if device == "cpu" else 8192, 2048, dtype=torch.bfloat16, device=device)
    packed, state = quantize_4bit(weights, quant_type="nf4", compress_statistics=True)
    return weights.numel() / median_seconds(lambda: dequantize_4bit(packed, state), device, 0.2)


def _copy_rate(device: str) -> float:
    source = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=device.startswith("cuda"))
    into = torch.empty_like(source, device=device)
    return source.nbytes / median_seconds(lambda: into.copy_(source, non_blocking=True), device, 0.2)


def _read_rates(folder: Path) -> tuple[float, float]:
    """Bytes a second from the disk itself, and from the page cache."""
    require_space(folder, 2 * _FILE_BYTES, "The speed test")
    with tempfile.TemporaryDirectory(dir=folder) as scratch, mmap.mmap(-1, _PIECE_BYTES) as buffer:
        path, piece = Path(scratch) / "noise", os.urandom(_PIECE_BYTES)  # which no drive can compress
        with path.open("wb") as file:
            file.writelines([piece] * (_FILE_BYTES // _PIECE_BYTES))
        sync(path)

        def read(cached: bool) -> float:
            started = time.perf_counter()
            with path.open("rb", buffering=0) if cached else open_uncached(path) as source:
                while source.readinto(buffer):
                    pass
            return _FILE_BYTES / (time.perf_counter() - started)

        return read(cached=False), read(cached=True)
