"""Describes a saved PEFT adapter without importing torch, and refuses one that the engine cannot continue from."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trickletune.engine.errors import UserError, shown_path
from trickletune.engine.files import read_json_object
from trickletune.engine.settings import comma_separated
from trickletune.engine.weights.checkpoint import ADAPTER_CONFIG_FILE, ADAPTER_FILE, Span, read_header

WEIGHTS_FILE, CONFIG_FILE = ADAPTER_FILE, ADAPTER_CONFIG_FILE
KEY_PREFIX = "base_model.model."
"""What PEFT puts before a layer's name in each key."""
ROWS_KEY = ".token_adapter.trainable_tokens_delta"
"""PEFT's suffix for an embedding table's trained rows. Despite the name, it holds their values and not a change."""
PER_LAYER_PROJECTION = ".per_layer_model_projection"
"""How the name ends of Gemma 4's one linear layer before its blocks, which PEFT's `all-linear` adapts too."""

TEXT_PREFIX, MULTIMODAL_PREFIX = "base_model.model.model.", "base_model.model.model.language_model."
"""How an adapter's keys start on a text-only class, and on the class that also sees pictures, as Qwen3.5 has both."""

_UNSUPPORTED_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "kasa_config": "KaSA",
    "lora_bias": "a LoRA bias (lora_bias)",
    "modules_to_save": "whole trained modules (modules_to_save)",
    "target_parameters": "adapted parameters (target_parameters)",
    "layer_replication": "replicated layers (layer_replication)",
}
_SUPPORTED_INITIALISATIONS = (
    True,
    False,
    "gaussian",
    "eva",
    "orthogonal",
)  # other initialisations alter the base model's weights
_KEY = re.compile(
    rf"{re.escape(KEY_PREFIX)}(?P<layer>.+?)"
    rf"(?:(?P<lora>\.lora_[AB]\.weight|\.lora_embedding_[AB])|(?P<rows>{re.escape(ROWS_KEY)})|(?:\.base_layer)?\.weight)"
)
_TABLE = re.compile(r"(?:^|\.)(?:embed_tokens|wte|lm_head)$")
_TOWER = re.compile(r"(?:model\.)?(?:\w*(?:vision|visual|audio|projector)\w*|connector)\.")
_EXPERTS = re.compile(r"\.(?:experts|(?:mlp|block_sparse_moe)\.gate)\.")
MERGE_IT = "Merge it into its model with PEFT's merge_and_unload, and train that model."


class SavedLayer(NamedTuple):
    """One adapted layer, under its name in the class that the adapter was made on."""

    name: str
    a: Span
    """(rank, inputs). A convolution's A and B have more dimensions."""
    b: Span
    """(outputs, rank)"""
    is_embedding: bool

    @property
    def keys(self) -> tuple[str, str]:
        return lora_keys(self.name, self.is_embedding)

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def inputs(self) -> int:
        return math.prod(self.a.shape[1:])

    @property
    def outputs(self) -> int:
        return self.b.shape[0]

    @property
    def is_of_a_table(self) -> bool:
        """Whether it adapts the embeddings or the head."""
        return bool(_TABLE.search(self.name))

    @property
    def is_of_the_projection(self) -> bool:
        return self.name.endswith(PER_LAYER_PROJECTION)

    @property
    def is_of_a_tower(self) -> bool:
        """Whether it adapts a part that takes pictures or sound."""
        return bool(_TOWER.match(self.name))


@dataclass(frozen=True)
class SavedAdapter:
    """The settings and the size of a saved LoRA adapter."""

    rank: int
    alpha: float
    rslora: bool
    targets: str
    weights: int
    """The number of weights in its file."""
    has_rows: bool
    """It also holds trained rows of the embeddings and the head."""
    layers: list[SavedLayer]
    rows: dict[str, str]
    """The key of each table's trained rows, by the table's name."""
    tables: dict[str, Span]
    """The whole embeddings and head, of which PEFT saves a copy if it adapts them or their size has changed."""

    def targets_given(self, setting: str) -> str:
        """Return a run's `targets` setting if that names exactly the layers that are adapted, and else `targets`."""
        adapted = {layer.name.rpartition(".")[2] for layer in self.layers}
        return setting if set(comma_separated(setting)) == adapted else self.targets


