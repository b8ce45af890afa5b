"""Records which model a run was started on, and finds that model again.

Continuing on other weights would spoil the result without any sign, so `model.json` records each file's checksum.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath

from pydantic import BaseModel
from trickletune.engine.app_files import read_app_file
from trickletune.engine.cache import recall, remember
from trickletune.engine.data.earlier import run_that_made
from trickletune.engine.errors import UserError
from trickletune.engine.files import versions_of, write_json
from trickletune.engine.paths import stored_path
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.lineage import note_if_derived
from trickletune.engine.tasks import Progress, as_typed, no_progress
from trickletune.engine.weights.finding import fetch_model, local_path, recorded_name
from trickletune.engine.weights.names import ollama_name
from trickletune.engine.weights.ollama_store import PREFIX, find_in_ollama
from trickletune.engine.weights.source import files_of, open_source

_CACHE = "checked"


class _Fingerprint(BaseModel):
    """The content of `model.json`."""

    folder: str
    """Where the model was: a folder, a GGUF file, or an Ollama manifest."""
    files: dict[str, str]
    """The SHA-256 of each of the model's files."""


def _recorded(run: Run) -> _Fingerprint | None:
    return read_app_file(run.fingerprint_file, _Fingerprint)


def model_checksums(run: Run) -> dict[str, str] | None:
    """Return the recorded SHA-256 of each of the model's files, or None if the run has yet to record them."""
    recorded = _recorded(run)
    return recorded.files if recorded else None


def _holds_a_model(folder: PurePath) -> bool:
    """Return whether there is a model's folder at this path, or a GGUF file, or an Ollama manifest."""
    return Path(folder, "config.json").exists() or Path(folder).is_file()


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


def missing_model(run: Run) -> str | None:
    """Say in a sentence where the run's model was, if it is gone. A model from the Hub is never missing."""
    model = run.settings.model
    if earlier_model_folder(run):
        return None
    if model.startswith(PREFIX):
        return None if find_in_ollama(model) else f"The run's model, {ollama_name(model)}, is no longer in Ollama"
    path = stored_path(model)
    return f"The run's model is no longer in {path}" if path.is_absolute() and not _holds_a_model(path) else None


def way_back(run: Run) -> str:
    """Say how to get a missing model back, as the start of a sentence whose end gives the other way."""
    if name := ollama_name(run.settings.model):
        return f"Download it again in Ollama (ollama pull {name}); or if it is there under another name, give that name"
    return "Connect the model's drive; or if the model has moved, give its new place"


def _relocating_command(run: Run) -> str:
    place = f"{PREFIX}NAME" if ollama_name(run.settings.model) else "FOLDER"
    is_file = run.settings.model.lower().endswith(".gguf")
    return as_typed(["trickletune", "resume", str(run.folder), "--model", "FILE" if is_file else place])


def require_model(run: Run) -> None:
    """Refuse a run whose model is gone, and say how to get it back or point the run at its new place."""
    if problem := missing_model(run):
        raise UserError(
            f"{problem}. The run is safe. {way_back(run)} on the Train tab, or with: {_relocating_command(run)}"
        )


def model_folder(run: Run, on_progress: Progress = no_progress) -> Path:
    """Return the run's model. If it has been cleared from the Hub's cache, the same revision is downloaded again."""
    if folder := earlier_model_folder(run):
        return folder
    require_model(run)
    recorded = _recorded(run)
    places = [path := stored_path(recorded.folder), *path.parents] if recorded else []  # a GGUF lies in the snapshot
    revision = next((place.name for place in places if place.parent.name == "snapshots"), None)
    return fetch_model(run.settings.model, on_progress, revision)


def check_model(run: Run, folder: Path, on_progress: Progress) -> dict[str, str]:
    """Return the checksum of each of the model's files, and refuse the model if they differ from the recorded ones."""
    key, checksums = _checksums_key(folder), open_source(folder).fingerprint(on_progress)
    remember(_CACHE, key, checksums)
    if changed := _changed_files(_recorded(run), checksums):
        place, remedy = str(folder), "Put the original files back, or start a new run."
        if name := ollama_name(str(folder)):
            place = f"Ollama's {name}"
            remedy = (
                "Ollama replaces a model when it is pulled or created again. Pull the exact tag that it had, or create "
                f"it again from the same file, and then use: {_relocating_command(run)}. Or start a new run."
            )
        raise UserError(
            f"The model has changed since this run began ({changed} in {place}). The run's checkpoints are safe. "
            f"{remedy}"
        )
    return checksums


