"""Estimates the memory that plain transformers + PEFT would need on a CUDA GPU, for comparison with ours.

The figure predicts `torch.cuda.max_memory_allocated`. As in our own memory model, each term is a tensor that exists.
The training loop is taken to be the plain one: full-length batches, outputs held through backward, fp32 adapters, and
`prepare_model_for_kbit_training` for QLoRA, which makes every unquantised weight fp32.
"""

from dataclasses import asdict, dataclass
from typing import Any

from trickletune.engine.methods import FULL, LORA, METHODS, QLORA
from trickletune.engine.planning.shapes import NF4_BYTES, Linears, ModelShape
from trickletune.engine.rules import setting, validate
from trickletune.engine.units import GIB, MIB

_FP32, _HALF = 4, 2
_CUBLAS_WORKSPACES = int(16.25 * MIB)  # one for the forward thread and one for the backward
_CACHING_ALLOCATOR = 1.15  # reserved bytes over allocated bytes; published runs range from 1.02 to 1.49


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The settings of a plain transformers + PEFT run that decide its memory."""

    method: str = setting(LORA.name, str, "What is trained.", LORA.name, QLORA.name, FULL.name)
    seq_len: int = setting(2048, int, "Tokens in each example.", low=1, high=2**24)
    rank: int = setting(16, int, "The adapter's size.", low=1, high=1024)
    targets: str = setting("all", str, "Which linear layers get an adapter.", "attention", "all")
    dtype: str = setting("bf16", str, "The number format that the model is loaded in.", "bf16", "fp16")
    optimizer: str = setting("adamw", str, "The optimizer.", "adamw", "adamw8bit")
    micro_batch: int = setting(1, int, "Examples that go through the model together.", low=1, high=65536)
    attention: str = setting("sdpa", str, "transformers' attention implementation.", "sdpa", "eager")
    double_quant: bool = setting(True, bool, "With qlora, also quantise the scales.")
    autocast: bool = setting(False, bool, "Compute under torch.autocast.")
    checkpointing: bool = setting(True, bool, "Recompute each block in backward.")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class StockPlan:
    """What such a run would need. `trickletune estimate --stack peft --json` prints these fields."""

    fits: bool | None
    """Whether it fits, or None without a GPU or a memory limit to compare with."""
    verdict: str
    tensors_gib: float
    peak_gib: float
    """The tensors together with the caching allocator's overhead."""
    parts: dict[str, float]
    tokens_per_s: None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def stock_plan(shape: ModelShape, stack: Stack, budget: float | None) -> StockPlan:
    """Estimate a plain run's memory, and compare it with a budget in bytes if there is one."""
    parts = _StockTensors(shape, stack).at_peak()
    tensors = sum(parts.values())
    parts["margin"] = tensors * (_CACHING_ALLOCATOR - 1)
    peak = tensors * _CACHING_ALLOCATOR
    verdict = f"Plain transformers + PEFT needs about {peak / GIB:.2f} GiB"
    if budget is not None:
        verdict += f", which {'fits' if peak <= budget else 'does not fit'} in {budget / GIB:.2f} GiB"
    return StockPlan(
        fits=None if budget is None else peak <= budget,
        verdict=f"{verdict}.",
        tensors_gib=tensors / GIB,
        peak_gib=peak / GIB,
        parts={name: size / GIB for name, size in parts.items()},
    )


