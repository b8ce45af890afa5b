"""Well-known models whose shapes ship with the app, so that they can be planned for offline."""

from functools import cache
from typing import Any

from assets import ASSETS
from engine.files import read_json_object
from engine.planning.shapes import FAMILIES, ModelShape, shape_from_config
from engine.weights.hub import cached_config, fetch_config


@cache
def _entries() -> dict[str, dict[str, Any]]:
    models = read_json_object(ASSETS / "catalogue.json")["models"]
    return {name: entry for entry in models for name in entry["ids"]}


def trainable_models() -> list[tuple[str, int]]:
    """Each model's id and parameter count, smallest first."""
    entries = _entries().items()
    models = [(name, entry["parameters"]) for name, entry in entries if entry["config"]["model_type"] in FAMILIES]
    return sorted(models, key=lambda model: model[1])


def load_shape(model: str) -> ModelShape:
    """From the config on this computer, else the catalogue, else the Hub."""
    if cached_config(model) is None and model in _entries():
        return shape_from_config({"dtype": "bfloat16", **_entries()[model]["config"]}, model)
    return shape_from_config(fetch_config(model), model)
