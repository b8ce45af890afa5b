"""Describes a model by the sizes that decide its memory and its speed. `configs.py` reads them from config.json."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from pydantic import BaseModel
from trickletune.engine.settings import comma_separated

FP32_BYTES = 4
DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
"""The bytes of one weight in NF4 with double quantisation (Dettmers et al., 2023, "QLoRA").

A weight takes 4 bits, every 64 weights share an 8-bit scale, and every 256 scales share an fp32 scale.
"""

Linears = tuple[tuple[int, int], ...]
"""Some linear layers, each given as (in_features, out_features)."""

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Family:
    """The ways in which a family's decoder block differs from Llama's, where they matter to memory or time."""

    block_norms: int = 2
    """The number of norms in a block that are as wide as the hidden states."""
    rms_norms: bool = True
    """Those are RMS norms, which the engine fuses unless base weights are trained."""
    pre_norms: bool = True
    """A norm comes just before attention and the MLP, so their first linear layers need not save their input."""
    qk_norm: bool = False
    """Queries and keys are normalised before attention."""
    gated_mlp: bool = True
    """The MLP multiplies an up projection by an activated gate projection, as SwiGLU does."""
    fused_qkv: bool = False
    """One linear layer computes the queries, the keys and the values."""
    fused_gate_up: bool = False
    """One linear layer computes both the gate and the up projection."""
    gated_attention: bool = False
    """The query projection is twice as wide, and its second half gates attention's output."""
    may_have_experts: bool = False
    """The engine can train this family's mixtures of experts."""
    may_have_long_rope: bool = False
    """Long and short sequences may get different rotary frequencies, and then cannot share a prefix."""
    overflows_fp16: bool = False
    """Its activations can exceed fp16's range, so a device without bf16 uses fp32."""
    ends_with_linear: bool = True
    """No norm follows the block's last projection, so no gradient needs its output and recomputation skips it."""

    @property
    def is_wholly_fused(self) -> bool:
        """The block is just like Llama's, so the engine's fused norms, rotary embedding and gating cover all of it."""
        return self == Family()


_GEMMA3 = Family(block_norms=4, qk_norm=True, overflows_fp16=True, ends_with_linear=False)
_GEMMA4 = replace(_GEMMA3, may_have_experts=True)
_QWEN3_5 = Family(qk_norm=True, gated_attention=True, overflows_fp16=True)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral3": Family(),
    "mixtral": Family(may_have_experts=True),
    "qwen2": Family(),
    "qwen2_moe": Family(may_have_experts=True),
    "smollm3": Family(),
    "granite": Family(),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, may_have_experts=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, may_have_experts=True),
    "qwen3_5_moe_text": replace(_QWEN3_5, may_have_experts=True),
    "olmo2": Family(pre_norms=False, qk_norm=True, ends_with_linear=False),
    "phi3": Family(fused_qkv=True, fused_gate_up=True, may_have_long_rope=True),
    "gemma2": Family(block_norms=4, overflows_fp16=True, ends_with_linear=False),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA3,
    "gemma4_unified_text": _GEMMA3,
    "gpt2": Family(rms_norms=False, gated_mlp=False, fused_qkv=True),
}
"""The tested families, by the `model_type` in config.json."""
WRAPPERS = {
    **dict.fromkeys(("llava", "llava_next", "llava_next_video", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("mistral3", "idefics2"), "mistral"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "llava_onevision", "internvl"), "qwen2"),
    "qwen3_vl": "qwen3",
}
"""The tested classes that put a vision tower before a text model, each with the family that it takes by default."""
_UNTRAINABLE_FAMILIES = {"gpt_oss": Family()}  # the catalogue lists these, so their parameters must be counted
_UNKNOWN_FAMILY = replace(_GEMMA3, rms_norms=False)  # the safe guess: it needs the most memory, and avoids fp16


def family_of(model_type: str) -> Family:
    """Return the family of a `model_type`, or a cautious guess for one that is not listed."""
    return FAMILIES.get(model_type) or _UNTRAINABLE_FAMILIES.get(model_type, _UNKNOWN_FAMILY)


def target_names(targets: str) -> list[str]:
    """Return the layers that a value of the `targets` setting names one by one, if it does."""
    return [] if targets in ("all", "attention") else comma_separated(targets)


@dataclass(frozen=True, kw_only=True)
class Block:
    """The sizes of one decoder block. A count of weights is a number of parameters, not of bytes."""

    attention: Linears
    """Attention's linear layers, with the output projection last."""
    mlp: Linears
    """The block's other linear layers, apart from experts."""
    names: tuple[str, ...]
    """The last part of transformers' name for each layer of `attention`, and then of `mlp`."""
    heads: int
    q_width: int
    """The number of query heads times the head dimension."""
    kv_width: int
    """The number of key-value heads times the head dimension."""
    intermediate: int
    """The width of the dense MLP, or zero if the block has only experts."""
    norms: int
    """The number of norms that are as wide as the hidden states."""
    small_weights: int
    """The number of weights in norms, biases and routers. They are never streamed or quantised."""
    recurrent_state: int = 0
    """The number of values in linear attention's state for one sequence, or zero for softmax attention."""
    experts: int = 0
    active_experts: int = 0
    """The number of experts that the router chooses for each token."""
    expert_width: int = 0
    expert_weights: int = 0
    """The number of weights in one expert's three matrices."""

    def linears(self, targets: str = "all") -> Linears:
        """Return the linear layers that a value of the `targets` setting selects."""
        every = self.attention + self.mlp
        if not (wanted := target_names(targets)):
            return self.attention if targets == "attention" else every
        return tuple(linear for name, linear in zip(self.names, every, strict=True) if name in wanted)

    @cached_property
    def linear_weights(self) -> int:
        """The number of weights in the linear layers, without the experts."""
        return sum(inputs * outputs for inputs, outputs in self.linears())

    @cached_property
    def largest_linear_weights(self) -> int:
        return max(inputs * outputs for inputs, outputs in self.linears())

    @property
    def matrix_weights(self) -> int:
        """The number of weights in the linear layers and all the experts."""
        return self.linear_weights + self.experts * self.expert_weights

    @property
    def parameters(self) -> int:
        return self.matrix_weights + self.small_weights


