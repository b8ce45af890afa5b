"""Finds out whether one run still needs the files of another, which must then be neither deleted nor changed."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trickletune.engine.errors import UserError
from trickletune.engine.files import read_json_object
from trickletune.engine.runs.lineage import derived_runs

if TYPE_CHECKING:
    from trickletune.engine.runs.folder import Run


def require_not_needed(run: "Run", others: Iterable["Run"], action: str) -> None:
    """Refuse an action, such as "Deleting", that would take away or change files that one of `others` still needs.

    A run needs its base model for good. It needs its starting adapter only until it has saved one of its own.
    """
    for other in others:
        if other.folder == run.folder:
            continue
        try:
            settings = other.settings
        except UserError as error:
            if _may_be_needed_by(run, other):
                raise UserError(
                    f"The run {other.folder} may need this one's files, but its settings cannot be read. {error} "
                    "If you no longer want that run, remove its folder."
                ) from error
            continue
        if contains(run, settings.model):
            raise UserError(
                f"The run {other.folder} is built on this one's model. {action} this one would leave that "
                "without its base. Export that run if you want it, and delete it first."
            )
        if needs(other, run):
            raise UserError(
                f"The run {other.folder} starts from this one's adapter, and has saved nothing yet. {action} this "
                "one would take away its starting point. Let that run train, or delete it first."
            )


def needs(other: "Run", run: "Run") -> bool:
    """Return whether `run` holds the base model of `other`, or its starting adapter while it has saved nothing."""
    try:
        settings = other.settings
    except UserError:
        return False
    return contains(run, settings.model) or (contains(run, settings.from_adapter) and other.tuned_weights is None)


def _may_be_needed_by(run: "Run", other: "Run") -> bool:
    """Return whether a run whose settings cannot be read may need `run`, going by its other files."""
    if run.tuned_weights is None or not (other.folder / "run.json").exists():
        return False
    if other.tuned_weights is None:  # it may need an adapter too, which only its settings name
        return other.folder in derived_runs() or other.last_saved_step > 0
    with suppress(UserError, KeyError, TypeError):
        return contains(run, read_json_object(other.fingerprint_file)["folder"])
    return True


def contains(run: "Run", path: str | None) -> bool:
    """Return whether a setting's path lies in the run's folder."""
    return path is not None and Path(path).is_absolute() and Path(path).resolve().is_relative_to(run.folder)
