"""Stores the queue: which runs wait to be trained, and in what order. docs/queue.md has the file's format.

A queued run is an ordinary paused run, with its own settings and examples, that this file names. So a run that drops
out of the file, or is packed and taken elsewhere, can still be resumed by hand.
"""

import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, field_validator
from trickletune.engine.app_files import DamagedFile, read_app_file
from trickletune.engine.errors import UserError
from trickletune.engine.files import sync, write_json
from trickletune.engine.places import own_folder

QUEUE_VERSION = 1

Stage = Literal["waiting", "training", "paused", "scoring"]


class Entry(BaseModel):
    """A run in the queue."""

    folder: Path
    stage: Stage = "waiting"
    """`training` means that a worker has taken the run, and the queue has yet to see how that ended."""

    @field_validator("folder")
    @classmethod
    def _as_a_run_names_it(cls, folder: Path) -> Path:
        """Follow any link that has taken the place of a moved folder."""
        return folder.resolve()

    @property
    def is_present(self) -> bool:
        """Whether the run's folder is there. An entry on a drive that is unplugged is passed over, and kept."""
        return (self.folder / "run.json").exists()


class QueueFile(BaseModel):
    """The content of `queue.json`."""

    format_version: Literal[1] = 1
    paused: bool = False
    """Whether no further run is to start until the user says so."""
    entries: list[Entry] = []

    def entry_of(self, folder: Path) -> Entry | None:
        return next((entry for entry in self.entries if entry.folder == folder), None)

    def at(self, *stages: Stage) -> list[Entry]:
        """Return the entries that are at one of these stages, in order."""
        return [entry for entry in self.entries if entry.stage in stages]

    def place_of(self, folder: Path) -> int | None:
        """Return a run's place among those that wait, counting from 1, or None if it does not wait."""
        folders = [entry.folder for entry in self.at("waiting")]
        return folders.index(folder) + 1 if folder in folders else None

    @property
    def next_to_start(self) -> Entry | None:
        return None if self.paused else next((entry for entry in self.at("waiting") if entry.is_present), None)

    @property
    def is_going(self) -> bool:
        """Whether one of its runs is training or is about to, so that a new run has to wait."""
        return bool(self.next_to_start) or any(entry.is_present for entry in self.at("training"))

    @property
    def has_work(self) -> bool:
        """Whether the queue needs its process: to start a run, or to see to one that has started."""
        return self.is_going or any(entry.is_present for entry in self.at("scoring"))

    def remove(self, folders: Collection[Path]) -> None:
        self.entries = [entry for entry in self.entries if entry.folder not in folders]

    def put_first(self, folder: Path, stage: Stage) -> None:
        self.remove([folder])
        self.entries.insert(0, Entry(folder=folder, stage=stage))


def queue_path() -> Path:
    return own_folder() / "queue.json"


def queue_lock(name: str) -> Path:
    """Return the path of one of the queue's locks. Only a device's lock has a name that ends in .lock."""
    (own_folder() / "locks").mkdir(parents=True, exist_ok=True)
    return own_folder() / "locks" / name


def stored_queue() -> QueueFile:
    """Return the queue, or raise if its file is damaged or cannot be read."""
    try:
        stored = read_app_file(queue_path(), QueueFile, QUEUE_VERSION)
    except PermissionError:  # Windows cannot open a file while it is being replaced
        with FileLock(queue_lock("queue"), is_singleton=True):
            stored = read_app_file(queue_path(), QueueFile, QUEUE_VERSION)
    return stored or QueueFile()


def read_queue() -> QueueFile:
    """Return the queue. One that cannot be read counts as empty, so that it hides no run and stops none."""
    with suppress(UserError, OSError):
        return stored_queue()
    return QueueFile()


@contextmanager
def editing_queue() -> Iterator[QueueFile]:
    """Yield the queue under its lock, and write it back if the block has changed it. Do nothing slow in the block."""
    with FileLock(queue_lock("queue"), is_singleton=True):
        try:
            queue, is_damaged = stored_queue(), False
        except DamagedFile:
            queue, is_damaged = QueueFile(), True
        before = queue.model_copy(deep=True)
        yield queue
        if not queue.at("waiting", "paused", "training"):  # a pause with no run to show would hold up a later one
            queue.paused = False
        if queue != before:
            if is_damaged:  # a person may still be able to read the runs' folders in it
                shutil.copyfile(queue_path(), queue_path().with_suffix(f".damaged-{time.time_ns()}"))
            write_json(queue_path(), queue.model_dump(mode="json"))
            sync(own_folder())


def note_stage(folder: Path, stage: Stage) -> None:
    """Record that a worker has taken a run or handed it back, if the run is queued. It then comes first.

    A command may resume the run at which the queue is paused, and that ends the pause.
    """
    if read_queue().entry_of(folder):
        with editing_queue() as queue:
            if entry := queue.entry_of(folder):
                queue.paused = queue.paused and entry.stage != "paused"
                queue.put_first(folder, stage)


def is_being_scored(folder: Path) -> bool:
    return any(entry.folder == folder for entry in read_queue().at("scoring"))


def end_scoring(folder: Path) -> None:
    """Have the queue give up scoring a run, if it is doing so."""
    if is_being_scored(folder):
        leave_queue(folder)


def leave_queue(*folders: Path) -> None:
    """Take these runs out of the queue, if they are in it."""
    if any(entry.folder in folders for entry in read_queue().entries):
        with editing_queue() as queue:
            queue.remove(folders)
