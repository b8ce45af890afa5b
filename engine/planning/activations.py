"""The memory model's count of activations: the tensors that exist only while a pass is at work.

Some are held through the whole pass. On top of those come the temporaries of whichever moment needs most: one block's
backward pass, the loss, or the embedding. Every function returns bytes, or named terms in bytes that add up.

The small whole numbers count tensors of that width in transformers' blocks and in `engine.streaming`.
tests/planning/test_memory.py measures the real tensors of each family against them.
"""

import math

from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.layout import ATTENTION_CHUNK, LOSS_TOKENS, Layout
from trickletune.engine.planning.shapes import DTYPE_BYTES, FP32_BYTES, Block
from trickletune.engine.planning.workload import Workload
from trickletune.engine.weights import int8_format

Terms = dict[str, int]
"""Bytes by name. The terms exist at the same moment, so they add up."""

_RECURRENT_CHUNK = 64  # transformers' linear attention pads an example to a multiple of this many tokens


def total(terms: Terms) -> int:
    return sum(terms.values())


def activation_terms(work: Workload, layout: Layout, target: Target, keeps_graphs: bool = True) -> Terms:
    """Return the activations at the peak of the largest pass. Evaluation keeps no autograd graph of any block."""
    held = _between_blocks(work, layout)
    if keeps_graphs and layout.no_recompute:
        held |= _blocks_that_skip_recomputation(work, layout, target)
    recomputes = keeps_graphs and layout.no_recompute < work.shape.layers
    alternatives = [_block_at_work(work, block, layout, target, recomputes) for block, _ in work.shape.distinct_blocks]
    alternatives += [_loss(work, layout), _embedding(work, layout)]
    return held | max(alternatives, key=total)


def _between_blocks(work: Workload, layout: Layout) -> Terms:
    """Count what every token of the pass carries from one block to the next, on the way forward and back."""
    shape, tokens, itemsize = work.shape, work.pass_tokens(layout), DTYPE_BYTES[layout.dtype]
    terms = {
        "hidden states or their gradient": tokens * shape.hidden * itemsize,
        "rotary tables": tokens * 4 * shape.head_dim * itemsize,
    }
    if shape.per_layer_width:
        terms["per-layer inputs"] = tokens * shape.per_layer_width * itemsize
    if shape.shared_kv_width:
        terms["shared keys and values with their gradients"] = tokens * 2 * shape.shared_kv_width * itemsize
    if work.trains_rows:
        per_token = 3 * shape.hidden * itemsize + 4 * shape.per_layer_width * FP32_BYTES
        terms["graph of the trained embeddings"] = tokens * per_token
    return terms


def _blocks_that_skip_recomputation(work: Workload, layout: Layout, target: Target) -> Terms:
    """Count the graphs that the last blocks keep for the whole pass, from forward until backward."""
    shape, tokens, itemsize = work.shape, work.pass_tokens(layout), DTYPE_BYTES[layout.dtype]
    # A shorter pass keeps the graphs of more blocks, so count the largest blocks, wherever they are in the model.
    sizes: list[int] = []
    for block, count in shape.distinct_blocks:
        sizes += [saved_per_token(work, block, layout.dtype, target)] * count
    largest = sorted(sizes, reverse=True)[: layout.no_recompute]
    # The last block copies out its supervised rows. `_block_at_work` counts those of the current micro-batch.
    last, other_tokens = shape.blocks[-1], tokens - work.micro_batch_tokens(layout)
    # A block's output is the next one's input, which a fused norm saves as it is.
    outputs = 0 if _has_fused_norms(work) else layout.no_recompute
    return {
        "graphs of blocks that skip recomputation": tokens * sum(largest),
        "outputs of those blocks": tokens * outputs * shape.hidden * itemsize,
        "last block's supervised rows": other_tokens * (shape.hidden + last.q_width + last.intermediate) * itemsize,
    }


