"""The one memory model: the bytes of every tensor that exists at a run's peak.

It serves the estimate, the refusal and the choice of layout. Each term names tensors in `engine.streaming`, and the
tests weigh the real ones against it.
"""

from dataclasses import dataclass

from engine.files import MIB
from engine.hardware.target import Target
from engine.planning.layout import ATTENTION_CHUNK, LOSS_TOKENS, STAGING_BYTES, Layout
from engine.planning.shapes import DTYPE_BYTES, NF4_BYTES, ModelShape

_FP32 = 4
_GPU_WORKSPACE = 96 * MIB  # cuBLAS and the attention kernels
_HEAP_PER_BLOCK = MIB // 2  # modules, and autograd's nodes and small tensors
_MORE_KERNELS = 32 * MIB  # oneDNN's, compiled for each length, up to the limit that a worker sets
_HEAP_PER_EXAMPLE = 128  # the token store's index, the split and an epoch's order
# A share of the tensors' bytes: a caching allocator's rounding and splitting on a GPU, page rounding on a CPU.
_MARGIN = {"cpu": 0.03, "cuda": 0.15, "mps": 0.15}
_FRAGMENTED = 0.04  # of the activations, in a heap that reuses freed memory
_HUGE_PAGES = 16 * MIB


@dataclass(frozen=True, kw_only=True)
class Usual:
    examples: int
    length: float
    shared: float = 0
    """Tokens at the start of each example that the others have too."""
    supervised: float = 0.7
    """The share of tokens that the loss covers."""

    @property
    def tokens(self) -> float:
        return self.examples * self.length


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is to be trained, in the terms that memory depends on."""

    shape: ModelShape
    adapter_weights: int
    rank: int
    dropout: bool
    block_bytes: int
    """The largest block, as stored."""
    head_bytes: int
    quantised: bool
    longest: int
    """Tokens in the longest example."""
    update_tokens: int
    """Tokens in the largest update that the run can meet."""
    examples: int = 0
    varied: bool = True
    """The examples differ in length, as all but windows of plain text do."""
    usual: Usual | None = None
    """An ordinary update, for its time; unless given, the largest."""
    reply_tokens: int = 0
    """Above zero when generating rather than training: no gradients, but a cache of keys and values."""


def stored_bytes(shape: ModelShape, quantised: bool, quantised_head: bool) -> tuple[int, int]:
    """One block and the head, as config.json implies they are stored."""
    block = shape.block_weights * (NF4_BYTES if quantised else shape.stored_bytes)
    head = shape.vocab * shape.hidden * (NF4_BYTES if quantised_head else shape.stored_bytes)
    return int(block), int(head)


def device_parts(work: Workload, layout: Layout, target: Target) -> dict[str, int]:
    """Bytes by purpose, at the peak, in the memory that the budget bounds."""
    parts = {"weights": _weights(work, layout, target), "adapter": _FP32 * work.adapter_weights}
    if work.reply_tokens:
        shape = work.shape
        cached = work.update_tokens + work.examples * work.reply_tokens
        parts["cache"] = (shape.layers + 1) * cached * 2 * shape.kv_width * DTYPE_BYTES[layout.dtype]
    else:
        copies = 2 * _FP32 * work.adapter_weights * (layout.optimizer_on == "host")
        away = layout.optimizer_on == "host" and target.kind == "cuda"
        parts["gradients"] = _FP32 * work.adapter_weights
        parts["optimizer"] = 0 if away else _optimizer(work, layout) + copies
        parts["block inputs"] = _stash(work, layout) if layout.stash == "device" else 0
    parts["activations"] = _activations(work, layout, target)
    parts["margin"] = int(sum(parts.values()) * _MARGIN[target.kind])
    if layout.reuse:
        parts["margin"] += _between_products(work, layout, target) + int(parts["activations"] * _FRAGMENTED)
    if target.kind == "cuda":
        return {"libraries": _GPU_WORKSPACE, **parts}
    heap = work.shape.layers * _HEAP_PER_BLOCK + work.examples * _HEAP_PER_EXAMPLE + work.varied * _MORE_KERNELS
    return {"libraries": target.library_bytes + heap, **parts}


def peak_bytes(work: Workload, layout: Layout, target: Target) -> int:
    return sum(device_parts(work, layout, target).values())


def heap_ceiling(work: Workload, layout: Layout, target: Target) -> int | None:
    """The size, without the streamed blocks' mappings, above which the heap must be trimmed to stay within the peak."""
    if not layout.reuse:
        return None
    mapped = 0 if layout.direct else _streamed(work, layout, target)
    return peak_bytes(work, layout, target) - mapped - _between_products(work, layout, target)


def _between_products(work: Workload, layout: Layout, target: Target) -> int:
    """The most that is allocated between two looks at the heap: the MLP's gradients, or attention and its rotation."""
    shape = work.shape
    per_token = max(4 * shape.intermediate, 8 * (shape.q_width + shape.kv_width), 10 * shape.hidden)
    tile = min(layout.tile_weights, shape.block_weights) * work.quantised * 2 * _FP32
    attention = 2 * _written_out_attention(work, target)
    return _micro_tokens(work, layout) * per_token * _FP32 + attention + tile + _HUGE_PAGES


def host_bytes(work: Workload, layout: Layout, target: Target) -> int:
    """RAM that a run on a card needs as well."""
    size = target.library_bytes + 2 * STAGING_BYTES + _FP32 * work.adapter_weights  # the last, to save the adapter
    if layout.optimizer_on == "host":
        size += 2 * _FP32 * work.adapter_weights + _optimizer(work, layout)
    return size + (_stash(work, layout) if layout.stash == "host" else 0)


