"""Copies a model's config, tokenizer and licence for a model that we write. This module needs no torch."""

import re
import shutil
from pathlib import Path
from typing import Any

from trickletune.engine.data.tokenizer_files import copy_tokenizer
from trickletune.engine.files import read_json_object, write_json
from trickletune.engine.weights.hub import COMPANION_FILES, MODEL_CONFIG_FILES

_PATH = re.compile(r"[/\\~]|[A-Za-z]:")
_SAMPLING_OPTIONS = ("top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


def copy_small_files(source: Path, folder: Path) -> None:
    """Copy the files, changing only what `scrub_configs` does. Other programs misread what transformers would save."""
    copy_tokenizer(source, folder)
    for name in (*MODEL_CONFIG_FILES, *COMPANION_FILES):
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    scrub_configs(folder)


def scrub_configs(folder: Path) -> None:
    """Remove from each config in the folder whatever would be private, or untrue, in a copy."""
    for path in folder.glob("*config.json"):
        stored = read_json_object(path)
        if path.name != "adapter_config.json" and (wanted := scrubbed(stored)) != stored:
            write_json(path, wanted)


def scrubbed(config: dict[str, Any]) -> dict[str, Any]:
    """Drop `auto_map`, which names code that is never copied, and any path that transformers noted on loading."""
    return {
        key: scrubbed(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "auto_map" and not (key.endswith(("name_or_path", "_file")) and _PATH.match(str(value)))
    }


def make_greedy(folder: Path) -> None:
    """Make the model in a folder take the likeliest token. transformers reads `do_sample`, and vLLM `temperature`."""
    path = folder / "generation_config.json"
    config = read_json_object(path) if path.exists() else {}
    kept = {key: value for key, value in config.items() if key not in _SAMPLING_OPTIONS}
    write_json(path, kept | {"do_sample": False, "temperature": 0.0})


def add_stop_token(folder: Path, stop_id: int) -> None:
    """Make the model in a folder stop on the token that ended replies in training, if it does not already."""
    path = folder / "generation_config.json"
    config = read_json_object(path) if path.exists() else {}
    known = config.get("eos_token_id", read_json_object(folder / "config.json").get("eos_token_id"))
    known = [known] if isinstance(known, int) else known or []
    if stop_id not in known:
        write_json(path, config | {"eos_token_id": [*known, stop_id]})