def _block_at_work(work: Workload, block: Block, layout: Layout, target: Target, recomputes: bool) -> Terms:
    """Count the peak of one micro-batch's backward pass through one block, which also bounds its forward pass."""
    hidden, tokens, itemsize = work.shape.hidden, work.micro_batch_tokens(layout), DTYPE_BYTES[layout.dtype]
    norm_temporaries = 2 if _has_fused_norms(work) and itemsize == FP32_BYTES else 4
    terms = {
        "norm temporaries": tokens * norm_temporaries * hidden * FP32_BYTES,
        "copies of the supervised rows": tokens * (hidden + block.q_width) * itemsize,
    }
    if recomputes:
        terms["graph of the recomputed block"] = tokens * saved_per_token(work, block, layout.dtype, target)

    # Dropout, a fused gate and a product that cannot be written in place each make one more tensor as wide as the MLP.
    copies_products = layout.matmul == "onednn" or not target.traits.has_strided_products
    extra_tensors = [work.dropout, work.shape.family.fused_gate_up, copies_products].count(True)
    mlp_tensor = tokens * block.intermediate * itemsize
    candidates = {
        # The MLP's gradients appear before its saved tensors are freed.
        "MLP gradients": (5 + extra_tensors) * mlp_tensor,
        # By the time that backward reaches attention, the MLP's two saved tensors have been freed.
        "attention temporaries": attention_temporaries(work, block, target) - 2 * mlp_tensor,
    }
    if block.experts:  # at worst, every token chooses the same expert
        candidates["one expert's tensors"] = tokens * ((7 + extra_tensors) * block.expert_width + 2 * hidden) * itemsize
    if work.int8:
        widest = max(block.expert_width, *(max(sizes) for sizes in block.linears()))
        terms["int8 operands"] = tokens * _int8_bytes_per_value(itemsize) * int8_format.padded(widest)
    largest = max(candidates, key=lambda name: candidates[name])
    return terms | {largest: candidates[largest]}


def _int8_bytes_per_value(itemsize: int) -> int:
    """Count a product's quantised input, its unsigned copy, the last product's, and in 16 bits the casts via fp32."""
    return 3 + (itemsize + 2 * FP32_BYTES if itemsize < FP32_BYTES else 0)


def _loss(work: Workload, layout: Layout) -> Terms:
    """Count the tiled loss, whose logits are (LOSS_TOKENS, head_tile_rows) and never (tokens, vocab)."""
    shape, tokens, itemsize = work.shape, work.pass_tokens(layout), DTYPE_BYTES[layout.dtype]
    tile_rows = min(shape.vocab, layout.head_tile_rows(shape.hidden))
    logit_tiles = min(LOSS_TOKENS, tokens) * (4 * tile_rows + 2 * shape.hidden)
    if work.int8:
        logit_tiles += min(LOSS_TOKENS, tokens) * int8_format.padded(tile_rows)
    final_norm = 6 * work.micro_batch_tokens(layout) * shape.hidden
    padded_copy = {"padded copy of the normed states": tokens * shape.hidden * itemsize} if work.buckets.enabled else {}
    return {
        **padded_copy,
        "normed states and the head's target rows": tokens * 2 * shape.hidden * itemsize,
        "gradient of the normed states": tokens * shape.hidden * FP32_BYTES,
        "logit tiles or the final norm's temporaries": max(logit_tiles, final_norm) * FP32_BYTES,
    }


def _embedding(work: Workload, layout: Layout) -> Terms:
    """Count the temporaries of Gemma 4's per-layer embeddings. Ordinary embeddings never make the peak."""
    values = work.micro_batch_tokens(layout) * work.shape.per_layer_width
    return {"per-layer embedding temporaries": 6 * values * FP32_BYTES}


def _has_fused_norms(work: Workload) -> bool:
    return work.shape.family.rms_norms and not work.trains_base_weights


def saved_per_token(work: Workload, block: Block, dtype: str, target: Target) -> int:
    """Return the bytes that autograd holds for one token in one block, from its forward until its backward pass."""
    return total(saved_terms(work, block, dtype, target))


