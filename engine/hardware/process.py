"""This process's own memory: reading it, and keeping it equal to what its tensors need."""

import contextlib
import ctypes
import logging
import os
import re
import sys
from pathlib import Path

import psutil

_M_MMAP_THRESHOLD = -3
_OWN_MAPPING_FROM_BYTES = 128 * 1024


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # getrusage would report the parent's peak if that was higher when it started us.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def prepare_for_torch() -> None:
    """Call once in a worker, before torch is imported."""
    # glibc keeps freed tensors in its heap, where they fragment and count against the budget. A fixed threshold gives
    # each tensor a mapping that is returned when it is freed, and huge pages make those mappings cheap to fill.
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_FROM_BYTES)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Below this share of its limit, MPS reserves memory a GiB at a time.
    os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "0.001")
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # bitsandbytes' fallbacks would start a compiler
    refuse_hub_kernels()


def refuse_hub_kernels() -> None:
    """transformers, and on some CPUs the mere import of bitsandbytes, would download kernels and run them."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    hide_package("kernels")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)


def hide_package(name: str) -> None:
    """Make a package look uninstalled to this process, unless it is already in use."""
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
