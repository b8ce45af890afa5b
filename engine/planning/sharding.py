"""Decides which data-parallel rank owns each trained tensor. The owner alone keeps its gradient and optimizer state.

Tensors are never split, so a checkpoint holds whole tensors, and any number of ranks can share them out afresh.
"""

from dataclasses import replace

from trickletune.engine.balancing import balanced_ranks
from trickletune.engine.planning.shapes import Block, ModelShape
from trickletune.engine.planning.stages import training_stages
from trickletune.engine.planning.workload import Shard, Workload
from trickletune.engine.settings import Settings


def with_shards(work: Workload, settings: Settings, ranks: int) -> Workload:
    """Turn the workload of a method that trains base weights into that of the rank that owns the most of them."""
    shape, owned = work.shape, 0
    outer = _outer_sizes(shape) if settings.training_method.trains_embeddings else []
    for blocks in {shape.blocks[stage.start : stage.stop] for stage in training_stages(settings, shape.layers)}:
        sizes = [*outer, *(size for block in blocks for size in _tensor_sizes(block, shape))]
        loads = [0] * ranks
        for size, owner in zip(sizes, balanced_ranks(sizes, ranks), strict=True):
            loads[owner] += size
        owned = max(owned, *loads)
    in_transit = shape.max_over_blocks(lambda block: block.parameters) + sum(outer)
    return replace(work, shard=Shard(owned, min(in_transit, work.trained_parameters - owned)))


def _tensor_sizes(block: Block, shape: ModelShape) -> list[int]:
    matrix, experts = block.expert_weights // 3, block.experts
    of_experts = [2 * matrix * experts, matrix * experts] if shape.fused_experts else [matrix] * 3 * experts
    return [*(inputs * outputs for inputs, outputs in block.linears()), *of_experts, block.small_weights]


def _outer_sizes(shape: ModelShape) -> list[int]:
    return [shape.head_weights] * (1 if shape.tied else 2) + [shape.table_weights, shape.outer_weights]
