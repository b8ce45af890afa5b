"""Estimates the disk space that a model and a run need."""

from trickletune.engine.data.order import total_updates
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.search import MOST_TRIALS
from trickletune.engine.planning.shapes import NF4_BYTES, ModelShape
from trickletune.engine.planning.workload import int8_copy_bytes
from trickletune.engine.settings import CHECKPOINTS_KEPT
from trickletune.engine.units import GIB

_COPIES_IN_A_CHECKPOINT = 3  # the trained weights and Adam's two moments


def model_bytes(shape: ModelShape, quantised: bool = False) -> int:
    """Return the size of the text model's weight files, as published or as a 4-bit copy."""
    if shape.gguf:
        return shape.gguf.file_bytes
    quantised_weights = 0
    if quantised or shape.prequantised:
        quantised_weights = shape.sum_over_blocks(
            lambda block: block.linear_weights if shape.fused_experts else block.matrix_weights
        )
    return int(quantised_weights * NF4_BYTES + (shape.parameters - quantised_weights) * shape.stored_bytes)


def copy_bytes(plan: Plan, shape: ModelShape) -> int:
    """Return the size of the 4-bit copy that the plan has to make, or zero if it needs none."""
    if plan.settings.training_method.quantises_base and not shape.prequantised:
        return model_bytes(shape, quantised=True)
    return 0


def int8_bytes(plan: Plan, shape: ModelShape) -> int:
    """Return the size of the int8 copy that the plan has to make, or zero if it needs none."""
    return int8_copy_bytes(shape) if plan.settings.dtype == "int8" else 0


def run_bytes(plan: Plan, shape: ModelShape, examples: int, saved: int = 0) -> int:
    """Return the space for the scratch file, the result, the elevator's store and the checkpoints.

    `saved` is the number of checkpoints that are on the disk already, and so need no more space.
    """
    settings, method = plan.settings, plan.settings.training_method
    checkpoints = CHECKPOINTS_KEPT + 2  # the latest few, the best one, and one that is being written
    if settings.keep_every and settings.batch and (settings.steps or settings.epochs):
        checkpoints += total_updates(examples, settings.batch, settings.epochs, settings.steps) // settings.keep_every
    if settings.search_minutes and not saved:  # each trial has checkpoints, but fewer of them survive a longer round
        checkpoints += MOST_TRIALS
    copies = _COPIES_IN_A_CHECKPOINT * max(1, checkpoints - saved)
    if not method.trains_base_weights:
        return int((plan.scratch_gib + (1 + copies) * plan.parts["adapter"]) * GIB)
    size = int((plan.scratch_gib + copies * plan.parts["trained weights"]) * GIB) + model_bytes(shape)
    if method.trains_in_stages:  # each sweep writes every block anew, and older checkpoints still need the old ones
        size += min(settings.sweeps, checkpoints) * shape.block_weights * shape.stored_bytes
    return size
