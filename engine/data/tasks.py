"""Holds the task that tokenises, so that transformers is imported only in that task's own process."""

from pathlib import Path
from typing import TYPE_CHECKING

from trickletune.engine.tasks import Progress

if TYPE_CHECKING:
    from trickletune.engine.data.prepare import Ingredients


def tokenise_into(progress: Progress, folder: Path, ingredients: "Ingredients") -> None:
    """Build a token store in `folder`."""
    from trickletune.engine.data.build import build

    build(progress, folder, ingredients)
