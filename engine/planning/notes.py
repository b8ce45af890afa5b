"""Words what a user should know about a plan that fits."""

from collections.abc import Iterator

from trickletune.engine.planning.fitting import Fitter
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.memory import scratch_bytes
from trickletune.engine.planning.shapes import FAMILIES
from trickletune.engine.planning.stages import training_stages
from trickletune.engine.planning.workload import int8_copy_bytes
from trickletune.engine.units import GIB, size_text


def plan_notes(fitter: Fitter, layout: Layout, updates: int | None, special_tokens: int) -> Iterator[str]:
    """Yield a sentence about each choice in the plan that the user may not expect."""
    settings, work, target = fitter.settings, fitter.work, fitter.target
    shape, layers = work.shape, work.shape.layers
    if target.gpu_fault:
        yield f"It trains on the processor, because PyTorch cannot use the GPU ({target.gpu_fault})."
    if layout.resident == layers:
        yield f"All {layers} of the model's blocks stay in memory."
    else:
        yield f"{layers - layout.resident} of the model's {layers} blocks are read from disk as they are needed."
    if settings.training_method.trains_in_stages:
        yield _stages_text(training_stages(settings, layers), updates)
    if work.rollouts:
        yield (
            f"Each update writes {settings.group_size} replies to each of {settings.batch} prompts. The time is for "
            f"replies that all reach the limit of {settings.reply_tokens:,} tokens, so shorter ones take less."
        )
    if shape.has_experts and not work.trains_base_weights:
        yield "It is a mixture of experts, so the adapter goes on attention alone."
    if target.processes > 1:
        yield f"Each of {target.processes} processes needs this much, and takes a share of every update."
    if work.shard:
        yield "The gradients and the optimizer's state are divided among them."
    if settings.batch and settings.batch < target.processes:
        yield f"An update has too few examples to keep them all busy. Set batch to {target.processes} or more."
    if settings.train_tokens and not settings.trains_special_tokens:
        yield "The elevator cannot teach chat markers. Teach them afterwards, with LoRA."
    if settings.train_tokens and not work.trains_base_weights and special_tokens:
        yield f"It also trains the {special_tokens} markers and added tokens that the examples use."
    if settings.memory_gib and settings.memory_gib * GIB > target.free_bytes:
        yield "Less memory is free than the limit that you set, so the plan uses what is free."
    if work.int8:
        yield f"Faster arithmetic (int8) keeps a {size_text(int8_copy_bytes(shape))} copy of the model on the disk."
    if layout.offload == "disk":
        yield f"Up to {scratch_bytes(work, layout) / GIB:.1f} GiB of working data goes to a scratch file."
    if layout.optimizer == "adamw8bit" and settings.optimizer == "auto":
        yield "The optimizer keeps its state in 8 bits, to fit."
    if shape.gguf_obstacle:
        yield no_gguf_text(shape.gguf_obstacle)
    if shape.model_type not in FAMILIES:
        yield f"{shape.model_type} is an untested family: it trains only if it passes the self-check."


def no_gguf_text(obstacle: str) -> str:
    return (
        f"This model cannot be exported as GGUF, or added to Ollama, because {obstacle}. It can be exported for "
        "transformers."
    )


def _stages_text(stages: list[range], updates: int | None) -> str:
    """Describe the elevator's stages, or warn that the run is too short to reach them all."""
    if updates and updates < len(stages):
        return (
            f"The elevator has {len(stages)} stages and only {updates} updates, so it will not reach its last stage. "
            f"Train for {len(stages)} updates or more."
        )
    each = f", for about {round(updates / len(stages)):,} of the {updates:,} updates each" if updates else ""
    return f"The elevator trains {len(stages[0])} of them at a time, in {len(stages)} stages{each}."
