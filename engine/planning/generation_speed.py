"""The time model for generation: how long prefill and the decoding steps take.

Prefill reads the prompts, many tokens at a time, so it is bound by arithmetic. A decoding step has one token for each
row, so with few rows it is bound by reading the weights, and by Python. As in `speed.py`, each term counts one kind of
work and divides it by the device's rate for that work.
"""

import math
from typing import NamedTuple

from trickletune.engine.hardware.rates import PACKING_TOKENS, Rates
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.activations import saved_per_token
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.shapes import DTYPE_BYTES, FP32_BYTES, Block
from trickletune.engine.planning.speed import exceeds_page_cache
from trickletune.engine.planning.workload import Workload

_PYTHON_COST_WITHOUT_A_GRAPH = 0.45  # as a share of what calling a block costs in training
_PYTHON_COST_OF_AN_EXPERT = 0.25  # this and the next two are shares of a block's cost
_PYTHON_COST_OF_A_PROMPT = 0.15  # each prompt attends in calls of its own
_PYTHON_COST_OF_A_RECURRENCE = 0.5  # linear attention takes the rows one at a time
_TRAFFIC_PER_DEQUANTISED_WEIGHT = {"cpu": 4, "gpu": 32}  # in a GGUF
_TRAFFIC_PER_LOGIT = 24
_TRAFFIC_PER_CACHED_BYTE = 7  # attention with one query is slower than an elementwise operation
_TRAFFIC_PER_PACKED_WEIGHT = 150  # packing is scalar code, which takes as long as this
_ALLOCATED_PER_SAVED_BYTE = 4
_TOKENS_THAT_NEED_REPACKING = 8  # with fewer, a CPU's BLAS partly multiplies from the matrix as it lies
_PASSES_BEFORE_PACKING = 16  # for one row; by then the unpacked passes have lost about what packing costs
_FEWEST_PASSES_BEFORE_PACKING = 4


class Progress(NamedTuple):
    """An amount of generation, as forecast or as really done."""

    passes: float
    prompt_tokens: float
    """The prompts' tokens that are computed. A shared prefix counts once."""
    reply_tokens: float
    """The tokens that are chosen, each from logits of its own."""


def whole_job(work: Workload, layout: Layout) -> Progress:
    """Return the work of all the replies, if each goes on to its limit."""
    assert work.typical
    length, prefix = work.typical.length, work.typical.shared_prefix if layout.share_prefixes else 0
    prompt_tokens = prefix + work.examples * (length - prefix)
    waves = math.ceil(work.examples / work.rows(layout))
    passes_to_fill_the_rows = math.ceil(prompt_tokens / waves / max(layout.pass_tokens, length))
    passes = waves * work.reply_tokens + passes_to_fill_the_rows - 1
    return Progress(passes, prompt_tokens, work.examples * work.reply_tokens)


