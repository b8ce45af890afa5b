"""Names the folder of a run for which the user has chosen none."""

import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from trickletune.engine.paths import require_room_below, room_below
from trickletune.engine.places import home
from trickletune.engine.weights.names import model_label

LONGEST_INSIDE = 70
"""The most characters that a run's own files add to its path, with some to spare. A checkpoint's add about 60."""
_LONGEST_MODEL_NAME = 60


def make_new_folder(model: str) -> Path:
    """Make a folder that is named after the time and the model. Two callers never get the same one."""
    began, runs = time.strftime("%Y-%m-%d-%H%M%S"), home() / "runs"
    reserved = len(f"/{began}--99") + LONGEST_INSIDE
    require_room_below(runs, reserved, "On the Hardware tab, under Storage, choose a folder less deep.")
    name = re.sub(r"[^\w.-]+", "-", model_label(model))[: min(_LONGEST_MODEL_NAME, room_below(runs) - reserved)]
    stem = f"{began}-{name}".rstrip(".")  # Windows would drop a last dot
    runs.mkdir(parents=True, exist_ok=True)
    numbers = count(1)
    while True:
        number = next(numbers)
        folder = runs / (stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
