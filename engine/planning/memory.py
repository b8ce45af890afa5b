"""The memory model: the bytes of every tensor that exists at a run's peak.

This one model serves the estimate, the refusal, the choice of a layout and the autotuner. A peak is made of *parts*,
such as the weights or the optimizer, which users see. A part is a sum of named *terms*, and `device_terms` returns
them all. `activations.py` counts the activations, and docs/memory-model.md works through an example.
"""

from trickletune.engine.hardware.rates import Phase
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.activations import Terms, activation_terms, attention_temporaries, total
from trickletune.engine.planning.generation_memory import (
    cache_terms,
    generation_activation_terms,
    logits_bytes,
    packed_weight_terms,
)
from trickletune.engine.planning.layout import BUCKET_BYTES, STAGING_BYTES, Layout
from trickletune.engine.planning.shapes import DTYPE_BYTES, FP32_BYTES, Block
from trickletune.engine.planning.workload import Workload
from trickletune.engine.units import MIB
from trickletune.engine.weights import int8_format

_GPU_WORKSPACE_BYTES = 96 * MIB  # for cuBLAS and the attention kernels
_HEAP_BYTES_PER_BLOCK = MIB // 2  # for its modules, and for autograd's nodes and small tensors
_HEAP_BYTES_PER_EXPERT = 6 * 1024
_HEAP_BYTES_PER_EXAMPLE = 128  # for the token store's index, the split and an epoch's order
_TOKENIZER_BYTES_PER_TOKEN = 900  # which a run on rewards loads, to read its replies
KERNEL_CACHE_BYTES = 32 * MIB  # oneDNN compiles kernels for each length, up to a limit that the worker sets
FOUR_BIT_CHECK_BYTES = 42 * MIB  # transformers imports SymPy to load the reference for a self-check of 4-bit weights
_MPS_GRAPHS = 4000  # a run's length buckets need fewer than this
_MPS_GRAPH_BYTES = 55 * 1024  # as reported in pyg-team/pytorch_geometric#10689
_FRAGMENTED_SHARE = 0.04  # of the activations, in a heap that reuses freed memory
_HUGE_PAGE_SLACK_BYTES = 16 * MIB
_GGUF_TEMPORARY_BYTES = 14  # for each weight that tensor operations dequantise; IQ4_XS needs the most
_8BIT_MOMENT_BYTES = 1 + FP32_BYTES / 256  # every 256 values share an fp32 scale
_8BIT_STEP_TENSORS = 8  # on a CPU, bitsandbytes widens a whole tensor's moments to fp32 to update them


def device_terms(work: Workload, layout: Layout, target: Target, phase: Phase | None = None) -> dict[str, Terms]:
    """Return the terms of each part, at a phase's peak, in the memory that the budget bounds.

    That memory is the GPU's own on CUDA, and RAM on a CPU or a Mac. The default phase is the workload's main one.
    """
    phase = phase or work.phases[0]
    trained_part = "trained weights" if work.trains_base_weights else "adapter"
    trained_bytes = work.trained_parameters * FP32_BYTES
    tensors = {"weights": weight_terms(work, layout, target), trained_part: {"fp32 parameters": trained_bytes}}
    if work.keeps_reference_adapter:
        tensors[trained_part]["frozen copy of the starting adapter"] = trained_bytes
    if phase == "generate":
        tensors["cache"] = cache_terms(work.rollouts or work, layout)
    if "train" in work.phases:  # its other phases come between updates, so the gradients and the optimizer are there
        tensors["gradients"] = {"fp32 gradients": work.optimized_parameters * FP32_BYTES}
        if work.shard:
            tensors["gradients"]["gradients on their way to other processes"] = work.shard.in_transit * FP32_BYTES
        optimizer_is_elsewhere = layout.optimizer_on == "host" and target.traits.has_own_memory
        tensors["optimizer"] = {} if optimizer_is_elsewhere else optimizer_terms(work, layout)
    if phase == "train":
        on_device = layout.offload == "device"
        tensors["block inputs"] = {"inputs of recomputed blocks": block_input_bytes(work, layout)} if on_device else {}
    tensors["activations"] = _largest_temporaries(work, layout, target, phase)
    return {
        "libraries": library_terms(work, layout, target),
        **tensors,
        "margin": _margin_terms(work, layout, target, tensors),
    }


