"""Reads a model's shape from its config.json, without importing transformers.

The planner runs in the app's process, and before any weights are downloaded, so it cannot build the model and look.
tests/planning/test_outlook.py checks each family's parameter count against transformers' own.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from trickletune.engine.errors import UserError
from trickletune.engine.planning.shapes import WRAPPERS, Block, GgufSizes, Linears, ModelShape, family_of
from trickletune.engine.weights.checkpoint import quantised_with
from trickletune.engine.weights.gguf.config import QUANT_METHOD
from trickletune.engine.weights.gguf.obstacles import export_obstacle

# Published configs may leave out whatever equals transformers' default.
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": _GEMMA_DEFAULTS | {"vocab_size": 262208, "sliding_window": 4096},
    "gemma4": _GEMMA_DEFAULTS
    | {"vocab_size": 262144, "sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
    "gemma4_unified": _GEMMA_DEFAULTS | {"vocab_size": 262144, "sliding_window": 1024, "global_head_dim": 512},
    "gpt2": {"tie_word_embeddings": True, "max_position_embeddings": 1024, "attention_bias": True, "mlp_bias": True},
    "gpt_oss": {"attention_bias": True, "mlp_bias": True},
    "qwen3_5": {"head_dim": 256, "full_attention_interval": 4},
    "smollm3": {"tie_word_embeddings": True},
}
# LLaVA's configs leave out even the main sizes of the text half, which are then those of the family's first 7B model.
_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_TEXT_HALF_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _7B | {"intermediate_size": 11008},
    "mistral": _7B | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _7B | {"vocab_size": 151936, "num_key_value_heads": 32, "max_position_embeddings": 32768},
}
_NEED_A_PICTURE = ("blip", "blip-2", "instructblip", "instructblipvideo", "kosmos-2", "kosmos-2.5")
_QUANTISATIONS = {
    "bitsandbytes": "8-bit bitsandbytes",
    "gptq": "GPTQ",
    "awq": "AWQ",
    "fp8": "FP8",
    "fbgemm_fp8": "FP8",
    "mxfp4": "MXFP4",
    "exl2": "ExLlama's EXL2",
    "exl3": "ExLlama's EXL3",
}
"""What people call each `quant_method`, where that differs."""
_KEY_ALIASES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
}
# A config is a file from the internet, so an absurd size must be refused before the planner loops over it.
_MAX_SIZES = {"num_hidden_layers": 1024, "max_position_embeddings": 2**40, "sliding_window": 2**40}
_MAX_OTHER_SIZE = 2**24
_GATED_MLP_NAMES: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
_GEMMA4_FULL_ATTENTION_INTERVAL = 6


def shape_from_config(config: Mapping[str, Any], model: str) -> ModelShape:
    """Return the shape of a model that can be trained, or refuse it. `model` is its name, for messages."""
    if reason := _why_no_causal_decoder(config):
        raise UserError(f"{model} {reason}, which Trickletune cannot train. Choose the text model it was made from.")
    shape = any_shape(config, model)
    if shape.has_experts and not shape.family.may_have_experts:
        raise UserError(
            f"{model} is a kind of mixture of experts ({shape.model_type}) that Trickletune cannot train. "
            "Choose a dense model, or a mixture of the Qwen, Gemma or Mixtral families."
        )
    return shape


def _why_no_causal_decoder(config: Mapping[str, Any]) -> str | None:
    """Return what keeps the text half from being one stack of blocks in which a token sees only those before it."""
    text = text_config if isinstance(text_config := config.get("text_config"), dict) else config
    if text.get("cross_attention_layers"):
        return "has blocks that look at pictures in between its text blocks"
    if config.get("model_type") == "paligemma" or text.get("use_bidirectional_attention") in (True, "all"):
        return "reads its prompt in both directions at once"
    if config.get("model_type") in _NEED_A_PICTURE:
        return "needs a picture with every prompt"
    return None


def any_shape(config: Mapping[str, Any], model: str) -> ModelShape:
    """Return a model's shape, even if it is a mixture of experts that cannot be trained."""
    return _ConfigReader(config, model).shape()