def passes_before_packing(rows: int) -> int:
    """Return how many passes come before the weights are packed, so that a one-word answer never waits for that."""
    return max(_FEWEST_PASSES_BEFORE_PACKING, _PASSES_BEFORE_PACKING // rows)


def generation_terms(work: Workload, layout: Layout, target: Target, rates: Rates, job: Progress) -> dict[str, float]:
    """Return the seconds of each stage of the job, before any correction from earlier work."""
    assert work.typical
    length, rows = work.typical.length, job.reply_tokens / job.passes
    decoding_keys = length + job.reply_tokens / work.examples / 2
    unpacked = min(job.passes, passes_before_packing(work.rows(layout))) if layout.packed else job.passes
    packed_weights = _resident_weights(work, layout) if unpacked < job.passes else 0
    micro_batches = math.ceil(job.prompt_tokens / layout.micro_tokens)
    prompts = work.examples / micro_batches

    def step_seconds(packed_weights: float) -> float:
        terms = _block_terms(work, layout, target, rates, rows, decoding_keys, packed_weights, with_head=True)
        recurrent_share = work.shape.sum_over_blocks(lambda block: int(block.recurrent_state > 0)) / work.shape.layers
        python = _python_seconds(work, rates, rows) * (1 + rows * recurrent_share * _PYTHON_COST_OF_A_RECURRENCE)
        return _with_reading(_working(terms, python, target), work, layout, target, rates, rows)

    tokens = job.prompt_tokens / micro_batches
    terms = _block_terms(work, layout, target, rates, tokens, length / 2, 0, with_head=False)
    python = _python_seconds(work, rates, tokens) * (1 + prompts * _PYTHON_COST_OF_A_PROMPT)
    cache_bytes = 2 * work.rows(layout) * work.longest_sequence * DTYPE_BYTES[layout.dtype] * _kv_width(work)
    return {
        "clearing the KV cache": cache_bytes / (rates.fresh_bytes if target.traits.is_cpu else rates.memory_bytes),
        "prefill": micro_batches * _working(terms, python, target),
        "packing the weights": packed_weights * _TRAFFIC_PER_PACKED_WEIGHT / rates.memory_bytes,
        "decoding": unpacked * step_seconds(0) + (job.passes - unpacked) * step_seconds(packed_weights),
    }


def generation_seconds(work: Workload, layout: Layout, target: Target, rates: Rates, job: Progress) -> float:
    return sum(generation_terms(work, layout, target, rates, job).values())


def _block_terms(
    work: Workload,
    layout: Layout,
    target: Target,
    rates: Rates,
    tokens: float,
    keys: float,
    packed_weights: float,
    with_head: bool,
) -> dict[str, float]:
    """Return the device's seconds for one micro-batch: with the head for a decoding step, and without for prefill."""
    shape, is_cpu, itemsize = work.shape, target.traits.is_cpu, DTYPE_BYTES[layout.dtype]
    flop_per_s, head = rates.flop[layout.dtype], shape.head_weights if with_head else 0
    used, unpacked = head + _weights_met(work, 1), head + _weights_met(work, tokens) - packed_weights
    repacking = PACKING_TOKENS * min(1, (tokens - 1) / _TOKENS_THAT_NEED_REPACKING) if is_cpu else 0
    dtype = "fp32" if is_cpu else layout.dtype
    activations = tokens * shape.sum_over_blocks(lambda block: saved_per_token(work, block, dtype, target))
    attention = 4 * tokens * keys * shape.sum_over_blocks(lambda block: block.q_width if block.kv_width else 0)
    cached = 2 * keys * _kv_width(work) * itemsize + shape.sum_over_blocks(lambda b: b.recurrent_state) * FP32_BYTES
    traffic = {
        "weights": unpacked * _traffic_per_weight(work, layout, target) + packed_weights * shape.stored_bytes,
        "adapter": work.trained_parameters * FP32_BYTES,
        "activations": activations * target.traits.traffic_per_saved_byte,
        "cache": tokens * cached * _TRAFFIC_PER_CACHED_BYTE if with_head else 0,
        "logits": tokens * shape.vocab * _TRAFFIC_PER_LOGIT if with_head else 0,
    }
    faulted = activations * _ALLOCATED_PER_SAVED_BYTE if is_cpu and not layout.reuse else 0
    return {
        "matmuls": 2 * (tokens * used + repacking * unpacked) / (flop_per_s * rates.layer_share),
        "LoRA": 2 * tokens * work.trained_parameters / (flop_per_s * rates.low_rank_share),
        "attention": attention / (flop_per_s * rates.attention_share),
        "traffic": sum(traffic.values()) / rates.memory_bytes,
        "dequantisation kernel": max(0, unpacked - head) / rates.dequantised if work.quantised else 0,
        "page faults": faulted / rates.fresh_bytes,
    }


def _traffic_per_weight(work: Workload, layout: Layout, target: Target) -> int:
    """Count reading a weight for a product, and first converting it if it is stored in another format."""
    stored, itemsize = work.shape.stored_bytes, DTYPE_BYTES[layout.dtype]
    if work.quantised_by_ggml:
        return stored + 2 * itemsize + _TRAFFIC_PER_DEQUANTISED_WEIGHT["cpu" if target.traits.is_cpu else "gpu"]
    return stored + 2 * itemsize if work.quantised or stored != itemsize else itemsize


def _experts_met(block: Block, tokens: float) -> float:
    """Return how many of a block's experts so many tokens choose between them, if they choose at random."""
    return float(block.experts * (1 - (1 - block.active_experts / block.experts) ** tokens)) if block.experts else 0


def _weights_met(work: Workload, tokens: float) -> float:
    """Return how many of the blocks' weights so many tokens are multiplied by."""
    return work.shape.sum_over_blocks(lambda b: b.linear_weights + _experts_met(b, tokens) * b.expert_weights)


def _python_seconds(work: Workload, rates: Rates, tokens: float) -> float:
    calls = work.shape.sum_over_blocks(lambda block: 1 + _experts_met(block, tokens) * _PYTHON_COST_OF_AN_EXPERT)
    return calls * _PYTHON_COST_WITHOUT_A_GRAPH * rates.call_s


def _working(terms: dict[str, float], python: float, target: Target) -> float:
    """Combine the device's time with Python's. A GPU computes while Python queues more work."""
    return max(sum(terms.values()), python) if target.traits.is_gpu else sum(terms.values()) + python


def _with_reading(working: float, work: Workload, layout: Layout, target: Target, rates: Rates, rows: float) -> float:
    """Add to a pass's time that of loading its streamed weights, as far as prefetching cannot hide it."""
    shape, sizes = work.shape, work.sizes
    experts = shape.sum_over_blocks(lambda block: _experts_met(block, rows)) / shape.layers
    streamed = (shape.layers - layout.resident) * (sizes.unit + experts * sizes.expert)
    streamed += 0 if layout.head_resident else sizes.head
    from_disk = exceeds_page_cache(work, layout, target)
    reading = streamed / (min(rates.disk_bytes, rates.load_bytes) if from_disk else rates.load_bytes)
    overlaps = layout.prefetch > 0 and (from_disk or target.traits.has_own_memory)
    return max(working, reading) if overlaps else working + reading


def _kv_width(work: Workload) -> int:
    return work.shape.sum_over_blocks(lambda block: block.kv_width)


def _resident_weights(work: Workload, layout: Layout) -> float:
    """Return the number of weights in the resident blocks' linear layers, and in the head if that is resident."""
    shape = work.shape
    in_blocks = shape.sum_over_blocks(lambda block: block.linear_weights) * layout.resident / shape.layers
    return in_blocks + (shape.head_weights if layout.head_resident else 0)
