"""The time model: how long a typical update takes, from its arithmetic, its memory traffic and its reading.

`update.py` works out how a layout splits the update. Each term is then a small function of that `Update`, which
counts FLOP or bytes, and is divided by the device's rate for that kind of work. `update_terms` returns the seconds of
every term by name, and `update_seconds` combines them, allowing for work that overlaps.

A product of one token with one weight is 2 FLOP. The constants for a CPU are fitted to real runs, so they also stand
for the slowness of small kernels.
"""

from typing import NamedTuple

from trickletune.engine.hardware.rates import PACKING_TOKENS, Rates
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.activations import saved_per_token
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.memory import peak_bytes
from trickletune.engine.planning.shapes import DTYPE_BYTES, FP32_BYTES, Block
from trickletune.engine.planning.update import Update, describe_update
from trickletune.engine.planning.workload import Workload
from trickletune.engine.weights.int8_format import ROTATION_WIDTH

# Bytes that are read or written in memory.
_TRAFFIC_PER_LOGIT = 96
_TRAFFIC_PER_4BIT_WEIGHT = 8
_TRAFFIC_PER_GGUF_WEIGHT_ON_CPU = 4  # ggml's C functions take as long as this, in a mix such as Q4_K_M
_TRAFFIC_PER_GGUF_WEIGHT_ON_GPU = 32  # tensor operations write about 16 bytes of temporaries, and read them again
_TRAFFIC_PER_OPTIMIZED_WEIGHT = {"adamw": 96, "adamw8bit": 1000}  # the 8-bit figure is for a CPU
_TRAFFIC_PER_MASTER_WEIGHT = 24
_TRAFFIC_PER_INT8_WEIGHT = 3  # it is copied for the kernel, and then read
_TRAFFIC_PER_QUANTISED_VALUE = 32  # it is rotated, measured, scaled and rounded, and a result is scaled back
_USUAL_INT8_GAIN = 1.5  # where the speed test has not measured it

_ALLOCATED_PER_SAVED_BYTE = 2  # a forward pass faults in this many bytes for each that it saves
_RECURRENT_BYTES_PER_OUTPUT = 100  # linear attention's temporaries, for each value that it outputs
_RECURRENT_PRODUCTS = 6  # linear attention's products with its state, for each token
_ATTENTION_BACKWARD_COST = 2.5  # backward has five products, with the recomputed scores, where forward has two
# A CPU's attention takes the time of so many keys and this share of the real ones, at the speed test's rate.
_CPU_ATTENTION_FIXED_KEYS, _CPU_ATTENTION_KEY_SHARE = 80, 0.56
_CPU_CONVERSION_COST = 3  # converting a weight reads pages that were just mapped, and writes past the core's cache
_PYTHON_COST_OF_AN_EXPERT = 0.25  # as a share of a block's


# Arithmetic, in FLOP.


def block_matmul_flop(update: Update) -> float:
    """Count the blocks' linear layers: forward, recomputed, and backward for the gradients of their inputs."""
    return 2 * update.weight_uses_per_token * update.tokens


def weight_gradient_flop(update: Update) -> float:
    """Count the gradients of trained base weights. A token adds only to those of the experts that it chose."""
    work = update.work
    if not work.trains_base_weights:
        return 0
    share_met = update.weight_uses_per_token / update.weight_reads_per_micro_batch
    return 2 * min(work.trained_parameters, work.shape.block_weights) * share_met * update.tokens


def weight_packing_flop(update: Update) -> float:
    """Count a CPU's repacking of a matrix before each product, as the arithmetic that would take as long."""
    if not update.target.traits.is_cpu:
        return 0
    return 2 * update.weight_reads * PACKING_TOKENS


def head_flop(update: Update) -> float:
    """Count the head's two products, for the logits and for the gradient of the hidden states."""
    return 2 * 2 * update.work.shape.head_weights * update.head_tokens


def quantised_values(update: Update) -> float:
    """Count the activations and gradients that are rotated and rounded for products in int8."""
    if not update.work.int8:
        return 0
    shape = update.work.shape

    def per_token(block: Block) -> float:
        inputs = 2 * shape.hidden + block.q_width + block.intermediate  # layers with the same input share the work
        outputs = sum(outputs for _, outputs in block.linears())
        experts = block.active_experts * (shape.hidden + 2 * block.expert_width)
        return update.forward_trips * inputs + outputs + update.expert_trips * experts

    return update.tokens * shape.sum_over_blocks(per_token) + update.head_tokens * shape.vocab


def lora_flop(update: Update) -> float:
    """Count the adapter's products: one in each forward trip, and two in backward."""
    if update.work.trains_base_weights:
        return 0
    return 2 * update.work.trained_parameters * update.tokens * (update.forward_trips + 2)


