"""Lists and deletes what runs download, cache and export. `projects/storage.py` adds the user's own work."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub as hf
from trickletune.engine.errors import UserError
from trickletune.engine.files import delete_folder
from trickletune.engine.hardware.loans import recall_loan
from trickletune.engine.hardware.ownership import any_device_in_use
from trickletune.engine.places import exports_folder, homes
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.weights.downloads import delete_partial_files, partial_files
from trickletune.engine.weights.hub import model_caches

CARD_MARK = "Trained with Trickletune."
"""This sentence in a model card tells our exports from the user's own folders."""
_REBUILT = "They are made again when they are needed."
_CACHES = {
    "nf4": "4-bit copies of models",
    "int8": "Copies of models for faster arithmetic",
    "gguf": "Tokenizers and configs of GGUF models",
    "checked": "Records of checked models",
    "self-checks": "Records of passed self-checks",
    "baselines": "Held-out losses of untrained models",
    "imports": "Indexes of transformers' models",
    "export-losses": "Measured losses of exports",
    "tokens": "Prepared examples",
    "answers": "Answers to files that are not finished",
    "questions": "Replies of the models that wrote questions",
    "paces": "Speeds of the models that wrote questions",
    "datasets": "Downloaded data sets",
    "unpacked": "Unpacked archives",
}
"""The name on the page of each cache folder."""
_CACHE_ENTRY = re.compile(r"\.?[0-9a-f]{20}(\.draft)?")  # the user may keep things of their own in a chosen folder


@dataclass(frozen=True)
class Stored:
    """Something on disk that the user may delete."""

    name: str
    folder: Path
    size: int
    consequence: str
    """What deleting it would mean, in a sentence for the user."""
    remove: Callable[[], None]

    def delete(self) -> None:
        """Delete it, unless a run or a chat is at work."""
        if any_device_in_use() or any(map(Run.has_worker, past_runs())):
            raise UserError("A run or a chat is at work, and may need these files. Let it finish, or pause it first.")
        recall_loan()  # a loaded chat has its model's files open
        self.remove()


def replaceable_things() -> list[Stored]:
    """Return the models, exports and caches, all of which can be fetched or made again."""
    return [*_models(), *_exports(), *_caches()]


def _models() -> Iterator[Stored]:
    """Yield the downloaded models, and apart from each, what stopped downloads have left of it.

    The folders are measured directly, since the Hub client's scan leaves out a model that has no whole file yet.
    """
    again = "It is downloaded again when Trickletune, or another program, needs it."
    restarts = "If the model is still wanted, those files are downloaded from their start."
    for folder in (folder for cache in model_caches() for folder in cache.glob("models--*")):
        model = folder.name.removeprefix("models--").replace("--", "/")
        blobs, unfinished = folder / "blobs", partial_files(folder)
        # A snapshot's file is a link to a blob, or on Windows the file itself.
        files = {
            path.resolve() for path in (*blobs.glob("*"), *folder.glob("snapshots/**/*")) if path not in unfinished
        }
        yield Stored(f"Model {model}", folder, _size_of_files(files), again, partial(_remove_model, folder))
        remove = partial(delete_partial_files, folder)
        yield Stored(f"Unfinished download of {model}", blobs, sum(unfinished.values()), restarts, remove)


def _remove_model(folder: Path) -> None:
    """Have the Hub's client delete a model, since its files may be shared with other models."""
    delete_partial_files(folder)  # which refuses while it is being downloaded
    nothing: frozenset[Path] = frozenset()
    hf.DeleteCacheStrategy(
        0, blobs=nothing, refs=nothing, snapshots=nothing, repos=frozenset([folder]), cache_dir=folder.parent
    ).execute()
    if folder.exists():  # the client only logs a failure
        raise UserError(f"Not all of {folder} could be deleted. Close any program that uses the model, and try again.")


def _exports() -> Iterator[Stored]:
    """Yield the exports in the app's folders."""
    again = "It can be exported again as long as its run is kept. Ollama keeps a copy of its own."
    for model_card in (path for home in homes() for path in exports_folder(home).glob("[!.]*/README.md")):
        if CARD_MARK.encode() in model_card.read_bytes():  # and so it is not the user's own folder
            folder = model_card.parent
            yield Stored(f"Export {folder.name}", folder, folder_size(folder), again, partial(remove_folders, [folder]))


def _caches() -> Iterator[Stored]:
    """Yield each cache, counting only the entries that we named."""
    for home in homes():
        for part, name in _CACHES.items():
            own = own_entries(home / part)
            yield Stored(name, home / part, sum(map(folder_size, own)), _REBUILT, partial(remove_folders, own))


def own_entries(folder: Path) -> list[Path]:
    """Return the entries that we named, in a cache or in the folder of added data."""
    return [entry for entry in folder.glob("*") if _CACHE_ENTRY.fullmatch(entry.name)]


def remove_folders(folders: list[Path]) -> None:
    """Delete each folder whole, or refuse at the first one that is in use."""
    for folder in sorted(folders):  # a hidden, unfinished one comes first, as `delete_folder` needs its name
        try:
            delete_folder(folder)
        except PermissionError as error:
            raise UserError(
                f"{folder} is open in a program, or is protected, so it is kept. Close that program, and try again."
            ) from error


def folder_size(folder: Path) -> int:
    return _size_of_files(folder.rglob("*"))


def _size_of_files(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # a worker may be replacing it
            total += path.stat().st_size if path.is_file() else 0
    return total