def device_parts(work: Workload, layout: Layout, target: Target, phase: Phase | None = None) -> dict[str, int]:
    """Return the bytes of each part at a phase's peak."""
    return {part: total(terms) for part, terms in device_terms(work, layout, target, phase).items()}


def phase_peaks(work: Workload, layout: Layout, target: Target) -> dict[Phase, int]:
    """Return the peak bytes of each of the workload's phases."""
    return {phase: total(device_parts(work, layout, target, phase)) for phase in work.phases}


def peak_bytes(work: Workload, layout: Layout, target: Target) -> int:
    """Return the highest peak of any phase, which is the figure that must stay within the budget.

    The planner calls this hundreds of times, so it skips evaluation, whose terms are a subset of training's.
    """
    return max(total(device_parts(work, layout, target, phase)) for phase in work.phases if phase != "evaluate")


def library_terms(work: Workload, layout: Layout, target: Target) -> Terms:
    """Count the memory that is not in the model's tensors."""
    if target.traits.has_own_memory:  # the libraries themselves are in RAM, where `host_terms` counts them
        terms = {"kernel workspaces": _GPU_WORKSPACE_BYTES}
    else:
        experts = work.shape.sum_over_blocks(lambda block: block.experts)
        terms = {
            **_code_terms(work, target),
            "modules": work.shape.layers * _HEAP_BYTES_PER_BLOCK + experts * _HEAP_BYTES_PER_EXPERT,
            "index of the examples": work.examples * _HEAP_BYTES_PER_EXAMPLE,
        }
        if work.buckets.enabled:
            terms["compiled graphs"] = _MPS_GRAPHS * _MPS_GRAPH_BYTES
        elif _compiles_many_kernels(work, layout, target):
            terms["compiled kernels"] = KERNEL_CACHE_BYTES
    if target.processes > 1:
        terms["data-parallel buckets"] = 4 * BUCKET_BYTES
    return terms


def _code_terms(work: Workload, target: Target) -> Terms:
    """Count the code in RAM. What only some runs import has its own term, so that a measured size holds for any run."""
    terms = {"Python and its libraries": target.library_bytes}
    if work.rollouts:
        terms["tokenizer"] = work.shape.vocab * _TOKENIZER_BYTES_PER_TOKEN
    if work.quantised and not work.reply_tokens:
        terms["code of the 4-bit self-check"] = FOUR_BIT_CHECK_BYTES
    return terms


def _compiles_many_kernels(work: Workload, layout: Layout, target: Target) -> bool:
    if target.traits.is_cpu and layout.dtype != "fp32":  # the self-check fills the cache, whatever the lengths
        return True
    return work.lengths_vary and (target.traits.is_gpu or layout.matmul == "onednn" or work.int8)


def weight_terms(work: Workload, layout: Layout, target: Target) -> Terms:
    """Count the frozen weights that are in memory, and the buffers through which any weight is used."""
    shape, itemsize = work.shape, DTYPE_BYTES[layout.dtype]
    terms = {
        "resident blocks": layout.resident * work.sizes.block,
        "streamed weights": streamed_bytes(work, layout, target),
        "dequantised tiles": _tile_bytes(work, layout, target),
        "blocks' norms and biases": shape.small_weights * FP32_BYTES,
        "final norm and projections": shape.outer_weights * itemsize,
    }
    if work.int8:  # oneDNN and cuBLAS each take a copy of a tile, and oneDNN may repack that copy
        terms["copies of an int8 tile"] = 2 * min(int8_format.TILE_WEIGHTS, _largest_matrix(work, layout))
    if layout.head_resident:
        terms["resident head"] = work.sizes.head
    if layout.packed:
        terms |= packed_weight_terms(work, layout)
    if work.trains_whole_head:
        terms["working copy of the final norm and projections"] = shape.outer_weights * itemsize
    if work.trains_base_weights and layout.dtype == "bf16":
        terms["stochastic rounding"] = target.traits.rounding_bytes
    return terms


