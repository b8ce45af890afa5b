"""Exports the adapter alone, as PEFT's folder or a zip of it. This module needs no torch."""

import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.request import Findings, misread
from trickletune.engine.files import file_digest, files_in, read_json_object, write_json
from trickletune.engine.planning.adapters import (
    CONFIG_FILE,
    MULTIMODAL_PREFIX,
    TEXT_PREFIX,
    WEIGHTS_FILE,
    describe_adapter,
    multimodal_key,
)
from trickletune.engine.weights.checkpoint import read_header

_BEFORE_LAYERS = re.compile(r"\bmodel\\?\.(?=layers)")


def write_adapter(origin: Origin, model: Path | None, folder: Path) -> Findings:
    """Copy the adapter's weights and config, and check the copy. `model` holds the base model's config, if known."""
    weights, copy, notes = origin.tuned_weights / WEIGHTS_FILE, folder / WEIGHTS_FILE, []
    config = read_json_object(origin.tuned_weights / CONFIG_FILE)
    config["base_model_name_or_path"] = origin.base_name
    if not origin.is_as_trained:  # LoRA's scale is proportional to alpha, so the weights need not change
        config["lora_alpha"] = describe_adapter(origin.tuned_weights).alpha * origin.strength
        by_layer = config.get("alpha_pattern") or {}
        config["alpha_pattern"] = {name: alpha * origin.strength for name, alpha in by_layer.items()}
        notes.append(f"The strength is in its lora_alpha, which is now {config['lora_alpha']:g}.")
    if model and _was_trained_on_text_half(weights, model):
        is_equal = _write_for_both_classes(weights, copy, config)
        notes.append(
            "It holds each weight under two names, for the text-only class and for the one that sees pictures."
        )
    else:
        is_equal = file_digest(shutil.copyfile(weights, copy)) == file_digest(weights)
    if not is_equal:
        raise misread(WEIGHTS_FILE)
    write_json(folder / CONFIG_FILE, config)
    saved = describe_adapter(folder)
    return Findings(
        [f"It is a LoRA adapter of rank {saved.rank}, and its {saved.weights:,} weights equal the run's."], notes
    )


def _was_trained_on_text_half(weights: Path, model: Path) -> bool:
    """Return whether the model's own class sees pictures, while its adapter names the text-only class's layers."""
    is_multimodal = "text_config" in read_json_object(model / "config.json")
    return is_multimodal and any(key.startswith(f"{TEXT_PREFIX}layers.") for key in read_header(weights))


def _write_for_both_classes(weights: Path, copy: Path, config: dict[str, Any]) -> bool:
    """Write each tensor under both classes' keys, widen the config to match, and return whether the copy reads back.

    PEFT finds an adapter's tensors by their exact keys, and where it finds none, the adapter changes nothing.
    """
    tensors = load_file(weights)
    tensors |= {multimodal_key(key): values for key, values in tensors.items() if key.startswith(TEXT_PREFIX)}
    save_file(tensors, copy, {"format": "pt"})
    if isinstance(pattern := config["target_modules"], str):
        either = re.escape(MULTIMODAL_PREFIX.removeprefix(TEXT_PREFIX))
        config["target_modules"] = pattern.replace(r"model\.layers", rf"model\.(?:{either})?layers")
    else:
        config["target_modules"] = list(_in_both_spellings(dict.fromkeys(pattern)))
    for name in ("rank_pattern", "alpha_pattern"):
        config[name] = _in_both_spellings(config.get(name) or {})
    written = load_file(copy)
    return written.keys() == tensors.keys() and all(np.array_equal(written[key], tensors[key]) for key in tensors)


def _in_both_spellings(by_layer: dict[str, Any]) -> dict[str, Any]:
    """Repeat, for the class that sees pictures, each entry whose name or pattern gives a layer's whole path."""
    return by_layer | {_BEFORE_LAYERS.sub(r"\g<0>language_model.", name): value for name, value in by_layer.items()}


def zip_folder(folder: Path, path: Path) -> None:
    """Write an archive of a folder's files, and check it."""
    files = files_in(folder)
    with zipfile.ZipFile(path, "w") as archive:  # stored, since weights hardly compress
        for file in files:
            archive.write(file, file.relative_to(folder))
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise misread(damaged)
