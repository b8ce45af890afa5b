"""Measures this process's memory, and sets up its libraries so that they hold little beyond the tensors."""

import logging
import mmap
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from trickletune.engine.hardware import heap
from trickletune.engine.hardware.computer import torch_build
from trickletune.engine.units import GIB

_OPEN_FILES = 10_240  # the most that macOS grants
_MPS_HEAP_BYTES = GIB
_MOST_LIBRARY_BYTES = GIB  # on a Mac, the libraries and the compiled graphs come out of the same budget
_LOWEST_MPS_WATERMARK = 0.001  # 0 would turn the watermark off


def resident_bytes() -> int:
    return resident_and_mapped()[0]


def resident_and_mapped() -> tuple[int, int]:
    """Return the resident bytes and, on Linux, how many are pages of files. An update calls this very often."""
    if sys.platform != "linux":
        return psutil.Process().memory_info().rss, 0
    _, resident, mapped = os.pread(_statm(os.getpid()), 128, 0).split()[:3]
    return int(resident) * mmap.PAGESIZE, int(mapped) * mmap.PAGESIZE


@cache
def _statm(pid: int) -> int:
    """Keep /proc/PID/statm open. The cache is keyed by the id so that a forked process opens its own."""
    return os.open(f"/proc/{pid}/statm", os.O_RDONLY)


def peak_resident_bytes() -> int:
    """Return the most memory that this process has had resident since it started."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # getrusage would report the parent's peak if that was higher when it started us.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def under_windows() -> bool:
    """Return whether this is Windows or WSL, whose driver spills a full GPU's memory into RAM instead of failing."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def has_expandable_segments() -> bool:
    """Return whether CUDA's allocator can grow its segments here, which limits fragmentation."""
    jetson = Path("/etc/nv_tegra_release").exists()
    return torch_build() == "cuda" and not under_windows() and not jetson


def prepare_for_torch() -> None:
    """Set up the allocators and the libraries' caches. A worker calls this once, before it imports torch."""
    heap.reuse_freed(False)
    _allow_open_files()
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys() and has_expandable_segments():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    set_mps_watermark(psutil.virtual_memory().available)  # unless the caller, who knows its budget, has done so
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # bitsandbytes' fallbacks would start a compiler
    # oneDNN compiles a kernel for each shape that it meets, and two caches would keep over 400 MiB of them.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    refuse_hub_kernels()


def set_mps_watermark(budget: int) -> None:
    """Put the low watermark of torch's MPS allocator one heap below the tensors' budget. The first call decides.

    Below the watermark, the allocator reserves heaps of 1 GiB, which must not carry it past the budget. Above it, it
    reserves only what is asked for, but sends the GPU each operation on its own, which is slow. torch reads the
    watermark once, before it first uses the GPU, as a share of Metal's recommended working set. Only torch can ask for
    that size, so the share is taken of all the RAM, which errs on the low side.
    """
    if sys.platform != "darwin":
        return
    ratio = max((budget - _MOST_LIBRARY_BYTES - _MPS_HEAP_BYTES) / psutil.virtual_memory().total, _LOWEST_MPS_WATERMARK)
    with suppress(KeyError, ValueError):  # torch refuses to start if the user's high watermark is the lower one
        ratio = min(ratio, float(os.environ["PYTORCH_MPS_HIGH_WATERMARK_RATIO"]) or ratio)  # 0 means that there is none
    os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", str(min(ratio, 1.0)))


def _allow_open_files() -> None:
    """Raise the limit on open files. Each mapped tensor holds a descriptor, and a Mac starts with 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def refuse_hub_kernels() -> None:
    """Stop transformers, and on some CPUs the mere import of bitsandbytes, from downloading and running kernels."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    hide_package("kernels")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)


def hide_package(name: str) -> None:
    """Make a package look uninstalled to this process, unless it is already in use."""
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