def require_unchanged(run: Run, folder: Path, on_progress: Progress = no_progress) -> None:
    """Refuse a model that has changed, without reading it again if its files are untouched since they last matched."""
    if (recorded := _recorded(run)) and recall(_CACHE, _checksums_key(folder)) != recorded.files:
        check_model(run, folder, on_progress)


def _checksums_key(folder: Path) -> object:
    """Return the key under which the checksums of the model's files, as they are now, are remembered."""
    return versions_of(files_of(folder))


def _require_the_adapters_weights(run: Run, checksums: dict[str, str]) -> None:
    """Refuse to continue an earlier run's adapter if other weights have since taken the name of that run's model."""
    adapter, model = run.settings.from_adapter, run.settings.model
    if not (adapter and (folder := run_that_made(Path(adapter)))):
        return
    recorded = None
    with suppress(UserError):  # an adapter is still of use when its run's records are damaged
        recorded = _recorded(earlier) if (earlier := Run(folder)).settings.model == model else None

    def of_weights(files: dict[str, str]) -> set[str]:
        return {value for name, value in files.items() if name.startswith("weights") or name.endswith(".safetensors")}

    if recorded and of_weights(recorded.files) != of_weights(checksums):
        raise UserError(
            f"The weights of {model} have changed since the starting adapter was trained on them, so the adapter no "
            "longer fits. Get that model back as it was, or train from the beginning on this one."
        )


def _changed_files(recorded: _Fingerprint | None, checksums: dict[str, str]) -> str:
    """Name the files that differ, are new or are absent."""
    differences = checksums.items() ^ recorded.files.items() if recorded else set()
    return ", ".join(sorted({name for name, _ in differences}))


def pin_model(run: Run, folder: Path, on_progress: Progress) -> None:
    """Record the model's checksums the first time, and insist on them afterwards.

    A new run takes the remembered checksums of files that are untouched since they were read. A resumed one reads them.
    """
    if _recorded(run):
        checksums = check_model(run, folder, on_progress)
    else:
        checksums = recall(_CACHE, _checksums_key(folder)) or check_model(run, folder, on_progress)
        _require_the_adapters_weights(run, checksums)
    write_json(run.fingerprint_file, _Fingerprint(folder=str(folder), files=checksums).model_dump())


def relocate_model(run: Run, model: str, on_progress: Progress = no_progress) -> None:
    """Point a run at its model's new folder, file or name in Ollama, if the checksums are the recorded ones."""
    settings, recorded = run.settings, _recorded(run)
    if recorded is None:
        raise UserError(f"{run.folder} has no record of its model's files to compare with. Start a new run.")
    remedy = "Give the folder or file that the run's model was moved to."
    if not model.startswith(PREFIX):  # anything else is a path, even if it looks like an id on the Hub
        model = os.path.abspath(os.path.expanduser(model))  # noqa: PTH100, PTH111 (pathlib raises for an unknown ~user)
    path = local_path(model) if model.startswith(PREFIX) or Path(model).exists() else None
    if path is None or not _holds_a_model(path):
        raise UserError(f"{model} has no config.json, and is no GGUF file. {remedy}")
    name = recorded_name(model)
    with run.exclusively(timeout=1):
        if changed := _changed_files(recorded, open_source(path).fingerprint(on_progress)):
            raise UserError(
                f"{name} does not hold the model that this run began on: it differs in {changed}. The run is "
                f"unchanged. {remedy}"
            )
        write_json(run.fingerprint_file, _Fingerprint(folder=str(path), files=recorded.files).model_dump())
        if settings.model.startswith(PREFIX) or stored_path(settings.model).is_absolute():
            run.save_settings(replace(settings, model=name))  # a Hub id still names the model, wherever its files are
        note_if_derived(run.folder, replace(settings, model=name))
