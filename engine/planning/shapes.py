"""The sizes of a model that decide its memory, read from a plain config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from engine.errors import UserError

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # the weight, its block's 8-bit scale, and that scale's own scale


@dataclass(frozen=True)
class Family:
    """How a family's block differs from Llama's, as far as memory and time can tell."""

    block_norms: int = 2
    qk_norm: bool = False
    gated: bool = True
    fused_qkv: bool = False
    fused_gate: bool = False
    overflows_fp16: bool = False
    spares_last_product: bool = True
    """No norm follows the block's last projection, so recomputing leaves it out."""


_GEMMA3 = Family(block_norms=4, qk_norm=True, overflows_fp16=True, spares_last_product=False)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "smollm3": Family(),
    "granite": Family(),
    "qwen3": Family(qk_norm=True),
    "olmo2": Family(qk_norm=True, spares_last_product=False),
    "phi3": Family(fused_qkv=True, fused_gate=True),
    "gemma2": Family(block_norms=4, overflows_fp16=True, spares_last_product=False),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": Family(gated=False, fused_qkv=True),
}
_WITH_EXPERTS = {"mixtral": Family(), "gpt_oss": Family(), "qwen3_moe": Family(qk_norm=True)}  # only to be counted
_UNKNOWN_FAMILY = _GEMMA3  # the hungriest known block, and no fp16

# Gemma 3's published configs leave out whatever equals transformers' default.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_GPT2_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
}
_MOST = {"num_hidden_layers": 1024, "max_position_embeddings": 2**40, "sliding_window": 2**40}
_ALWAYS_BIASED = ("gpt2", "gpt_oss")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    tied: bool
    sliding_window: int | None
    soft_capped: bool
    stored_bytes: int
    """Bytes of an unquantised weight on disk."""
    prequantised: bool
    attention_bias: bool
    mlp_bias: bool
    experts: int
    """In each block, each as wide as `intermediate`. Zero for a dense model."""

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.model_type) or _WITH_EXPERTS.get(self.model_type, _UNKNOWN_FAMILY)

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def linears(self, targets: str = "all") -> list[tuple[int, int]]:
        """(inputs, outputs) of one block's linear layers."""
        return self._attention_linears if targets == "attention" else self._attention_linears + self._mlp_linears

    @cached_property
    def _attention_linears(self) -> list[tuple[int, int]]:
        qkv = [self.q_width, self.kv_width, self.kv_width]
        inward = [(self.hidden, width) for width in ([sum(qkv)] if self.family.fused_qkv else qkv)]
        return [*inward, (self.q_width, self.hidden)]

    @cached_property
    def _mlp_linears(self) -> list[tuple[int, int]]:
        ups = [self.intermediate] * (1 + self.family.gated)
        inward = [(self.hidden, width) for width in ([sum(ups)] if self.family.fused_gate else ups)]
        return [*inward, (self.intermediate, self.hidden)]

    @cached_property
    def block_weights(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linears())

    @property
    def matrix_weights(self) -> int:
        """All weights but norms, biases and position tables."""
        return self.layers * self.block_weights + self.vocab * self.hidden * (1 if self.tied else 2)

    @cached_property
    def parameters(self) -> int:
        """Of the text model, as transformers counts them."""
        kind, hidden = self.model_type, self.hidden
        biased = self._attention_linears[:-1] if kind == "qwen2" else self._attention_linears * self.attention_bias
        attention = sum(inputs * outputs for inputs, outputs in self._attention_linears) + sum(out for _, out in biased)
        attention += self.heads * (kind == "gpt_oss")  # its sinks
        mlp = sum((inputs + self.mlp_bias) * outputs for inputs, outputs in self._mlp_linears)
        if self.experts:
            mlp = self.experts * (mlp + hidden + self.mlp_bias)  # with the router
        norm = hidden * (1 if self.family.gated else 2)  # GPT-2's have a bias
        qk_norms = self.family.qk_norm * (self.q_width + self.kv_width if kind == "olmo2" else 2 * self.head_dim)
        tables = (self.vocab * (1 if self.tied else 2) + self.context * (kind == "gpt2")) * hidden
        return self.layers * (attention + mlp + self.family.block_norms * norm + qk_norms) + norm + tables

    def adapter_weights(self, rank: int, targets: str) -> int:
        return self.layers * rank * sum(inputs + outputs for inputs, outputs in self.linears(targets))


def shape_from_config(config: Mapping[str, Any], model: str) -> ModelShape:
    """Of a model that can be trained."""
    shape = any_shape(config, model)
    if shape.experts:
        raise UserError(f"{model} is a mixture of experts, which Trickletune cannot train. Choose a dense model.")
    return shape


def any_shape(config: Mapping[str, Any], model: str) -> ModelShape:
    model_type = str(config.get("model_type"))
    text = config.get("text_config")
    given = {**config, **(text if isinstance(text, dict) else {})}
    values: dict[str, Any] = dict(_GEMMA3_DEFAULTS) if model_type in ("gemma3", "gemma3_text") else {}
    values |= {_GPT2_NAMES.get(name, name): value for name, value in given.items() if value is not None}

    def size(name: str, default: int | None = None) -> int:
        value = values.get(name, default)
        if not isinstance(value, int) or not 1 <= value <= _MOST.get(name, 2**24):
            raise UserError(
                f"The config.json of {model} ({model_type}) gives no usable {name}, so it is not a language model "
                "that Trickletune can train. Choose one such as Llama, Qwen, Mistral, Phi, Gemma or SmolLM."
            )
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    slides = values.get("use_sliding_window", True) and values.get("sliding_window")
    return ModelShape(
        model_type=model_type,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("moe_intermediate_size", size("intermediate_size", 4 * hidden)),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", hidden // heads),
        vocab=size("vocab_size"),
        context=size("max_position_embeddings", 1024 if model_type == "gpt2" else 2048),
        tied=bool(values.get("tie_word_embeddings", model_type.startswith(("gemma", "gpt2", "smollm3")))),
        sliding_window=size("sliding_window") if slides else None,
        soft_capped=bool(given.get("attn_logit_softcapping", model_type == "gemma2")),
        stored_bytes=2 if values.get("dtype", values.get("torch_dtype")) in ("bfloat16", "float16") else 4,
        prequantised=_is_4bit(config.get("quantization_config"), model),
        attention_bias=bool(values.get("attention_bias", model_type in _ALWAYS_BIASED)),
        mlp_bias=bool(values.get("mlp_bias", model_type in _ALWAYS_BIASED)),
        experts=next((size(name) for name in _EXPERT_COUNTS if values.get(name)), 0),
    )


def _is_4bit(quantisation: Any, model: str) -> bool:
    if not quantisation:
        return False
    details = quantisation if isinstance(quantisation, dict) else {}
    method = details.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and details.get("load_in_4bit"):
        return True
    raise UserError(
        f"{model} is quantised with {'8-bit bitsandbytes' if method == 'bitsandbytes' else method}, which cannot be "
        "trained. Choose the original model, or its bnb-4bit version."
    )
