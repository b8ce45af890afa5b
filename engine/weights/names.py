"""Names a model for other people to read. A run records a local model by its full path, which must not be published."""

import re
from pathlib import Path

from trickletune.engine.paths import stored_path
from trickletune.engine.weights.hub import is_hub_id


def hub_id(model: str) -> str | None:
    """Return the Hub id of a model that is given by that id, or by the full path of a folder in the Hub's cache."""
    path = stored_path(model)
    if not path.is_absolute():
        return model
    cached = path.parent.parent.name.removeprefix("models--").replace("--", "/")
    return cached if path.parent.name == "snapshots" and is_hub_id(cached) else None


def model_label(model: str) -> str:
    """Return a short name for a model: the last part of its id or folder, or for a run's model, the run's name."""
    path = stored_path(model)
    if path.is_absolute() and path.name == "model" and Path(path.parent, "run.json").is_file():
        return re.sub(r"^[\d-]{18}", "", path.parent.name) + "-tuned"  # without the time at which it began
    return path.name


def public_name(model: str) -> str:
    """Return the model's Hub id, or else a name with no part of a path but the last."""
    return hub_id(model) or model_label(model)