def describe_adapter(folder: Path) -> SavedAdapter:
    """Read a saved adapter's configuration and size, and refuse one that the engine cannot continue from."""
    if not (folder / CONFIG_FILE).is_file() or not (folder / WEIGHTS_FILE).is_file():
        if not folder.exists():
            remedy = "The folder is not there: it may have been moved or deleted. Put it back, or clear from-adapter."
        elif any(folder.glob("*.bin")):
            remedy = "Pickled adapters (.bin) can run code, so they are never opened. Choose one saved as safetensors."
        else:
            remedy = "Choose a run's adapter folder."
        raise UserError(f"{shown_path(folder)} does not hold adapter_config.json and {WEIGHTS_FILE}. {remedy}")
    config = read_json_object(folder / CONFIG_FILE)
    if not config.get("peft_type"):
        raise UserError(f"{shown_path(folder / CONFIG_FILE)} names no peft_type. Choose an adapter that PEFT saved.")
    used = [name for key, name in _UNSUPPORTED_VARIANTS.items() if config.get(key)]
    if config["peft_type"] != "LORA":
        used.append(str(config["peft_type"]))
    if config.get("bias", "none") != "none":
        used.append("trained biases (bias)")
    if (initialisation := config.get("init_lora_weights", True)) not in _SUPPORTED_INITIALISATIONS:
        used.append(f"the {'null' if initialisation is None else initialisation} initialisation")
    if used:
        raise UserError(
            f"The adapter in {shown_path(folder)} uses {used[0]}, and only plain LoRA and rsLoRA can be continued. "
            + (MERGE_IT if config["peft_type"] == "LORA" else "Choose a LoRA adapter.")
        )
    stored = read_header(folder / WEIGHTS_FILE)
    tensors = {key: stored[key] for key in sorted(without_aliases(stored))}
    layers, rows, tables = _sort_out(folder, tensors)
    if rows and any(layer.is_of_a_table for layer in layers):
        raise UserError(
            f"The adapter in {shown_path(folder)} has both trained token rows and a LoRA on the embeddings or the "
            f"head, which cannot be continued together. {MERGE_IT}"
        )
    return SavedAdapter(
        rank=config.get("r", 8),
        alpha=config.get("lora_alpha", 8),
        rslora=bool(config.get("use_rslora")),
        targets="attention" if all(is_attention(layer.name) for layer in layers) else "all",
        weights=sum(math.prod(span.shape) for span in tensors.values() if span not in tables.values()),
        has_rows=bool(config.get("trainable_token_indices")),
        layers=layers,
        rows=rows,
        tables=tables,
    )


def _sort_out(folder: Path, tensors: dict[str, Span]) -> tuple[list[SavedLayer], dict[str, str], dict[str, Span]]:
    """Return an adapter's `layers`, `rows` and `tables`, and refuse any other tensor."""
    layers, rows, tables, subject = {}, {}, {}, f"The adapter in {shown_path(folder)}"
    for key, span in tensors.items():
        found = _KEY.fullmatch(key)
        if _EXPERTS.search(key):
            raise UserError(f"{subject} adapts the experts or their router, which cannot be continued. {MERGE_IT}")
        if found and found["lora"]:
            name, is_embedding = found["layer"], "embedding" in found["lora"]
            a, b = map(tensors.get, lora_keys(name, is_embedding))
            if not (a and b and min(len(a.shape), len(b.shape)) > 1 and a.shape[0] == b.shape[1] > 0):
                raise UserError(f"{subject} is damaged: it lacks a partner for {key}. Use another copy or checkpoint.")
            layers[name] = SavedLayer(name, a, b, is_embedding)
        elif found and found["rows"]:
            rows[found["layer"]] = key
        elif found and _TABLE.search(found["layer"]):
            tables[found["layer"]] = span
        else:
            raise UserError(f"{subject} holds {key}, which is no part of a LoRA. {MERGE_IT}")
    return list(layers.values()), rows, tables


def lora_keys(layer: str, is_embedding: bool = False) -> tuple[str, str]:
    """Return the keys of a layer's A and B in an adapter's file."""
    ending = ".lora_embedding_{}" if is_embedding else ".lora_{}.weight"
    return KEY_PREFIX + layer + ending.format("A"), KEY_PREFIX + layer + ending.format("B")


def mismatch(folder: Path, detail: str) -> UserError:
    return UserError(
        f"The adapter in {shown_path(folder)} does not match this model: {detail}. Choose the model it was made for."
    )


def require_target_names(wanted: Collection[str], available: Collection[str], has_experts: bool) -> None:
    """Refuse a layer that cannot get an adapter. PEFT would pass over it, as long as it found any other."""
    if unknown := [name for name in wanted if name not in available]:
        reason = " In a mixture of experts, the adapter goes on attention alone." if has_experts else ""
        raise UserError(
            f"The targets include {', '.join(unknown)}, which cannot get an adapter in this model.{reason} Choose from "
            f"{', '.join(sorted(available))}."
        )


def without_aliases(keys: Collection[str]) -> set[str]:
    """Return an adapter's keys, without those that an export repeats for the class that also sees pictures."""
    return set(keys) - {multimodal_key(key) for key in keys if key.startswith(TEXT_PREFIX)}


def multimodal_key(key: str) -> str:
    return MULTIMODAL_PREFIX + key.removeprefix(TEXT_PREFIX)


def is_attention(module_name: str) -> bool:
    """Return whether a module belongs to a block's attention, going by transformers' names."""
    return "attn" in module_name or "attention" in module_name
