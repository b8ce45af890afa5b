"""A transformers model in llama.cpp's terms: its settings, and each tensor's name and order.

llama.cpp fixes much in code that transformers reads from the config. A model that differs there is refused.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gguf
import torch
from torch import Tensor
from trickletune.engine.export.request import CannotWrite
from trickletune.engine.export.tuned import Piece, TunedModel, Weight
from trickletune.engine.weights.meta_model import MetaModel, experts_in

_Arch = gguf.MODEL_ARCH
_ARCHITECTURES = {
    "llama": _Arch.LLAMA,
    "mistral": _Arch.LLAMA,
    "mixtral": _Arch.LLAMA,
    "qwen2": _Arch.QWEN2,
    "qwen3": _Arch.QWEN3,
    "qwen3_moe": _Arch.QWEN3MOE,
    "gemma2": _Arch.GEMMA2,
    "gemma3": _Arch.GEMMA3,
    "gemma3_text": _Arch.GEMMA3,
    "phi3": _Arch.PHI3,
}
_ROPE_TYPES = {_Arch.LLAMA: ("llama3", "linear"), _Arch.GEMMA3: ("linear",), _Arch.PHI3: ("longrope",)}
_GEMMA_27B_LAYERS = {_Arch.GEMMA2: 46, _Arch.GEMMA3: 62}  # by which llama.cpp knows to scale attention otherwise
_GEMMA_PERIODS = {_Arch.GEMMA2: 2, _Arch.GEMMA3: 6}


@dataclass(frozen=True)
class Converted:
    """A weight as llama.cpp wants it."""

    weights: list[Weight]
    """A single weight, or the same weight of each of a block's experts, to be stacked."""
    convert: Callable[[Tensor], Tensor] = lambda rows: rows
    """Maps rows as transformers has them to rows as llama.cpp has them. It must be affine."""
    multiple: int = 1
    """`convert` needs a multiple of this many rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.weights[0].shape
        return (len(self.weights), *shape) if len(self.weights) > 1 else shape

    def pieces(self) -> Iterator[Piece]:
        for base, change in (piece for weight in self.weights for piece in weight.pieces(self.multiple)):
            converted = None if change is None else self.convert(change) - self.convert(torch.zeros_like(change))
            yield Piece(self.convert(base), converted)


def _are_equal(one: Weight, other: Weight) -> bool:
    pairs = zip(one.pieces(), other.pieces(), strict=False)
    return one == other or all(torch.equal(mine.value, theirs.value) for mine, theirs in pairs)


@dataclass
class Architecture:
    """A model's architecture as GGUF describes it. Creating one raises `CannotWrite` if llama.cpp would differ."""

    meta_model: MetaModel
    settings: dict[str, int | float | str] = field(default_factory=dict)
    """The metadata, under GGUF's keys without the architecture's name in front."""
    rope_tables: dict[str, Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    short_context: int | None = None
    """The context to ask for, where a longer one would change the positions of even a short prompt."""

    def __post_init__(self) -> None:
        if self.meta_model.model_type not in _ARCHITECTURES:
            raise CannotWrite(f"it is a {self.meta_model.model_type} model, and not one of {', '.join(_ARCHITECTURES)}")
        self._arch, self._decoder = _ARCHITECTURES[self.meta_model.model_type], self.meta_model.model.get_decoder()
        self._config = config = self.meta_model.model.config.get_text_config()
        self._head_dim: int = self._decoder.layers[0].self_attn.head_dim
        self._is_gemma = self._arch in _GEMMA_PERIODS
        self._refuse_oddities()
        self.settings |= {
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "block_count": config.num_hidden_layers,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self._head_dim,
            "attention.value_length": self._head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }
        self._describe_rope()
        if experts := list(experts_in(self._decoder)):
            self._describe_experts(experts)
        if self._is_gemma:
            self._describe_gemma()
        else:
            self._limit_to_window()
        if config is not self.meta_model.model.config:
            self.notes.append("The GGUF holds the text half of the model. It cannot see pictures.")

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self._arch]

    def _refuse_oddities(self) -> None:
        config = self._config
        activation = config.hidden_activation if self._is_gemma else config.hidden_act
        if activation != ("gelu_pytorch_tanh" if self._is_gemma else "silu"):
            raise CannotWrite(f"its activation is {activation}, and llama.cpp's for {self.name} is another")
        if self._arch != _Arch.LLAMA and getattr(config, "attention_bias", False):
            raise CannotWrite(f"its attention has biases, which llama.cpp's {self.name} lacks")
        full_width = self._head_dim * config.num_attention_heads == config.hidden_size
        if self._arch in (_Arch.QWEN2, _Arch.PHI3) and not full_width:
            raise CannotWrite(f"its heads are not as wide as llama.cpp takes those of {self.name} to be")

    def _describe_rope(self) -> None:
        rope: dict[str, Any] = self._config.rope_parameters
        if self._arch == _Arch.GEMMA3:
            local, rope = rope["sliding_attention"], rope["full_attention"]
            if local["rope_type"] != "default":
                raise CannotWrite(f"its local layers have {local['rope_type']} rope scaling")
            # llama.cpp reads the first, and Ollama the second.
            self.settings |= dict.fromkeys(("rope.freq_base_swa", "rope.local.freq_base"), float(local["rope_theta"]))
        kind, rotary = rope["rope_type"], self._decoder.rotary_emb
        if kind not in ("default", *_ROPE_TYPES.get(self._arch, ())):
            raise CannotWrite(f"it is a {self.name} model with {kind} rope scaling")
        rotary_dim = 2 * len(rotary.inv_freq) if self._arch == _Arch.PHI3 else self._head_dim
        self.settings |= {"rope.dimension_count": rotary_dim, "rope.freq_base": float(rope["rope_theta"])}
        if kind == "linear":
            self.settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        elif kind == "llama3":
            self.rope_tables["rope_freqs"] = (
                rope["rope_theta"] ** -(torch.arange(0, rotary_dim, 2) / rotary_dim) / rotary.inv_freq
            )
        elif kind == "longrope":
            self.short_context = rope["original_max_position_embeddings"]
            self.settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
            self.settings["rope.scaling.attn_factor"] = float(rotary.attention_scaling)
            for length in ("long", "short"):
                self.rope_tables[f"rope_factors_{length}"] = torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)

    def _describe_experts(self, experts: list[Any]) -> None:
        config, locations = self._config, self.meta_model.locate_experts(experts[0])
        if len(experts) < config.num_hidden_layers or not getattr(config, "norm_topk_prob", True):
            raise CannotWrite(f"its experts are not arranged and weighted as llama.cpp's {self.name} has them")
        if locations[0][0].first_row is not None:
            raise CannotWrite("its experts are not stored one by one")
        self.settings |= {
            "expert_count": len(locations),
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": locations[0][0].shape[0],
        }

    def _limit_to_window(self) -> None:
        """llama.cpp has no sliding window for these families. Within the window, that makes no difference."""
        window = getattr(self._config, "sliding_window", None)
        if self._arch == _Arch.PHI3:  # older versions insist on the key
            self.settings["attention.sliding_window"] = window or 0
        slides = "sliding_attention" in (getattr(self._config, "layer_types", None) or ["sliding_attention"])
        if window and slides and window < self._config.max_position_embeddings:
            self.settings["context_length"] = window
            self.notes.append(f"Its context is set to {window:,} tokens, the width of its sliding window.")

    def _describe_gemma(self) -> None:
        config, usual = self._config, _GEMMA_PERIODS[self._arch]
        slides = [kind == "sliding_attention" for kind in config.layer_types]
        periods = [usual, *range(1, len(slides) + 2)] if self._arch == _Arch.GEMMA3 else [usual]
        period = next((n for n in periods if slides == [(index + 1) % n > 0 for index in range(len(slides))]), None)
        if period is None or getattr(config, "use_bidirectional_attention", False):
            raise CannotWrite(f"its layers attend in a pattern that llama.cpp's {self.name} lacks")
        if period != usual:
            self.settings["attention.sliding_window_pattern"] = period
        self.settings["attention.sliding_window"] = config.sliding_window
        for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
            value = getattr(config, cap)
            if self._arch == _Arch.GEMMA2 and not value:
                raise CannotWrite(f"it has no {cap}, which llama.cpp's gemma2 always applies")
            if value and (self._arch, cap) != (_Arch.GEMMA3, "attn_logit_softcapping"):  # transformers ignores that one
                self.settings[cap] = float(value)

    def tensors(self, model: TunedModel) -> dict[str, Converted]:
        """Return the model's tensors under GGUF's names."""
        names, meta_model = gguf.get_tensor_name_map(self._arch, self._config.num_hidden_layers), model.meta_model
        prefix, head = self.meta_model.names[self._decoder], f"{meta_model.names[meta_model.head]}.weight"
        tensors = {}
        for block, experts in enumerate(experts_in(self._decoder)):
            for part, locations in zip(
                ("gate", "up", "down"), zip(*self.meta_model.locate_experts(experts), strict=True), strict=True
            ):
                tensors[f"blk.{block}.ffn_{part}_exps.weight"] = Converted(
                    [model.weight(each.name) for each in locations]
                )
        for inner in (inner for inner, _ in self._decoder.named_parameters() if ".experts." not in inner):
            name = names.get_name(f"model.{inner}", try_suffixes=(".weight", ".bias"))
            if name is None:
                raise CannotWrite(f"llama.cpp's {self.name} has no place for {inner}")
            tensors[name] = self._converted(name, model.weight(f"{prefix}.{inner}"))
        # A config may say that the head is tied while the files hold another. transformers then uses that one.
        has_own_head = not _are_equal(model.weight(head), tensors["token_embd.weight"].weights[0])
        if has_own_head or not meta_model.tied:
            if self._arch != _Arch.GEMMA2:
                tensors["output.weight"] = Converted([model.weight(head)])
            elif meta_model.tied or not self.meta_model.tied:  # otherwise it is only the embeddings, in 4 bits
                raise CannotWrite("it has an output layer of its own, and llama.cpp's gemma2 uses the embeddings")
        return tensors

    def _converted(self, name: str, weight: Weight) -> Converted:
        kind, width = name.split(".")[-2], self._head_dim
        if self._arch == _Arch.LLAMA and kind in ("attn_q", "attn_k"):
            # transformers rotates a head's first half with its second; llama.cpp's llama rotates neighbours.
            return Converted(
                [weight], lambda rows: rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2), width
            )
        if not self._is_gemma:
            return Converted([weight])
        config = self._config
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[self._arch]
        fixed = config.hidden_size // config.num_attention_heads if is_27b else width
        last_of_queries = "attn_q" if self._arch == _Arch.GEMMA2 else "attn_q_norm"
        factor = math.sqrt(fixed / config.query_pre_attn_scalar) if kind == last_of_queries else 1.0
        offset = 1.0 if kind.endswith("norm") else 0.0  # Gemma's norms multiply by one plus their weight
        return Converted([weight], lambda rows: (rows + offset) * factor)