def scratch_bytes(work: Workload, layout: Layout) -> int:
    return _stash(work, layout) if layout.stash == "disk" else 0


def _streamed(work: Workload, layout: Layout, target: Target) -> int:
    shape = work.shape
    head_tile = min(work.head_bytes, work.head_bytes * layout.head_tile_rows(shape.hidden) // shape.vocab)
    streamed = max(work.block_bytes * (layout.resident < shape.layers), head_tile * (not layout.head_resident))
    slots = 1 + layout.ahead + (target.kind == "mps")  # on MPS a block is both mapped and copied for a moment
    return slots * streamed


def _weights(work: Workload, layout: Layout, target: Target) -> int:
    shape = work.shape
    largest = max(*(inputs * outputs for inputs, outputs in shape.linears()), shape.vocab * shape.hidden)
    # bitsandbytes dequantises into a tensor of its own; on MPS it has no kernel, and goes through int32 and fp32.
    dequantising = work.quantised * (shape.stored_bytes + 3 * _FP32 * (target.kind == "mps"))
    decoded = min(layout.tile_weights, largest) * (DTYPE_BYTES[layout.dtype] + dequantising)
    norms_and_biases = shape.layers * shape.family.block_norms * shape.hidden * _FP32
    pinned = layout.resident * work.block_bytes + work.head_bytes * layout.head_resident
    return pinned + _streamed(work, layout, target) + decoded + norms_and_biases


def _optimizer(work: Workload, layout: Layout) -> int:
    moment = _FP32 if layout.optimizer == "adamw" else 1 + _FP32 / 256
    return int(2 * moment * work.adapter_weights)


def _pass_tokens(work: Workload, layout: Layout) -> int:
    limit = work.update_tokens if work.reply_tokens else layout.pass_tokens  # prompts all share one pass
    return max(work.longest, min(limit, work.update_tokens))


def _micro_tokens(work: Workload, layout: Layout) -> int:
    return max(work.longest, min(layout.micro_tokens, _pass_tokens(work, layout)))


def _stash(work: Workload, layout: Layout) -> int:
    recomputed = work.shape.layers - layout.kept
    return recomputed * _pass_tokens(work, layout) * work.shape.hidden * DTYPE_BYTES[layout.dtype]


def saved_per_token(work: Workload, dtype: str, target: Target) -> int:
    """What autograd holds for one token in one block, from its forward pass until its backward pass."""
    shape, family, item = work.shape, work.shape.family, DTYPE_BYTES[dtype]
    norms = family.block_norms * shape.hidden + family.qk_norm * (shape.q_width + shape.kv_width)  # always in fp32
    linear_inputs = 2 * shape.hidden + shape.q_width + shape.intermediate * (not family.gated)
    attention = 4 * shape.q_width  # queries, repeated keys and values, output
    if target.kind == "cpu" and not _written_out_attention(work, target):
        attention = shape.q_width + 2 * shape.kv_width  # nothing is repeated, and the output is the next layer's input
    if family.fused_qkv:
        attention += shape.q_width + 2 * shape.kv_width  # a view keeps the whole projection alive
    mlp = (3 if family.gated else 4) * shape.intermediate  # gate, its activation and up; or GELU's steps
    low_rank = len(shape.linears()) * work.rank
    masks = sum(inputs for inputs, _ in shape.linears()) * work.dropout
    statistics = family.block_norms * 2 + shape.heads * (1 + 2 * family.qk_norm)
    return _FP32 * (norms + statistics) + item * (linear_inputs + attention + mlp + low_rank) + masks


def _activations(work: Workload, layout: Layout, target: Target) -> int:
    shape, item = work.shape, DTYPE_BYTES[layout.dtype]
    tokens = _pass_tokens(work, layout)
    micro = _micro_tokens(work, layout)
    saved = saved_per_token(work, layout.dtype, target)

    flowing = tokens * (shape.hidden + 4 * shape.head_dim) * item  # hidden states or their gradient; rotary tables
    kept = layout.kept * tokens * (saved + shape.hidden * item)
    kept += bool(layout.kept) * (tokens - micro) * (shape.hidden + shape.q_width + shape.intermediate) * item
    # Backward peaks in the MLP, where gradients as wide as it appear before the saved tensors go; or in attention,
    # by when the MLP's three saved tensors have gone. The last block also copies out its supervised rows.
    wide = micro * shape.intermediate * item
    extras = work.dropout + shape.family.fused_gate + (layout.matmul == "onednn")
    peak = max((5 + extras) * wide, _written_out_attention(work, target) - 3 * wide)
    block = (
        micro
        * (4 * shape.hidden * _FP32 + (shape.hidden + shape.q_width) * item + saved * (layout.kept < shape.layers))
        + peak
    )
    # The loss holds normed states, the target rows of the head, the gradient, and a few tiles of logits.
    logits = min(LOSS_TOKENS, tokens) * (4 * min(shape.vocab, layout.head_tile_rows(shape.hidden)) + 2 * shape.hidden)
    loss = tokens * shape.hidden * (2 * item + _FP32) + _FP32 * max(logits, 6 * micro * shape.hidden)
    saving = _FP32 * work.adapter_weights * (target.kind == "mps")  # the adapter's copy on its way to disk
    return max(flowing + kept + max(block, loss), saving)


def _written_out_attention(work: Workload, target: Target) -> int:
    shape = work.shape
    keys = work.longest
    if target.fused_attention and not shape.soft_capped:
        if shape.sliding_window is None or work.longest <= shape.sliding_window:
            return 0
        keys = min(keys, shape.sliding_window + ATTENTION_CHUNK)
    scores = shape.heads * min(ATTENTION_CHUNK, work.longest) * keys
    return _FP32 * (5 * scores + 4 * work.longest * shape.q_width)