def attention_flop(update: Update) -> float:
    """Count attention. Causal attention has two products over half of the keys, which makes one over all of them."""

    def products_per_token(block: Block) -> float:
        if block.recurrent_state:
            return _RECURRENT_PRODUCTS * block.recurrent_state
        if update.target.traits.is_cpu:
            return block.q_width * (_CPU_ATTENTION_FIXED_KEYS + _CPU_ATTENTION_KEY_SHARE * update.attended_keys)
        return block.q_width * update.attended_keys

    trips = update.forward_trips + _ATTENTION_BACKWARD_COST * update.backward_share
    return 2 * update.work.shape.sum_over_blocks(products_per_token) * update.tokens * trips


# Memory traffic, in bytes.


def _activation_bytes(update: Update, dtype: str) -> float:
    """Return the bytes of activations over all of an update's trips. A backward trip counts as two forward ones."""
    work = update.work

    def per_token(block: Block) -> int:
        size = saved_per_token(work, block, dtype, update.target)
        # Experts and linear attention save little, but they make large temporaries.
        size += block.active_experts * (4 * block.expert_width + 2 * work.shape.hidden) * DTYPE_BYTES[dtype]
        if block.recurrent_state:
            size += _RECURRENT_BYTES_PER_OUTPUT * block.q_width
        return size

    trips = update.forward_trips + 2 * update.backward_share
    return work.shape.sum_over_blocks(per_token) * update.tokens * trips


def activation_traffic(update: Update) -> float:
    """Count elementwise operations. A CPU computes 16-bit numbers by way of fp32, so it gains nothing from them."""
    traits = update.target.traits
    return traits.traffic_per_saved_byte * _activation_bytes(update, "fp32" if traits.is_cpu else update.layout.dtype)


def weight_traffic(update: Update) -> float:
    """Count reading each weight for a product, and first converting it if it is stored in another format."""
    shape, itemsize = update.work.shape, DTYPE_BYTES[update.layout.dtype]
    bytes_per_weight = itemsize
    if update.work.int8:
        bytes_per_weight = _TRAFFIC_PER_INT8_WEIGHT
    elif update.work.quantised or update.work.quantised_by_ggml or itemsize != shape.stored_bytes:
        bytes_per_weight += (shape.stored_bytes + itemsize) * (
            _CPU_CONVERSION_COST if update.target.traits.is_cpu else 1
        )
    return (update.weight_reads + update.passes * shape.head_weights) * bytes_per_weight


def optimizer_traffic(update: Update) -> float:
    """Count the optimizer's step. A GPU has a kernel for 8-bit AdamW, so there it costs no more than AdamW."""
    optimizer = update.layout.optimizer if update.target.traits.is_cpu else "adamw"
    return _TRAFFIC_PER_OPTIMIZED_WEIGHT[optimizer] * update.work.optimized_parameters


def master_weight_traffic(update: Update) -> float:
    """Count converting each trained base weight and adding to its gradient, which every micro-batch does."""
    if not update.work.trains_base_weights:
        return 0
    return _TRAFFIC_PER_MASTER_WEIGHT * update.micro_batches * update.work.trained_parameters


def logit_traffic(update: Update) -> float:
    """Count the softmax and its gradient."""
    return _TRAFFIC_PER_LOGIT * update.work.shape.vocab * update.head_tokens


def dequantisation_traffic(update: Update) -> float:
    """Count unpacking quantised weights for each micro-batch. Only NF4 on a GPU has a kernel with no temporaries."""
    is_cpu = update.target.traits.is_cpu
    if update.work.quantised_by_ggml and not update.work.int8:
        weights = update.weight_reads + update.passes * update.work.shape.head_weights
        return weights * (_TRAFFIC_PER_GGUF_WEIGHT_ON_CPU if is_cpu else _TRAFFIC_PER_GGUF_WEIGHT_ON_GPU)
    return _TRAFFIC_PER_4BIT_WEIGHT * dequantised_weights(update) if is_cpu else 0


# Other work.


def dequantised_weights(update: Update) -> float:
    """Count the NF4 weights that go through bitsandbytes' dequantising kernel."""
    return update.weight_reads if update.work.dequantises_nf4 else 0


def page_faulted_bytes(update: Update) -> float:
    """Count the memory that a CPU gets anew from the system, which is every tensor unless the heap reuses memory."""
    if not update.target.traits.is_cpu or update.layout.reuse:
        return 0
    shape = update.work.shape
    activations = _ALLOCATED_PER_SAVED_BYTE * _activation_bytes(update, update.layout.dtype)
    logits = 2 * shape.vocab * update.head_tokens * FP32_BYTES
    return activations + logits + dequantised_weights(update) * shape.stored_bytes


def block_calls(update: Update) -> float:
    """Count the times that Python takes a micro-batch through a block."""
    blocks = update.work.shape.sum_over_blocks(lambda block: 1 + block.experts * _PYTHON_COST_OF_AN_EXPERT)
    return update.micro_batches * (update.forward_trips + update.backward_share) * blocks


def streamed_weight_bytes(update: Update) -> float:
    """Count the weights that are loaded: experts for each micro-batch, and all else for each pass, forward and back."""
    sizes, layout = update.work.sizes, update.layout
    per_block = update.passes * sizes.unit + update.micro_batches * (sizes.block - sizes.unit)
    size = (1 + update.backward_share) * (update.work.shape.layers - layout.resident) * per_block
    if not layout.head_resident:
        size += update.passes * sizes.head
    return size