def saved_terms(work: Workload, block: Block, dtype: str, target: Target) -> Terms:
    """Return the terms of `saved_per_token`. Statistics, and norms that are not fused, are always in fp32."""
    shape, family, itemsize = work.shape, work.shape.family, DTYPE_BYTES[dtype]
    norm_inputs = block.norms * shape.hidden
    statistics = 2 * block.norms + block.heads  # each norm's variance, and each head's log-sum-exp
    if family.qk_norm and not block.recurrent_state:
        norm_inputs += block.q_width + block.kv_width
        statistics += 2 * block.heads
    normed_inputs = 0 if _has_fused_norms(work) and family.pre_norms else 2 * shape.hidden
    terms = {
        "norm inputs": norm_inputs * (itemsize if _has_fused_norms(work) else FP32_BYTES),
        "statistics": statistics * FP32_BYTES,
        "linear layers' inputs": (normed_inputs + block.q_width) * itemsize,
        "attention": _attention_saved_width(work, block, target) * itemsize,
        "LoRA's low-rank activations": len(block.linears()) * work.rank * itemsize,
    }
    if family.gated_mlp:  # the gate and the up projection; the activation and the product are recomputed
        terms["MLP"] = 2 * block.intermediate * itemsize
    else:  # the four steps of GPT-2's GELU, and the down projection's input
        terms["MLP"] = 5 * block.intermediate * itemsize
    if work.trains_base_weights:  # the gradient of a norm's weight needs the normalised values too
        terms["norm outputs"] = norm_inputs * FP32_BYTES
    if block.experts:
        terms["experts' input"] = 0 if normed_inputs else shape.hidden * itemsize
        terms["routing"] = (block.experts + 6 * block.active_experts) * FP32_BYTES
    if shape.per_layer_width:
        terms["per-layer input's gate"] = (shape.hidden + 2 * shape.per_layer_width // shape.layers) * itemsize
    if work.dropout:  # a mask takes one byte a value
        terms["dropout masks"] = sum(inputs for inputs, _ in block.linears())
    return terms


def _attention_saved_width(work: Workload, block: Block, target: Target) -> int:
    """Return the number of values that attention saves for one token."""
    family, qkv_width = work.shape.family, block.q_width + 2 * block.kv_width
    if block.recurrent_state:  # only the input projections' outputs are saved, and the recurrence is recomputed
        width = sum(outputs for _, outputs in block.attention[:-1])
    elif target.traits.is_cpu and not attention_temporaries(work, block, target):
        width = qkv_width  # grouped keys and values are not repeated, and the output is the next layer's saved input
    else:
        width = 4 * block.q_width  # the queries, the repeated keys and values, and the output
    if family.fused_qkv:
        width += qkv_width  # a view keeps the whole projection's output alive
    if family.gated_attention and not block.recurrent_state:
        width += 3 * block.q_width
    return width


def attention_temporaries(work: Workload, block: Block, target: Target) -> int:
    """Return attention's temporary bytes for the longest example. A fused kernel needs none worth counting.

    Without a fused kernel, the engine works out fp32 scores of shape (heads, ATTENTION_CHUNK, keys). A soft cap, and a
    sliding window that is shorter than the example, both rule the fused kernel out.
    """
    shape, longest = work.shape, work.buckets.attention(work.longest)
    if block.recurrent_state:
        return _linear_attention_temporaries(block, longest)
    keys = longest
    if target.fused_attention and not shape.soft_capped:
        if shape.sliding_window is None or work.longest <= shape.sliding_window:
            return 0
        keys = min(keys, shape.sliding_window + ATTENTION_CHUNK)
    scores = block.heads * min(ATTENTION_CHUNK, longest) * keys
    queries_keys_values_output = 4 * longest * block.q_width
    return (5 * scores + queries_keys_values_output) * FP32_BYTES


def _linear_attention_temporaries(block: Block, tokens: int) -> int:
    """Return the bytes of the graph of transformers' chunked gated delta rule, for one example."""
    convolved_width = block.attention[0][1]
    per_token = 26 * block.q_width + 3 * convolved_width + 8 * block.heads * _RECURRENT_CHUNK
    per_chunk = _RECURRENT_CHUNK * per_token + 2 * block.recurrent_state
    return math.ceil(tokens / _RECURRENT_CHUNK) * per_chunk * FP32_BYTES
