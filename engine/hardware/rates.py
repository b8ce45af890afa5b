"""How fast a device does the few kinds of work that an update is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

DTYPES = ("fp32", "bf16", "fp16")
PACKING_TOKENS = 40
"""A CPU's product first rearranges the weights, which takes as long as so many tokens."""


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Counts of work are for one second."""

    flop: Mapping[str, float]
    """Of a large matrix product, by number format."""
    memory_bytes: float
    """Read or written by elementwise operations."""
    dequantised: float
    """4-bit weights."""
    disk_bytes: float
    """Read from the disk itself."""
    load_bytes: float
    """Brought from the page cache: mapped on a CPU, copied to a GPU."""
    call_s: float
    """Python's own time for one micro-batch to cross one block."""
    layer_share: float = 1.0
    """Of `flop`, in products of a real layer's shape, whose weights are in no cache."""
    attention_share: float = 0.5
    low_rank_share: float = 0.5
    """The same for attention, and for LoRA's thin products."""
    fresh_bytes: float = 5e9
    """Of memory that is new to the process, which the system must first clear."""
    source: Literal["typical", "data sheet", "speed test", "earlier runs"] = "typical"
    correction: float = 1.0
    """How much longer real updates took than the time model gives for these rates."""


def _typical(flop: float, **others: Any) -> Rates:
    return Rates(flop=dict.fromkeys(DTYPES, flop), call_s=1e-3, **others)


# Choosing a layout needs only the proportions. These are a laptop's, a mid-range card's and a Mac's.
TYPICAL = {
    "cpu": _typical(2e11, memory_bytes=3e10, dequantised=5e8, disk_bytes=1e9, load_bytes=1e10),
    "cuda": _typical(2.5e13, memory_bytes=3e11, dequantised=1e11, disk_bytes=1e9, load_bytes=6e9),
    "mps": _typical(3e12, memory_bytes=8e10, dequantised=3e9, disk_bytes=2e9, load_bytes=6e9),
}
