"""Describes a saved PEFT adapter without importing torch, and refuses one that the engine cannot continue from."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from trickletune.engine.errors import UserError, shown_path
from trickletune.engine.files import read_json_object
from trickletune.engine.weights.checkpoint import read_header

WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
ROWS_KEY = ".token_adapter.trainable_tokens_delta"
"""PEFT's suffix for an embedding table's trained rows. Despite the name, it holds their values and not a change."""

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
        raise UserError(f"The adapter in {shown_path(folder)} uses {used[0]}. Choose a plain LoRA or rsLoRA adapter.")
    stored = read_header(folder / WEIGHTS_FILE)
    tensors = {key: stored[key] for key in without_aliases(stored)}
    return SavedAdapter(
        rank=config.get("r", 8),
        alpha=config.get("lora_alpha", 8),
        rslora=bool(config.get("use_rslora")),
        targets="attention" if all(is_attention(name) for name in tensors if ".lora_" in name) else "all",
        weights=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        has_rows=bool(config.get("trainable_token_indices")),
    )


def without_aliases(keys: Collection[str]) -> set[str]:
    """Return an adapter's keys, without those that an export repeats for the class that also sees pictures."""
    return set(keys) - {multimodal_key(key) for key in keys if key.startswith(TEXT_PREFIX)}


def multimodal_key(key: str) -> str:
    return MULTIMODAL_PREFIX + key.removeprefix(TEXT_PREFIX)


def is_attention(module_name: str) -> bool:
    """Return whether a module belongs to a block's attention, going by transformers' names."""
    return "attn" in module_name or "attention" in module_name
