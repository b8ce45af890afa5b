"""Defines the layout: how a run spends its memory. The planner chooses one, and the engine obeys it.

An *update* is one optimizer step. It is made of *passes*, each of which goes forward and back through the weights once.
A pass is made of *micro-batches*, and each block takes all of them before the next block is loaded.

Apart from `dtype` and `optimizer`, no choice here changes a result by more than rounding.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Offload = Literal["device", "host", "disk"]

ATTENTION_CHUNK = 256
"""The number of queries that attention takes at a time where it has no fused kernel."""
LOSS_TOKENS = 512
"""The number of tokens in one tile of logits."""
STAGING_BYTES = 32 * 2**20
"""The size of each of the two pinned buffers through which weights reach a GPU."""
BUCKET_BYTES = 8 * 2**20
"""The bytes of gradients or weights that data-parallel ranks exchange at a time."""
_MAX_HEAD_TILE_ROWS = 4096


class PassSize(NamedTuple):
    """The size of a pass that really ran, from which the autotuner predicts what its peak should have been."""

    tokens: int
    micro_tokens: int
    no_recompute: int


class EarlierSizes(NamedTuple):
    """The fields of a layout that decide the order of floating-point sums. A resumed run keeps them, if they fit."""

    pass_tokens: int
    micro_tokens: int
    rows: int = 1
    """It matters only to a run that generates replies."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One way to run a workload. A run records these fields in its events."""

    dtype: str = "fp32"
    """The number format of the arithmetic and of the activations."""
    resident: int = 0
    """The number of blocks whose weights stay in memory. The rest are streamed: loaded for each use, and freed."""
    head_resident: bool = False
    """The output head stays in memory too, instead of being streamed a tile at a time."""
    prefetch: int = 1
    """The number of streamed blocks that are loaded while another is at work."""
    no_recompute: int = 0
    """The number of last blocks that keep their autograd graph in a full pass, and so skip recomputation."""
    micro_tokens: int = 1024
    """The most tokens in a micro-batch. An example that is longer still goes whole."""
    pass_tokens: int = 8192
    """The most tokens in a pass. A larger update takes several passes, and accumulates their gradients."""
    rows: int = 64
    """In generation, the most replies that grow at once. Each has a row of the KV cache, and the others wait."""
    offload: Offload = "device"
    """Where the input of each recomputed block waits for the backward pass."""
    tile_weights: int = 2**22
    """The number of weights of a matrix that are dequantised, or converted to `dtype`, at a time."""
    direct: bool = False
    """On a CPU, streamed blocks are read past the page cache instead of being memory-mapped."""
    reuse: bool = False
    """On a CPU, the heap keeps the memory of freed tensors, which saves the page faults of getting it again."""
    matmul: str = "blas"
    """The library for a CPU's fp32 products: blas or onednn."""
    packed: bool = False
    """In generation on a CPU, resident weights are packed for FBGEMM's fp32 products once a few passes have run."""
    share_prefixes: bool = True
    """Examples in a micro-batch that start with the same tokens compute them once."""
    optimizer: str = "adamw"
    optimizer_on: str = "device"
    """Where the optimizer keeps its state and takes its step: device or host."""

    def head_tile_rows(self, hidden: int) -> int:
        """Return how many rows of the (vocab, hidden) head are used at a time."""
        return max(1, min(_MAX_HEAD_TILE_ROWS, self.tile_weights // hidden))

    def no_recompute_in_pass(self, tokens: int, blocks: int) -> int:
        """Return how many blocks skip recomputation in a pass. A shorter pass fits more into the same memory."""
        return min(blocks, max(self.no_recompute, self.no_recompute * self.pass_tokens // tokens))
