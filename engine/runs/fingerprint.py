"""Records which model a run was started on, and finds that model again.

Continuing on other weights would spoil the result without any sign, so `model.json` records each file's checksum.
"""

import os
from dataclasses import replace
from pathlib import Path, PurePath

from pydantic import BaseModel
from trickletune.engine.app_files import read_app_file
from trickletune.engine.errors import UserError
from trickletune.engine.files import write_json
from trickletune.engine.paths import stored_path
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.lineage import note_if_derived
from trickletune.engine.tasks import Progress, as_typed, no_progress
from trickletune.engine.weights.hub import fetch_model
from trickletune.engine.weights.source import open_source


class _Fingerprint(BaseModel):
    """The content of `model.json`."""

    folder: str
    files: dict[str, str]
    """The SHA-256 of each of the model's files."""


def _recorded(run: Run) -> _Fingerprint | None:
    return read_app_file(run.fingerprint_file, _Fingerprint)


def _holds_a_model(folder: PurePath) -> bool:
    return Path(folder, "config.json").exists()


def earlier_model_folder(run: Run) -> Path | None:
    """Return the folder that the run last used, if it is still there. The Hub's cache may hold newer revisions too."""
    recorded = _recorded(run)
    if recorded is None or not _holds_a_model(folder := Path(recorded.folder)):
        return None
    # A cleared snapshot gets its config.json back from any estimate, and its small files from a stopped download.
    is_partial_snapshot = folder.parent.name == "snapshots" and not all(
        (folder / name).exists() for name in recorded.files
    )
    return None if is_partial_snapshot else folder


def missing_model_folder(run: Run) -> PurePath | None:
    """Return the model's folder if it has been moved or deleted. A model from the Hub is never missing."""
    folder = stored_path(run.settings.model)
    is_missing = folder.is_absolute() and not _holds_a_model(folder) and earlier_model_folder(run) is None
    return folder if is_missing else None


def require_model(run: Run) -> None:
    """Refuse a run whose model folder is gone, and say how to point it at the new place."""
    if folder := missing_model_folder(run):
        command = as_typed(["trickletune", "resume", str(run.folder), "--model", "FOLDER"])
        raise UserError(
            f"The run's model is no longer in {folder}. The run is safe. Connect the model's drive; or if the model "
            f"has moved, give its new folder on the Train tab, or with: {command}"
        )


def model_folder(run: Run, on_progress: Progress = no_progress) -> Path:
    """Return the run's model. If it has been cleared from the Hub's cache, the same revision is downloaded again."""
    if folder := earlier_model_folder(run):
        return folder
    require_model(run)
    recorded, revision = _recorded(run), None
    if recorded and stored_path(recorded.folder).parent.name == "snapshots":
        revision = stored_path(recorded.folder).name
    return fetch_model(run.settings.model, on_progress, revision)


def check_model(run: Run, folder: Path, on_progress: Progress) -> dict[str, str]:
    """Return the checksum of each of the model's files, and refuse the model if they differ from the recorded ones."""
    checksums = open_source(folder).fingerprint(on_progress)
    if changed := _changed_files(_recorded(run), checksums):
        raise UserError(
            f"The model has changed since this run began ({changed} in {folder}). The run's "
            "checkpoints are safe. Put the original files back, or start a new run."
        )
    return checksums


def _changed_files(recorded: _Fingerprint | None, checksums: dict[str, str]) -> str:
    """Name the files that differ, are new or are absent."""
    differences = checksums.items() ^ recorded.files.items() if recorded else set()
    return ", ".join(sorted({name for name, _ in differences}))


def pin_model(run: Run, folder: Path, on_progress: Progress) -> None:
    """Record the model's checksums the first time, and insist on them afterwards."""
    fingerprint = _Fingerprint(folder=str(folder), files=check_model(run, folder, on_progress))
    write_json(run.fingerprint_file, fingerprint.model_dump())


def relocate_model(run: Run, folder: Path, on_progress: Progress = no_progress) -> None:
    """Point a run at its model's new folder, provided that every file there has the recorded checksum."""
    settings, recorded = run.settings, _recorded(run)
    folder = Path(os.path.expanduser(folder)).resolve()  # noqa: PTH111 (pathlib raises for an unknown ~user)
    if recorded is None:
        raise UserError(f"{run.folder} has no record of its model's files to compare with. Start a new run.")
    if not _holds_a_model(folder):
        raise UserError(f"{folder} has no config.json. Give the folder that the run's model was moved to.")
    with run.exclusively(timeout=1):
        if changed := _changed_files(recorded, open_source(folder).fingerprint(on_progress)):
            raise UserError(
                f"{folder} does not hold the model that this run began on: it differs in {changed}. The run is "
                "unchanged. Give the folder that the run's model was moved to."
            )
        write_json(run.fingerprint_file, _Fingerprint(folder=str(folder), files=recorded.files).model_dump())
        if stored_path(settings.model).is_absolute():  # a Hub id still names the model, wherever its files are
            run.save_settings(replace(settings, model=str(folder)))
        note_if_derived(run.folder, replace(settings, model=str(folder)))
