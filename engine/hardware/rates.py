"""Defines a device's rates: how fast it does each kind of work that an update is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Phase = Literal["train", "evaluate", "generate"]
"""A kind of work with its own peak of memory and its own speed."""

DTYPES = ("fp32", "bf16", "fp16")
PACKING_TOKENS = 40
"""A CPU's matrix product first packs the weights, which takes as long as multiplying this many tokens."""


@dataclass(frozen=True, kw_only=True)
class Rates:
    """A device's speed at each kind of operation. Every count of work is for one second."""

    flop: Mapping[str, float]
    """Floating-point operations in a large matrix product, by number format."""
    memory_bytes: float
    """Bytes read or written by elementwise operations."""
    dequantised: float
    """The number of 4-bit weights that are dequantised."""
    disk_bytes: float
    """Bytes read from the disk itself."""
    load_bytes: float
    """Bytes brought from the page cache: mapped on a CPU, or copied to a GPU."""
    call_s: float
    """The seconds that Python itself takes to send one micro-batch through one block."""
    layer_share: float = 1.0
    """The share of `flop` that is reached in products of a real layer's shape, whose weights are in no cache."""
    attention_share: float = 0.5
    """The share of `flop` that attention reaches."""
    low_rank_share: float = 0.5
    """The share of `flop` that LoRA's thin products reach."""
    fresh_bytes: float = 5e9
    """Bytes of memory that are new to the process, whose pages the system must fault in and clear."""
    int8_gain: float | None = None
    """How many times faster a layer's product is in int8 than in the best float format, or None if unknown."""
    source: Literal["typical", "data sheet", "speed test", "earlier runs"] = "typical"
    correction: float = 1.0
    """How much longer real training took than the time model gives for these rates, whatever the method."""
    corrections: Mapping[str, float] = field(default_factory=dict)
    """That factor for each kind of work that has been timed here, by `kind_of_work`."""

    def correction_for(self, work: str) -> float:
        """Return the factor for the time of this kind of work. An untimed method borrows from the others."""
        return self.corrections.get(work, self.correction if is_training(work) else 1.0)


def kind_of_work(phase: Phase, method: str, gguf: bool = False, int8: bool = False) -> str:
    """Return the name under which a speed correction is kept, such as "train qlora" or "generate lora gguf".

    A run in int8 streams its own copy of the weights, so it does not matter what that was made from.
    """
    return f"{phase} int8" if int8 else f"{phase} {method}{' gguf' if gguf else ''}"


def is_training(work: str) -> bool:
    return work.startswith("train ")


def _typical(flop: float, **others: Any) -> Rates:
    return Rates(flop=dict.fromkeys(DTYPES, flop), call_s=1e-3, **others)


# Choosing a layout needs only the proportions. These are a laptop's, a mid-range GPU's and a Mac's.
TYPICAL = {
    "cpu": _typical(2e11, memory_bytes=3e10, dequantised=5e8, disk_bytes=1e9, load_bytes=1e10),
    "cuda": _typical(2.5e13, memory_bytes=3e11, dequantised=1e11, disk_bytes=1e9, load_bytes=6e9),
    "mps": _typical(3e12, memory_bytes=8e10, dequantised=3e9, disk_bytes=2e9, load_bytes=6e9),
}
