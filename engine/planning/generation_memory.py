"""The memory model's terms for generation, which has a KV cache and keeps no autograd graph.

`memory.py` adds them to the libraries, the weights and the adapter. The small whole numbers count tensors of that
width, and tests/planning/test_generation.py measures the real tensors of each family against them.
"""

import math
import os

from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.activations import Terms, total
from trickletune.engine.planning.layout import ATTENTION_CHUNK, Layout
from trickletune.engine.planning.shapes import DTYPE_BYTES, FP32_BYTES, Block
from trickletune.engine.planning.workload import Workload

PACKED_TILE_WEIGHTS = 2**22
"""The most weights that are packed as one piece."""
PACKING_THREADS = min(4, os.cpu_count() or 1)
_PACKED_BYTES = 2
_PACKED_INPUT_STEP, _PACKED_OUTPUT_STEP = 512, 32  # FBGEMM pads a matrix to whole blocks of this size
_CONVOLUTION_TAPS = 4  # linear attention remembers so many tokens for its short convolution
_RECURRENT_CHUNK = 64  # and pads its tokens to a multiple of this
_MASK_BYTES = 16  # for each query and key: an int64 distance, some booleans and the mask itself
_SAMPLING_BYTES = 48  # for each token of the vocabulary: copies of one row's scores, and their sorted order


def cache_terms(work: Workload, layout: Layout) -> Terms:
    """Count what generation remembers of the tokens so far. Every row has room for the longest prompt and its reply."""
    shape, rows, itemsize = work.shape, work.rows(layout), DTYPE_BYTES[layout.dtype]

    def recurrent_bytes(block: Block) -> int:
        convolved = block.attention[0][1] * _CONVOLUTION_TAPS * itemsize
        return block.recurrent_state * FP32_BYTES + convolved if block.recurrent_state else 0

    keys = rows * work.buckets.attention(work.longest_sequence) * shape.sum_over_blocks(lambda block: block.kv_width)
    return {
        "KV cache": 2 * keys * itemsize,
        "linear attention's states": rows * shape.sum_over_blocks(recurrent_bytes),
    }


def packed_weight_terms(work: Workload, layout: Layout) -> Terms:
    """Count what the resident weights take beyond their stored size, once they are packed."""
    shape, sizes = work.shape, work.sizes
    block = shape.max_over_blocks(lambda block: sum(_packed_bytes(*linear) for linear in block.linears()))
    head = _packed_bytes(shape.hidden, shape.vocab) if layout.head_resident else 0
    return {"growth of packed weights": layout.resident * max(0, block - sizes.unit) + max(0, head - sizes.head)}


def _packed_bytes(inputs: int, outputs: int) -> int:
    return _round_up(inputs, _PACKED_INPUT_STEP) * _round_up(outputs, _PACKED_OUTPUT_STEP) * _PACKED_BYTES


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def generation_activation_terms(work: Workload, layout: Layout, target: Target) -> Terms:
    """Return the temporaries of a block, of the embedding, of the logits or of packing: whichever are largest."""
    shape, held = work.shape, _between_blocks(work, layout)
    alternatives = [held | _block_at_work(work, block, layout, target) for block, _ in shape.distinct_blocks]
    per_layer_values = work.micro_batch_tokens(layout) * shape.per_layer_width
    alternatives.append(held | {"per-layer embedding temporaries": 6 * per_layer_values * FP32_BYTES})
    alternatives.append(_logits(work, layout))
    if layout.packed:
        largest = max(shape.max_over_blocks(lambda block: block.largest_linear_weights), shape.head_weights)
        tile_bytes = min(PACKED_TILE_WEIGHTS, largest) * (FP32_BYTES + _PACKED_BYTES)
        alternatives.append({"tiles that are being packed": PACKING_THREADS * tile_bytes})
    return max(alternatives, key=total)


def _between_blocks(work: Workload, layout: Layout) -> Terms:
    """Count what every token of the pass carries from one block to the next."""
    shape, tokens, itemsize = work.shape, work.pass_tokens(layout), DTYPE_BYTES[layout.dtype]
    return {
        "hidden states": tokens * shape.hidden * itemsize,
        "rotary tables": tokens * 4 * shape.head_dim * itemsize,
        "per-layer inputs and shared keys": tokens * (shape.per_layer_width + shape.shared_kv_width) * itemsize,
        "masks of the decoding rows": 2 * work.rows(layout) * work.buckets.attention(work.longest_sequence) * itemsize,
    }


def _block_at_work(work: Workload, block: Block, layout: Layout, target: Target) -> Terms:
    """Count one micro-batch's way through a block. Attention's tensors are freed before the MLP makes its own."""
    hidden, tokens, itemsize = work.shape.hidden, work.micro_batch_tokens(layout), DTYPE_BYTES[layout.dtype]
    projected = sum(outputs for _, outputs in block.attention[:-1])
    attention = tokens * (projected + 2 * block.q_width) * itemsize
    rotary_or_norm = tokens * 3 * block.q_width * FP32_BYTES
    family = work.shape.family
    mlp_tensors = 4 if family.gated_mlp and not family.fused_gate_up else 5
    candidates = {
        "norm temporaries": tokens * 3 * hidden * FP32_BYTES,
        "attention": attention + max(rotary_or_norm, _attention_temporaries(work, block, layout, target)),
        "MLP": tokens * mlp_tensors * block.intermediate * itemsize,
    }
    if block.experts:  # at worst, every token chooses the same expert
        routing = (2 * block.experts + 10 * block.active_experts) * FP32_BYTES
        candidates["one expert's tensors"] = tokens * ((4 * block.expert_width + 4 * hidden) * itemsize + routing)
    largest = max(candidates, key=lambda name: candidates[name])
    return {"residual and normed states": tokens * 3 * hidden * itemsize, largest: candidates[largest]}


def _attention_temporaries(work: Workload, block: Block, layout: Layout, target: Target) -> int:
    """Return the temporary bytes of one call: a chunk of one prompt's queries, or one query of every row."""
    sequence, rows = work.longest_sequence, work.rows(layout)
    tokens = min(sequence, work.micro_batch_tokens(layout))
    if block.recurrent_state:
        per_token = 14 * block.q_width + 3 * block.attention[0][1] + 4 * block.heads * _RECURRENT_CHUNK
        return (_round_up(tokens, _RECURRENT_CHUNK) * per_token + 4 * block.recurrent_state) * FP32_BYTES
    keys, queries = work.buckets.attention(sequence), work.buckets.attention(min(ATTENTION_CHUNK, tokens))
    group = block.q_width // block.kv_width
    size = max(queries * (_MASK_BYTES + group * DTYPE_BYTES[layout.dtype]), rows * _MASK_BYTES) * keys
    if work.shape.soft_capped or not target.fused_attention:  # the scores, their softmax, and fp32 copies of the keys
        size += (3 * max(queries, rows) * block.heads + rows * block.kv_width) * keys * FP32_BYTES
    return size


def logits_bytes(work: Workload, layout: Layout) -> int:
    return work.buckets.tokens(work.rows(layout)) * work.shape.vocab * FP32_BYTES


def _logits(work: Workload, layout: Layout) -> Terms:
    """Count every row's logits, which exist twice while their tiles are joined, and the sampling of one row."""
    shape, rows = work.shape, work.buckets.tokens(work.rows(layout))
    return {
        "last hidden states": rows * 6 * shape.hidden * FP32_BYTES,
        "logits": 2 * logits_bytes(work, layout),
        "sampling": shape.vocab * _SAMPLING_BYTES,
    }