class _ConfigReader:
    """Builds a `ModelShape` block by block, as transformers would build the model."""

    def __init__(self, config: Mapping[str, Any], model: str) -> None:
        if not config.get("model_type"):
            raise UserError(
                f"The config.json of {model} names no model_type, so it is not a language model in transformers' "
                "format. Choose the original model."
            )
        self._model, self._model_type, self._config = model, _family_name(config), config
        self._architecture = self._model_type.removesuffix("_text").removesuffix("_moe")
        self._family = family_of(self._model_type)
        text_config = config.get("text_config")  # where a multimodal model keeps its language model's sizes
        self._as_written = {**config}
        if isinstance(text_config, dict):
            self._as_written |= _TEXT_HALF_DEFAULTS.get(self._model_type, {}) | text_config
            if config.get("tie_word_embeddings"):  # either of the two can tie them
                self._as_written["tie_word_embeddings"] = True
        given = {_KEY_ALIASES.get(key, key): value for key, value in self._as_written.items() if value is not None}
        self._values = _DEFAULTS.get(self._architecture, {}) | given
        if self._architecture == "gemma4_unified":  # its language model is Gemma 4 without per-layer inputs
            self._architecture, self._values["hidden_size_per_layer_input"] = "gemma4", 0
        self._hidden, self._layers = self._size("hidden_size"), self._size("num_hidden_layers")

    def _size(self, key: str, default: int | None = None, section: Any = None) -> int:
        """Return a positive whole number from the config, or from one section of it, or refuse the model."""
        value = (section if isinstance(section, dict) else self._values).get(key, default)
        if not isinstance(value, int) or not 1 <= value <= _MAX_SIZES.get(key, _MAX_OTHER_SIZE):
            raise UserError(
                f"The config.json of {self._model} ({self._model_type}) gives no usable {key}, so it is not a "
                "language model that Trickletune can train. Choose one such as Llama, Qwen, Mistral, Phi, Gemma or "
                "SmolLM."
            )
        return value

    def _size_or_zero(self, key: str) -> int:
        return self._size(key) if self._values.get(key) else 0

    def shape(self) -> ModelShape:
        """Return the whole model's shape, or refuse a config that lacks a size."""
        values, hidden = self._values, self._hidden
        blocks, vocab = tuple(map(self._block, range(self._layers))), self._size("vocab_size")
        context = self._size("max_position_embeddings", 2048)
        has_sliding_window = values.get("use_sliding_window", True) and values.get("sliding_window")
        quantisation = values.get("quantization_config") or values.get("quantization")  # the second is MLX's
        gguf = _gguf_sizes(quantisation)
        shape = ModelShape(
            model_type=self._model_type,
            blocks=blocks,
            hidden=hidden,
            head_dim=max(block.q_width // block.heads for block in blocks),
            vocab=vocab,
            context=context,
            tied=bool(values.get("tie_word_embeddings", self._architecture.startswith("gemma"))),
            sliding_window=self._size("sliding_window") if has_sliding_window else None,
            soft_capped=bool(self._as_written.get("attn_logit_softcapping", self._architecture == "gemma2")),
            stored_bytes=2 if values.get("dtype", values.get("torch_dtype")) in ("bfloat16", "float16") else 4,
            prequantised=not gguf and _is_4bit(quantisation, self._model),
            gguf=gguf,
            gguf_obstacle=None if gguf else _gguf_obstacle(self._config),
            outer_weights=self._norm_weights,
            table_weights=context * hidden if self._architecture == "gpt2" else 0,
        )
        if self._architecture == "qwen3_5":
            return replace(shape, fused_experts=shape.has_experts)
        return self._with_gemma4_additions(shape) if self._architecture == "gemma4" else shape

    def _with_gemma4_additions(self, shape: ModelShape) -> ModelShape:
        """Add Gemma 4's per-layer embeddings, and the keys and values that it shares for each type of layer."""
        per_layer = self._size_or_zero("hidden_size_per_layer_input")
        kv_widths = {self._layer_type(index): block.kv_width for index, block in enumerate(shape.blocks)}
        projection_and_norm = self._layers * per_layer * self._hidden + per_layer
        return replace(
            shape,
            outer_weights=self._hidden + projection_and_norm,
            table_weights=self._size("vocab_size_per_layer_input", 262144) * self._layers * per_layer,
            per_layer_width=self._layers * per_layer,
            shared_kv_width=2 * sum(kv_widths.values()),
            fused_experts=True,
        )

    @property
    def _norm_weights(self) -> int:
        """The number of weights in one norm of the hidden states. GPT-2's LayerNorm has a bias too."""
        return 2 * self._hidden if self._architecture == "gpt2" else self._hidden

    def _layer_type(self, index: int) -> str:
        """Return a block's entry in `layer_types`, or what transformers fills in where the config has none."""
        types = self._values.get("layer_types")
        if isinstance(types, list) and len(types) == self._layers:
            return str(types[index])
        number = index + 1
        if self._architecture == "qwen3_5" and number % self._size("full_attention_interval"):
            return "linear_attention"
        if self._architecture == "gemma4" and number % _GEMMA4_FULL_ATTENTION_INTERVAL and number < self._layers:
            return "sliding_attention"
        return "full_attention"

    def _block(self, index: int) -> Block:
        """Return one decoder block: its attention, then its MLP or experts, and then its norms."""
        recurrent = self._architecture == "qwen3_5" and self._layer_type(index) == "linear_attention"
        block = self._linear_attention() if recurrent else self._attention(index)
        block = self._with_experts(block, index) if self._has_experts(index) else self._with_mlp(block, index)
        if self._architecture == "gemma4" and (per_layer := self._size_or_zero("hidden_size_per_layer_input")):
            names = (*block.names, "per_layer_input_gate", "per_layer_projection")
            gate_and_projection = ((self._hidden, per_layer), (per_layer, self._hidden))
            block = replace(block, mlp=block.mlp + gate_and_projection, names=names, norms=block.norms + 1)
        return replace(block, small_weights=block.small_weights + block.norms * self._norm_weights)

    def _uses_shared_kv(self, index: int) -> bool:
        """Return whether a block takes its keys and values from an earlier one, as Gemma 4's last blocks may."""
        return self._architecture == "gemma4" and index >= self._layers - self._size_or_zero("num_kv_shared_layers")

    def _attention(self, index: int) -> Block:
        """Return a block that has only its softmax attention so far."""
        family, hidden, heads = self._family, self._hidden, self._size("num_attention_heads")
        head_dim, kv_heads = self._size("head_dim", hidden // heads), self._size("num_key_value_heads", heads)
        kv_projections = 2
        if self._architecture == "gemma4" and self._layer_type(index) == "full_attention":
            head_dim, kv_heads = self._gemma4_global_heads(index, head_dim, kv_heads)
            if self._values.get("attention_k_eq_v"):
                kv_projections = 1
        if self._uses_shared_kv(index):
            kv_projections = 0

        q_width, kv_width = heads * head_dim, kv_heads * head_dim
        widths = [2 * q_width if family.gated_attention else q_width] + [kv_width] * kv_projections
        names = (*("q_proj", "k_proj", "v_proj")[: len(widths)], "o_proj")
        if family.fused_qkv:
            widths, names = [sum(widths)], ("qkv_proj", "o_proj") if family.gated_mlp else ("c_attn", "c_proj")
        linears = (*((hidden, width) for width in widths), (q_width, hidden))

        small_weights = 0
        if self._architecture == "qwen2":  # it always has biases, except on the output projection
            small_weights += _bias_weights(linears[:-1])
        elif self._values.get("attention_bias"):
            small_weights += _bias_weights(linears)
        if self._architecture == "olmo2":  # it normalises queries and keys across all the heads
            small_weights += q_width + kv_width
        elif family.qk_norm:
            small_weights += 2 * head_dim if kv_projections else head_dim
        if self._architecture == "gpt_oss":  # each head has an attention sink
            small_weights += heads
        return Block(
            attention=linears,
            mlp=(),
            names=names,
            heads=heads,
            q_width=q_width,
            kv_width=kv_width,
            intermediate=0,
            norms=family.block_norms,
            small_weights=small_weights,
        )

    def _gemma4_global_heads(self, index: int, head_dim: int, kv_heads: int) -> tuple[int, int]:
        """Return the head dimension and key-value heads of a full-attention block, given those of a sliding one."""
        if isinstance(by_layer := self._values.get("per_layer_config"), dict):
            # Its keys are the blocks' indices, which may be padded with zeros.
            sections = (value for key, value in by_layer.items() if str(key).lstrip("0") == str(index).lstrip("0"))
            section: Any = next(sections, {})
            return self._size("head_dim", head_dim, section), self._size("num_key_value_heads", kv_heads, section)
        if self._values.get("attention_k_eq_v"):
            kv_heads = self._size("num_global_key_value_heads", kv_heads)
        return self._size("global_head_dim"), kv_heads

    def _linear_attention(self) -> Block:
        """Return a block that has only Qwen3.5's linear attention (a Gated DeltaNet) so far."""
        heads, head_dim = self._size("linear_num_value_heads", 32), self._size("linear_value_head_dim", 128)
        key_dim, value_width = self._size("linear_key_head_dim", 128), heads * head_dim
        qkv_width = 2 * self._size("linear_num_key_heads", 16) * key_dim + value_width
        widths = (qkv_width, value_width, heads, heads)  # then the output gate, the write strength and the decay
        convolution = qkv_width * self._size("linear_conv_kernel_dim", 4)
        return Block(
            attention=(*((self._hidden, width) for width in widths), (value_width, self._hidden)),
            mlp=(),
            names=("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
            heads=heads,
            q_width=value_width,
            kv_width=0,
            intermediate=0,
            norms=self._family.block_norms,
            small_weights=convolution + 2 * heads + head_dim,  # with each head's two decay parameters, and a norm
            recurrent_state=value_width * key_dim,
        )

    def _mlp_width(self, index: int) -> int:
        width = self._size("intermediate_size", 4 * self._hidden)
        return 2 * width if self._values.get("use_double_wide_mlp") and self._uses_shared_kv(index) else width

    def _with_mlp(self, block: Block, index: int) -> Block:
        """Add a dense MLP to a block."""
        hidden, width = self._hidden, self._mlp_width(index)
        widths = [width, width] if self._family.gated_mlp else [width]
        names = _GATED_MLP_NAMES if self._family.gated_mlp else ("c_fc", "c_proj")
        if self._family.fused_gate_up:
            widths, names = [sum(widths)], ("gate_up_proj", "down_proj")
        mlp = (*((hidden, each) for each in widths), (width, hidden))
        biases = _bias_weights(mlp) if self._values.get("mlp_bias") else 0
        return replace(
            block, mlp=mlp, names=block.names + names, intermediate=width, small_weights=block.small_weights + biases
        )

    def _has_experts(self, index: int) -> bool:
        """Return whether a block has experts. In some mixtures, only some of the blocks do."""
        dense_layers = self._values.get("mlp_only_layers")
        if isinstance(dense_layers, list) and index in dense_layers:
            return False
        if self._architecture == "gemma4" and not self._values.get("enable_moe_block"):
            return False
        return self._size_or_zero("num_experts") > 0 and (index + 1) % self._size("decoder_sparse_step", 1) == 0

    def _with_experts(self, block: Block, index: int) -> Block:
        """Add experts and their router to a block."""
        hidden, experts = self._hidden, self._size("num_experts")
        width = self._size("moe_intermediate_size", self._mlp_width(index))
        if self._architecture == "gemma4":
            # Its experts work beside a dense MLP, with three more norms. Its router is a linear layer with two scales.
            block = self._with_mlp(block, index)
            block = replace(
                block, mlp=(*block.mlp, (hidden, experts)), names=(*block.names, "proj"), norms=block.norms + 3
            )
            small_weights = hidden + experts
        else:
            if shared := self._size_or_zero("shared_expert_intermediate_size"):  # a gated MLP that every token takes
                mlp = ((hidden, shared), (hidden, shared), (shared, hidden), (hidden, 1))
                names = (*block.names, *_GATED_MLP_NAMES, "shared_expert_gate")
                block = replace(block, mlp=mlp, names=names, intermediate=shared)
            small_weights = experts * hidden  # the router
            if self._values.get("mlp_bias"):  # each expert has a bias in the router and in its three layers
                small_weights += experts * (1 + 2 * width + hidden)
        return replace(
            block,
            small_weights=block.small_weights + small_weights,
            experts=experts,
            active_experts=min(experts, self._size("num_experts_per_tok", 2)),
            expert_width=width,
            expert_weights=3 * hidden * width,
        )


def _family_name(config: Mapping[str, Any]) -> str:
    """Return the `model_type`, or that of the text half if it is a tested wrapper's."""
    model_type, text_config = str(config["model_type"]), config.get("text_config")
    if model_type not in WRAPPERS:
        return model_type
    named = str(text_config.get("model_type", model_type)) if isinstance(text_config, dict) else model_type
    # Qwen's wrappers have text models of their own, which differ from the family's only in a picture's positions.
    return WRAPPERS[model_type] if named.startswith(model_type) else named


def _gguf_obstacle(config: Mapping[str, Any]) -> str | None:
    try:
        return export_obstacle(config)
    except (LookupError, TypeError, AttributeError, ValueError):  # a config from the internet may hold anything
        return None


def _bias_weights(linears: Linears) -> int:
    return sum(outputs for _, outputs in linears)


def _gguf_sizes(quantisation: Any) -> GgufSizes | None:
    """Return the sizes that `gguf_config` has put into a `quantization_config`, if it is one of those."""
    with suppress(ValidationError):
        if isinstance(quantisation, dict) and quantisation.get("quant_method") == QUANT_METHOD:
            return GgufSizes.model_validate(quantisation)
    return None


def _is_4bit(quantisation: Any, model: str) -> bool:
    """Return whether a `quantization_config` is bitsandbytes' 4-bit one, and refuse any other quantisation."""
    if not quantisation:
        return False
    details = quantisation if isinstance(quantisation, dict) else {}
    method = str(details.get("quant_method") or _unnamed_method(details))
    if method == "bitsandbytes" and details.get("load_in_4bit"):
        return True
    raise quantised_with(_QUANTISATIONS.get(method.lower(), method), model)


def _unnamed_method(details: Mapping[str, Any]) -> str:
    """Tell a quantisation by its settings, since MLX and the early releases of some others state no `quant_method`."""
    signs = {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "desc_act": "gptq", "zero_point": "awq"}
    signs["bits"] = "MLX"
    return next((method for key, method in signs.items() if key in details), "an unknown method")