class _StockTensors:
    """Counts the bytes of the tensors in a plain training step."""

    def __init__(self, shape: ModelShape, stack: Stack) -> None:
        self.shape, self.stack, self.method = shape, stack, METHODS[stack.method]
        # Every block is taken to be like the largest one with softmax attention.
        self.block = block = max(shape.blocks, key=lambda block: (not block.recurrent_state, block.matrix_weights))
        self.intermediate = block.intermediate + block.active_experts * block.expert_width
        self.tokens = stack.micro_batch * stack.seq_len
        trains_all, quantised = self.method.trains_base_weights, self.method.quantises_base

        # The bytes of one value differ from place to place.
        self.hidden_itemsize = _FP32 if quantised or (trains_all and stack.autocast) else _HALF
        """The size of a value in the unquantised weights, and in the hidden states between blocks."""
        self.matmul_itemsize = _HALF if stack.autocast else self.hidden_itemsize
        """The size of a value in attention and in the head."""
        self.mlp_itemsize = _FP32 if quantised else self.matmul_itemsize  # a 4-bit layer returns its input's format
        self.trained_itemsize = self.hidden_itemsize if trains_all else _FP32
        self.trained_weights = shape.parameters if trains_all else shape.adapter_weights(stack.rank, stack.targets)

        # Of torch's fused kernels, only the 16-bit one takes grouped heads, so fp32 falls back to plain products.
        # The published fp16 runs show no such fallback, and the estimate for fp16 follows them.
        falls_back = block.kv_width < block.q_width and self.matmul_itemsize == _FP32 and stack.dtype == "bf16"
        self.fused_attention = stack.attention != "eager" and not falls_back
        self.scores = 0 if self.fused_attention else self.tokens * block.heads * stack.seq_len
        """The number of attention scores that one block keeps: (micro_batch, heads, seq_len, seq_len)."""

    def at_peak(self) -> dict[str, float]:
        """Return the bytes of each part: what always exists, and what exists at the moment that needs most."""
        moment_bytes = 1 + _FP32 / 256 if self.stack.optimizer == "adamw8bit" else self.trained_itemsize
        persistent: dict[str, float] = {
            "libraries": _CUBLAS_WORKSPACES,
            "weights": self._weights(),
            "adapter": 0 if self.method.trains_base_weights else self.trained_weights * _FP32,
            "optimizer": 2 * moment_bytes * self.trained_weights,
        }
        alternatives = (self._at_loss(), self._in_last_block_backward(), self._at_optimizer_step())
        return persistent | max(alternatives, key=lambda parts: sum(parts.values()))

    def _weights(self) -> float:
        if not self.method.quantises_base:
            return self.shape.parameters * self.hidden_itemsize
        quantised = self.shape.sum_over_blocks(lambda block: block.linear_weights)  # transformers skips experts
        weight_bytes = NF4_BYTES if self.stack.double_quant else 0.5 + _FP32 / 64
        return (self.shape.parameters - quantised) * self.hidden_itemsize + quantised * weight_bytes

    @property
    def _logits(self) -> int:
        """The bytes of the (tokens, vocab) logits, which the model's output holds through the whole step."""
        return self.tokens * self.shape.vocab * self.matmul_itemsize

    def _at_loss(self) -> dict[str, float]:
        """Count the start of backward: the loss keeps fp32 log-probabilities, and makes two gradients of their size."""
        shape = self.shape
        bytes_per_logit = 3 * _FP32
        if shape.soft_capped:  # the cap makes one more gradient
            bytes_per_logit += self.matmul_itemsize
        activations = self._saved_by_forward() + self.tokens * shape.hidden * _FP32  # with the final norm's input
        if self.method.trains_base_weights:  # the gradients of that norm and of the head need their own inputs
            activations += 2 * self.tokens * shape.hidden * self.hidden_itemsize
        if self.hidden_itemsize > self.matmul_itemsize:  # autocast makes a 16-bit copy of the head
            activations += shape.head_weights * _HALF
        logits = self._logits + self.tokens * shape.vocab * bytes_per_logit
        return {"gradients": 0, "activations": activations, "logits": logits}

    def _in_last_block_backward(self) -> dict[str, float]:
        """Count backward in the last block, in its MLP or its attention, while all the others still wait."""
        attention, mlp = self._saved_by_attention(), self._saved_by_mlp()
        in_mlp: float = 2 * self.tokens * self.intermediate * self.mlp_itemsize + self._dequantised_matrix()
        # Softmax's backward holds its output, its gradient and their product, and makes a fourth tensor.
        fourth = _HALF if self.stack.dtype == "fp16" and self.hidden_itemsize == _HALF else _FP32
        in_attention: float = self.scores * (3 * _FP32 + fourth - self._saved_score_bytes())
        if self.stack.checkpointing:  # the block has just been recomputed
            in_mlp += attention + mlp
            in_attention += attention
        else:  # by the time that backward reaches attention, what the MLP saved has been freed
            in_attention -= mlp
        hidden_gradients = 2 * self.tokens * self.shape.hidden * self.hidden_itemsize
        return {
            "gradients": self.shape.head_weights * self.hidden_itemsize if self.method.trains_base_weights else 0,
            "activations": self._saved_by_forward() + hidden_gradients + max(in_mlp, in_attention),
            "logits": self._logits,
        }

    def _at_optimizer_step(self) -> dict[str, float]:
        """Count the step. torch's default AdamW works on all tensors at once, with a temporary as large as they are."""
        copies = 2 if self.stack.optimizer == "adamw" else 1
        gradients = copies * self.trained_weights * self.trained_itemsize
        return {"gradients": gradients, "activations": 0, "logits": self._logits}

    def _dequantised_matrix(self) -> int:
        """Count bitsandbytes' 16-bit copy of the largest matrix and, without autocast, the fp32 copy of that."""
        if not self.method.quantises_base:
            return 0
        return self.block.largest_linear_weights * (_HALF if self.stack.autocast else _HALF + _FP32)

    def _saved_by_forward(self) -> float:
        """Count what all the blocks hold at the end of the forward pass."""
        shape, stack = self.shape, self.stack
        size: float = stack.seq_len * 2 * shape.head_dim * self.hidden_itemsize  # the rotary tables
        if stack.attention == "eager":
            size += self.tokens * stack.seq_len * self.hidden_itemsize  # the causal mask
        if stack.checkpointing:
            return size + shape.layers * self.tokens * shape.hidden * self.hidden_itemsize
        return size + shape.layers * (self._saved_by_attention() + self._saved_by_mlp())

    def _saved_score_bytes(self) -> int:
        """Return the bytes that are saved for one score: the fp32 softmax, and any 16-bit copy of it."""
        return _FP32 + _HALF if self.matmul_itemsize == _HALF else _FP32

    def _saved_by_norm(self, width: int) -> int:
        """Count a norm's fp32 input for one token, and its normalised output if its weight is trained."""
        return width * (_FP32 + self.hidden_itemsize if self.method.trains_base_weights else _FP32)

    @property
    def _saved_input_itemsize(self) -> int:
        """The size of a value in a trained layer's saved input. Without autocast, PEFT casts that to fp32."""
        return self.matmul_itemsize if self.method.trains_base_weights or self.stack.autocast else _FP32

    def _saved_by_linears(self, linears: Linears) -> int:
        """Count trained layers' inputs for one token. Each saves its own cast, or they share the uncast original."""
        widths = [inputs for inputs, _ in linears]
        if self._saved_input_itemsize == self.hidden_itemsize:
            widths = [widths[0], widths[-1]]
        low_rank = 0 if self.method.trains_base_weights else len(linears) * self.stack.rank
        return (sum(widths) + low_rank) * self._saved_input_itemsize

    def _saved_by_attention(self) -> float:
        """Count what autograd holds for one block's attention."""
        block, family = self.block, self.shape.family
        takes_grouped_heads = self.fused_attention and self.matmul_itemsize == _HALF and self.stack.dtype == "bf16"
        qkv_width = block.q_width + 2 * (block.kv_width if takes_grouped_heads else block.q_width)
        per_token = family.block_norms // 2 * self._saved_by_norm(self.shape.hidden)
        per_token += qkv_width * self.matmul_itemsize + self._saved_by_linears(block.attention)
        if family.qk_norm:
            per_token += self._saved_by_norm(block.q_width + block.kv_width)
        if self.fused_attention and self._saved_input_itemsize != self.matmul_itemsize:
            per_token += block.q_width * self.matmul_itemsize  # the kernel's output, beside the next layer's cast of it
        return self.tokens * per_token + self.scores * self._saved_score_bytes()

    def _saved_by_mlp(self) -> float:
        """Count what autograd holds for one block's MLP, and autocast's copies of the block's trained weights."""
        block, family, trains_all = self.block, self.shape.family, self.method.trains_base_weights
        per_token = family.block_norms // 2 * self._saved_by_norm(self.shape.hidden)
        per_token += (3 if family.gated_mlp else 4) * self.intermediate * self.mlp_itemsize
        if block.mlp and (trains_all or self.stack.targets == "all"):
            per_token += self._saved_by_linears(block.mlp)
        size: float = self.tokens * per_token
        if self.stack.autocast:
            size += _HALF * (block.matrix_weights if trains_all else self.trained_weights / self.shape.layers)
        return size