def offloaded_bytes(update: Update) -> float:
    """Count the inputs of recomputed blocks, which go out to the host or the disk and come back."""
    if update.layout.offload == "device":
        return 0
    shape, itemsize = update.work.shape, DTYPE_BYTES[update.layout.dtype]
    return 2 * update.recomputed_share * shape.layers * update.tokens * shape.hidden * itemsize


def exchanged_bytes(update: Update) -> float:
    """Count what a data-parallel rank exchanges: the gradients, after each pass if sharded, and the new weights."""
    if update.target.processes == 1:
        return 0
    return (1 + (update.passes if update.work.shard else 1)) * update.work.trained_parameters * FP32_BYTES


def exceeds_page_cache(work: Workload, layout: Layout, target: Target) -> bool:
    """Return whether the streamed blocks are too large for the page cache, so that every pass reads the disk."""
    streamed = (work.shape.layers - layout.resident) * work.sizes.block
    ram_in_use = target.library_bytes if target.traits.has_own_memory else peak_bytes(work, layout, target)
    return streamed > max(0, target.host_free_bytes - ram_in_use)


class UpdateTerms(NamedTuple):
    """The seconds of each kind of work in an update, grouped by what can overlap with what."""

    compute: dict[str, float]
    """The device's own work, by name."""
    python: float
    """Python's time to call the kernels. A GPU computes meanwhile."""
    reading: float
    """The time to load streamed weights. Prefetching can hide it behind the computation."""
    reading_overlaps: bool
    transfers: dict[str, float]
    """The copies that the computation waits for, by name."""


def update_terms(work: Workload, layout: Layout, target: Target, rates: Rates) -> UpdateTerms:
    """Return the seconds of every term of a typical update."""
    update, flop_per_s = describe_update(work, layout, target), rates.flop[layout.dtype]
    layer_flop_per_s = flop_per_s * rates.layer_share
    if work.int8:
        layer_flop_per_s *= rates.int8_gain or _USUAL_INT8_GAIN
    compute = {
        "block matmuls": block_matmul_flop(update) / layer_flop_per_s,
        "weight gradients": weight_gradient_flop(update) / layer_flop_per_s,
        "weight packing": weight_packing_flop(update) / layer_flop_per_s,
        "head": head_flop(update) / layer_flop_per_s,
        "rotation": 2 * ROTATION_WIDTH * quantised_values(update) / flop_per_s,
        "quantisation traffic": _TRAFFIC_PER_QUANTISED_VALUE * quantised_values(update) / rates.memory_bytes,
        "LoRA": lora_flop(update) / (flop_per_s * rates.low_rank_share),
        "attention": attention_flop(update) / (flop_per_s * rates.attention_share),
        "activation traffic": activation_traffic(update) / rates.memory_bytes,
        "weight traffic": weight_traffic(update) / rates.memory_bytes,
        "optimizer traffic": optimizer_traffic(update) / rates.memory_bytes,
        "master weight traffic": master_weight_traffic(update) / rates.memory_bytes,
        "logit traffic": logit_traffic(update) / rates.memory_bytes,
        "dequantisation traffic": dequantisation_traffic(update) / rates.memory_bytes,
        "dequantisation kernel": dequantised_weights(update) / rates.dequantised,
        "page faults": page_faulted_bytes(update) / rates.fresh_bytes,
    }
    from_disk = exceeds_page_cache(work, layout, target)
    read_bytes_per_s = min(rates.disk_bytes, rates.load_bytes) if from_disk else rates.load_bytes
    offload_bytes_per_s = rates.disk_bytes if layout.offload == "disk" else rates.load_bytes
    return UpdateTerms(
        compute=compute,
        python=block_calls(update) * rates.call_s,
        reading=streamed_weight_bytes(update) / read_bytes_per_s,
        # Loading from the page cache into RAM needs the same cores and memory as the computation, so it hides nothing.
        reading_overlaps=layout.prefetch > 0 and (from_disk or target.traits.has_own_memory),
        transfers={
            "activation offload": offloaded_bytes(update) / offload_bytes_per_s,
            "data-parallel exchange": exchanged_bytes(update) / rates.load_bytes,
        },
    )


def update_seconds(work: Workload, layout: Layout, target: Target, rates: Rates) -> float:
    """Return the time of a typical update, before any correction from earlier runs."""
    terms = update_terms(work, layout, target, rates)
    compute, transfers = sum(terms.compute.values()), sum(terms.transfers.values())
    working = max(compute, terms.python) if target.traits.is_gpu else compute + terms.python
    if not terms.reading_overlaps:
        return working + terms.reading + transfers
    # The slower of the two sets the pace, and one block's worth of the other has nothing to overlap with.
    return max(working, terms.reading) + min(working, terms.reading) / work.shape.layers + transfers