def streamed_bytes(work: Workload, layout: Layout, target: Target) -> int:
    """Return the bytes of the slots that blocks, experts and tiles of the head pass through when not resident."""
    shape, sizes = work.shape, work.sizes
    slot = 0
    if not layout.head_resident:
        slot = min(sizes.head, sizes.head * layout.head_tile_rows(shape.hidden) // shape.vocab)
    if layout.resident < shape.layers:  # blocks use the same slots as the head, and experts have their own
        slot = max(slot, sizes.unit) + sizes.expert
    slots = 1 + layout.prefetch
    if target.traits.copies_through_ram:  # for a moment, a block is both mapped and copied
        slots += 1
    return slots * slot


def _largest_matrix(work: Workload, layout: Layout) -> int:
    """Return the most weights in a matrix of a block, or in a piece of the head."""
    shape = work.shape
    in_a_block = shape.max_over_blocks(lambda block: max(block.expert_weights // 3, block.largest_linear_weights))
    return max(in_a_block, min(shape.vocab, layout.head_tile_rows(shape.hidden)) * shape.hidden)


def _tile_bytes(work: Workload, layout: Layout, target: Target) -> int:
    """Return the bytes of the buffers in which a few rows of a matrix are converted to the compute format."""
    shape, itemsize = work.shape, DTYPE_BYTES[layout.dtype]
    tile_weights = min(layout.tile_weights, _largest_matrix(work, layout))
    bytes_per_weight = itemsize
    if work.trains_base_weights and itemsize < FP32_BYTES:  # a 16-bit tile of the gradient, to add to the fp32 one
        bytes_per_weight += itemsize
    if work.trains_rows:  # a copy of the head's tile, with the trained rows written into it
        bytes_per_weight += itemsize
    if work.quantised:  # bitsandbytes dequantises into a tensor of its own
        bytes_per_weight += shape.stored_bytes
        if not target.traits.has_4bit_kernel:
            bytes_per_weight += 3 * FP32_BYTES
    if shape.gguf:  # a tile is dequantised in fp32, or copied if llama.cpp keeps it in another order
        bytes_per_weight += FP32_BYTES
        if not target.traits.is_cpu:
            bytes_per_weight += _GGUF_TEMPORARY_BYTES
    return tile_weights * bytes_per_weight


def optimizer_terms(work: Workload, layout: Layout) -> Terms:
    """Count AdamW's state, wherever it is kept."""
    moment_bytes = FP32_BYTES if layout.optimizer == "adamw" else _8BIT_MOMENT_BYTES
    terms = {"Adam's two moments": int(2 * moment_bytes * work.optimized_parameters)}
    if layout.optimizer_on == "host":
        terms["host copies of the parameters and gradients"] = 2 * work.optimized_parameters * FP32_BYTES
    return terms


def _optimizer_step_bytes(work: Workload, layout: Layout) -> int:
    """Return the temporary bytes of an optimizer step on the CPU. Those of 32-bit AdamW are too few to count."""
    if layout.optimizer != "adamw8bit":
        return 0
    return _8BIT_STEP_TENSORS * work.largest_trained * FP32_BYTES


def block_input_bytes(work: Workload, layout: Layout) -> int:
    """Return the bytes of the activation checkpoints: one (pass tokens, hidden) input for each recomputed block."""
    recomputed = work.shape.layers - layout.no_recompute
    return recomputed * work.pass_tokens(layout) * work.shape.hidden * DTYPE_BYTES[layout.dtype]


def _largest_temporaries(work: Workload, layout: Layout, target: Target, phase: Phase) -> Terms:
    """Return the temporaries of a pass, of saving or of an optimizer step: whichever is largest, as they take turns."""
    if phase == "generate":
        return generation_activation_terms(work.rollouts or work, layout, target)
    if phase == "evaluate":
        return activation_terms(work, layout, target, keeps_graphs=False)
    alternatives = [activation_terms(work, layout, target)]
    if target.traits.copies_through_ram:
        alternatives.append({"tensor on its way to disk": work.largest_saved_weights * FP32_BYTES})
    if not target.traits.has_own_memory:
        alternatives.append({"8-bit optimizer step": _optimizer_step_bytes(work, layout)})
    return max(alternatives, key=total)


def _margin_terms(work: Workload, layout: Layout, target: Target, tensors: dict[str, Terms]) -> Terms:
    """Count what the allocator needs beyond the tensors' own bytes."""
    terms = {"allocator's overhead": int(sum(map(total, tensors.values())) * target.traits.margin_share)}
    if layout.reuse:
        terms["growth between heap checks"] = _growth_between_heap_checks(work, layout, target)
        terms["heap fragmentation"] = int(total(tensors["activations"]) * _FRAGMENTED_SHARE)
    return terms


def heap_ceiling(work: Workload, layout: Layout, target: Target) -> int | None:
    """Return the size above which the heap must be trimmed to keep the peak, or None if it keeps no freed memory.

    The size leaves out the memory-mapped streamed weights. `hardware.heap` explains why the heap keeps freed memory.
    """
    if not layout.reuse:
        return None
    mapped = 0 if layout.direct else streamed_bytes(work, layout, target)
    return peak_bytes(work, layout, target) - mapped - _growth_between_heap_checks(work, layout, target)


def _growth_between_heap_checks(work: Workload, layout: Layout, target: Target) -> int:
    """Return the most bytes that are allocated between two checks of the heap, which precede each matrix product."""
    shape = work.shape

    def values_per_token(block: Block) -> int:
        width, heads = max(block.intermediate, block.expert_width), block.q_width + block.kv_width
        if shape.family.is_wholly_fused and layout.dtype == "fp32" and not work.trains_base_weights:
            return max(3 * width, 3 * heads, 4 * shape.hidden)
        mlp_gradients, rotary_embedding, norms = 4 * width, 8 * heads, 10 * shape.hidden
        return max(mlp_gradients, rotary_embedding, norms)

    def attention(block: Block) -> int:
        temporaries = attention_temporaries(work, block, target)
        return temporaries if block.recurrent_state else 2 * temporaries

    growth = work.micro_batch_tokens(layout) * shape.max_over_blocks(values_per_token) * FP32_BYTES
    if "generate" in work.phases:
        growth = max(growth, logits_bytes(work.rollouts or work, layout))
    growth += shape.max_over_blocks(attention) + _HUGE_PAGE_SLACK_BYTES
    if work.quantised or shape.gguf:  # the temporaries of dequantising one tile
        growth += 2 * min(layout.tile_weights, _largest_matrix(work, layout)) * FP32_BYTES
    return growth


def host_terms(work: Workload, layout: Layout, target: Target) -> Terms:
    """Count the RAM that a run needs in addition, on a GPU with memory of its own."""
    terms = {
        **_code_terms(work, target),
        "staging buffers": 2 * STAGING_BYTES,
        "tensor on its way to disk": work.largest_saved_weights * FP32_BYTES,
    }
    if work.shape.has_experts:
        terms["experts' staging buffers"] = 2 * STAGING_BYTES
    if layout.optimizer_on == "host":
        terms |= optimizer_terms(work, layout) | {"8-bit optimizer step": _optimizer_step_bytes(work, layout)}
    if layout.offload == "host":
        terms["offloaded block inputs"] = block_input_bytes(work, layout)
    return terms


def host_bytes(work: Workload, layout: Layout, target: Target) -> int:
    return total(host_terms(work, layout, target))


def scratch_bytes(work: Workload, layout: Layout) -> int:
    """Return the size of the scratch file that block inputs are offloaded to, or zero if there is none."""
    return block_input_bytes(work, layout) if layout.offload == "disk" else 0