class GgufSizes(BaseModel, frozen=True):
    """How a GGUF stores a model, as its header says. Its tensors differ in type, so a shape cannot tell their sizes."""

    label: str
    """The name of its mix of types, such as Q4_K_M."""
    main_type: str
    """The type that holds the most weights, such as Q4_K."""
    file_bytes: int
    block_bytes: int
    """This and the next three are the sizes of `workload.Sizes`."""
    unit_bytes: int
    expert_bytes: int
    head_bytes: int


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes of a model. For a multimodal checkpoint, they cover only the text model."""

    model_type: str
    """As in config.json, except that for one of `WRAPPERS` it is the text model's family."""
    blocks: tuple[Block, ...]
    hidden: int
    head_dim: int
    """The largest attention head dimension of any block."""
    vocab: int
    context: int
    """The most tokens that the model can read at a time."""
    tied: bool
    """The output head shares its weights with the embeddings."""
    sliding_window: int | None
    soft_capped: bool
    """Attention's scores pass through a tanh, as in Gemma 2, which torch's fused kernels cannot do."""
    stored_bytes: int
    """The bytes of one unquantised weight on disk."""
    prequantised: bool
    """The checkpoint is already in bitsandbytes' 4-bit format."""
    gguf: GgufSizes | None = None
    """The stored sizes, if the model is a GGUF."""
    gguf_obstacle: str | None = None
    """Why it could not be exported as GGUF, if its config says so."""
    outer_weights: int
    """The number of weights in the final norm and in any projection of the embeddings."""
    table_weights: int = 0
    """The number of weights in other embedding tables: GPT-2's positions, or Gemma 4's per-layer embeddings."""
    per_layer_width: int = 0
    """The width of Gemma 4's per-layer inputs for one token, summed over the blocks."""
    shared_kv_width: int = 0
    """The width of the keys and values that Gemma 4's blocks pass on to later blocks."""
    fused_experts: bool = False
    """A block's experts are stored as one tensor, which is never quantised."""

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def layers(self) -> int:
        """The number of decoder blocks."""
        return len(self.blocks)

    @cached_property
    def distinct_blocks(self) -> list[tuple[Block, int]]:
        """Each different block with its count. Most models have one or two, which keeps the planner's search quick."""
        return list(Counter(self.blocks).items())

    def sum_over_blocks(self, quantity: Callable[[Block], Number]) -> Number:
        return sum(quantity(block) * count for block, count in self.distinct_blocks)

    def max_over_blocks(self, quantity: Callable[[Block], int]) -> int:
        return max(quantity(block) for block, _ in self.distinct_blocks)

    @cached_property
    def has_experts(self) -> bool:
        return any(block.experts for block, _ in self.distinct_blocks)

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether any block uses linear attention."""
        return any(block.recurrent_state for block, _ in self.distinct_blocks)

    @cached_property
    def block_weights(self) -> int:
        """The number of weights in all the blocks' matrices."""
        return self.sum_over_blocks(lambda block: block.matrix_weights)

    @cached_property
    def small_weights(self) -> int:
        """The number of weights in all the blocks' norms, biases and routers."""
        return self.sum_over_blocks(lambda block: block.small_weights)

    @property
    def head_weights(self) -> int:
        """The number of weights in the output head, which has the shape (vocab, hidden)."""
        return self.vocab * self.hidden

    @property
    def matrix_weights(self) -> int:
        """The number of weights in the blocks' matrices, the embeddings and the head."""
        return self.block_weights + self.head_weights * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        """The number of parameters, as transformers counts them."""
        return self.matrix_weights + self.small_weights + self.outer_weights + self.table_weights

    def layer_names(self, attention_only: bool) -> set[str]:
        """Return the names by which the `targets` setting can choose linear layers."""
        blocks = (block for block, _ in self.distinct_blocks)
        return {name for block in blocks for name in block.names[: len(block.attention) if attention_only else None]}

    def adapter_weights(self, rank: int, targets: str, tokens: int = 0) -> int:
        """Count the weights of a LoRA adapter that also trains the embedding and head rows of so many tokens.

        Each adapted layer has A of shape (rank, in_features) and B of (out_features, rank). A mixture of experts is
        adapted in attention alone.
        """
        if target_names(targets) and self.model_type not in FAMILIES:  # whose names are not known
            targets = "all"
        if self.has_experts and targets == "all":
            targets = "attention"
        features = self.sum_over_blocks(
            lambda block: sum(inputs + outputs for inputs, outputs in block.linears(targets))
        )
        return rank * features + tokens * self.hidden * (1 if self.tied else 2)
