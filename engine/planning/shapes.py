"""The sizes of a model that decide its memory and its speed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # the weight, its block's 8-bit scale, and that scale's own scale

Linears = tuple[tuple[int, int], ...]
"""Each layer's inputs and outputs."""


@dataclass(frozen=True)
class Family:
    """How a family's block differs from Llama's, as far as memory and time can tell."""

    block_norms: int = 2
    qk_norm: bool = False
    gated: bool = True
    fused_qkv: bool = False
    fused_gate: bool = False
    gated_attention: bool = False
    may_have_experts: bool = False
    overflows_fp16: bool = False
    spares_last_product: bool = True
    """No norm follows the block's last projection, so recomputing leaves it out."""


_GEMMA3 = Family(block_norms=4, qk_norm=True, overflows_fp16=True, spares_last_product=False)
_GEMMA4 = replace(_GEMMA3, may_have_experts=True)
_QWEN3_5 = Family(qk_norm=True, gated_attention=True, overflows_fp16=True)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(may_have_experts=True),
    "qwen2": Family(),
    "smollm3": Family(),
    "granite": Family(),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, may_have_experts=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "olmo2": Family(qk_norm=True, spares_last_product=False),
    "phi3": Family(fused_qkv=True, fused_gate=True),
    "gemma2": Family(block_norms=4, overflows_fp16=True, spares_last_product=False),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA3,
    "gemma4_unified_text": _GEMMA3,
    "gpt2": Family(gated=False, fused_qkv=True),
}
_ONLY_COUNTED = {"gpt_oss": Family()}
_UNKNOWN_FAMILY = _GEMMA3  # the hungriest known block, and no fp16


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type) or _ONLY_COUNTED.get(model_type, _UNKNOWN_FAMILY)


@dataclass(frozen=True, kw_only=True)
class Block:
    attention: Linears
    mlp: Linears
    """Its other linear layers, apart from experts."""
    heads: int
    q_width: int
    kv_width: int
    intermediate: int
    norms: int
    """Those as wide as the hidden states."""
    small_weights: int
    """In norms, biases and routers."""
    state: int = 0
    """Numbers in the state of linear attention; zero for ordinary attention."""
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    expert_weights: int = 0
    """Of one."""

    def linears(self, targets: str = "all") -> Linears:
        return self.attention if targets == "attention" else self.attention + self.mlp

    @cached_property
    def linear_weights(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linears())

    @property
    def matrix_weights(self) -> int:
        return self.linear_weights + self.experts * self.expert_weights

    @property
    def parameters(self) -> int:
        return self.matrix_weights + self.small_weights


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    model_type: str
    blocks: tuple[Block, ...]
    hidden: int
    head_dim: int
    """The widest."""
    vocab: int
    context: int
    tied: bool
    sliding_window: int | None
    soft_capped: bool
    stored_bytes: int
    """Bytes of an unquantised weight on disk."""
    prequantised: bool
    outer_weights: int
    """Outside the blocks and the tables: the last norm, and any projection of the embeddings."""
    table_weights: int = 0
    """In tables beside the embeddings and the head."""
    per_layer_width: int = 0
    """Of the inputs that each block gets from the embeddings, all together."""
    shared_width: int = 0
    """Of the keys and values that blocks leave for later ones."""
    fused_experts: bool = False
    """A block's experts are stored as one tensor, which is never shrunk to 4 bits."""

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def kinds(self) -> list[tuple[Block, int]]:
        """Each different block, and how many there are of it."""
        return list(Counter(self.blocks).items())

    def total(self, of: Callable[[Block], float]) -> float:
        return sum(of(block) * count for block, count in self.kinds)

    def most(self, of: Callable[[Block], int]) -> int:
        return max(of(block) for block, _ in self.kinds)

    @property
    def has_experts(self) -> bool:
        return any(block.experts for block, _ in self.kinds)

    @property
    def is_recurrent(self) -> bool:
        return any(block.state for block, _ in self.kinds)

    @cached_property
    def block_weights(self) -> int:
        """In all the blocks' matrices."""
        return int(self.total(lambda block: block.matrix_weights))

    @property
    def matrix_weights(self) -> int:
        """In the blocks' matrices, the embeddings and the head."""
        return self.block_weights + self.vocab * self.hidden * (1 if self.tied else 2)

    @cached_property
    def parameters(self) -> int:
        """Of the text model, as transformers counts them."""
        small = int(self.total(lambda block: block.small_weights))
        return self.matrix_weights + small + self.outer_weights + self.table_weights

    def adapter_weights(self, rank: int, targets: str, tokens: int = 0) -> int:
        targets = "attention" if self.has_experts else targets
        low_rank = rank * int(self.total(lambda block: sum(map(sum, block.linears(targets)))))
        return low_rank + tokens * self.hidden * (1 if self.tied else 2)
