"""Creates, reads and deletes a run's folder, which is the only channel between its worker and whoever watches it.

docs/runs.md describes every file in the folder.
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, StrictInt, ValidationError
from trickletune.engine.app_files import read_cache_file
from trickletune.engine.errors import UserError, failed_file
from trickletune.engine.events import Ending, RepliesCompared, RunFailed, RunFinished, Saved, Step
from trickletune.engine.files import absolute, move_all_or_none, read_json_object, write_json
from trickletune.engine.hardware.loans import recall_loan
from trickletune.engine.paths import require_room_below
from trickletune.engine.places import homes
from trickletune.engine.planning.adapters import WEIGHTS_FILE
from trickletune.engine.planning.named_base import with_named_base
from trickletune.engine.runs.dependants import require_not_needed
from trickletune.engine.runs.event_log import EventLog, Record
from trickletune.engine.runs.lineage import derived_runs, note_if_derived
from trickletune.engine.runs.naming import LONGEST_INSIDE, make_new_folder
from trickletune.engine.runs.queue_file import leave_queue, read_queue
from trickletune.engine.settings import Settings
from trickletune.engine.training.checkpoints import REFERENCE_FILE, Checkpoints
from trickletune.engine.weights.finding import recorded_name

FORMAT_VERSION = 1
MODEL_STAMP = "checkpoint.txt"
"""The file in a run's `model` folder that names the checkpoint from which the model was written."""

_RESERVATION_LOCK = "starter.lock"
_REPLIES_FILE = "replies.json"
_WORKER_LOCK = "worker.lock"
_IGNORED_FILES = {_RESERVATION_LOCK, ".data.draft"}
_FILES_BEFORE_TRAINING = {
    "run.json",
    "events.jsonl",
    "checkpoints",
    "data",
    "data.json",
    "model.json",
    "history.json",
    "label.json",
    "worker.log",
    _WORKER_LOCK,
    "stop",
    "pause",
    "activity",
    REFERENCE_FILE,
}
_REQUESTS = ("stop", "pause")


class _RunFile(BaseModel):
    """The content of `run.json`. The settings stay dictionaries here, so that a rewrite leaves `given` as it was."""

    model_config = ConfigDict(extra="allow")

    format_version: StrictInt = FORMAT_VERSION
    settings: dict[str, Any]
    given: dict[str, Any]


class Run:
    """One training run. `folder`, `adapter`, `model`, `settings` and `events` are public."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.events_file = self.folder / "events.jsonl"
        self.event_log = EventLog(self.events_file)
        self.checkpoints = Checkpoints(self.folder)
        self.data_folder = self.folder / "data"
        self.data_checksum_file = self.folder / "data.json"
        self.fingerprint_file = self.folder / "model.json"
        self.history_file = self.folder / "history.json"
        self.trials_folder = self.folder / "trials"
        self.log_file = self.folder / "worker.log"

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @classmethod
    @contextmanager
    def reserve(cls, settings: Settings) -> Iterator["Run"]:
        """Create a run, and keep every other new run out of its folder until the block ends.

        Until its worker has taken the lock, a new run looks like one that failed before training, whose folder is free.
        """
        settings = with_named_base(settings, ask_hub=False)
        if settings.data_is_on_the_hub:  # which must not come to mean a folder, in another working directory
            settings = replace(
                settings, sources=settings.all_sources, data=None, prompt_column=None, response_column=None
            )
        given = replace(
            settings,
            model=recorded_name(settings.model),
            data=absolute(settings.data),
            sources=[replace(source, path=absolute(source.path)) for source in settings.sources],
            from_adapter=absolute(settings.from_adapter),
        )
        run = cls(Path(settings.out) if settings.out else make_new_folder(settings.model))
        run.require_unused()  # before the lock's file is put in what may be the user's own folder
        run.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(run.folder / _RESERVATION_LOCK).acquire(timeout=0)
        except Timeout:
            raise _already_in_use(run.folder) from None
        with lock:
            run.require_unused()
            run._begin(replace(given, out=str(run.folder)))
            yield run

    @classmethod
    def create(cls, settings: Settings) -> "Run":
        """Create a run's folder. To go on and train in a folder that the user named, use `reserve` instead."""
        with cls.reserve(settings) as run:
            return run

    def _begin(self, given: Settings) -> None:
        """Clear away what an earlier attempt that never trained has left, and write the settings."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.data_folder)
        records = self.fingerprint_file, self.data_checksum_file, self.history_file, self.folder / REFERENCE_FILE
        for leftover in (self.events_file, *records):
            leftover.unlink(missing_ok=True)
        self.clear_request()
        write_json(self.folder / "run.json", _RunFile(settings=given.to_json(), given=given.to_json()).model_dump())
        (self.folder / "checkpoints").mkdir(exist_ok=True)
        note_if_derived(self.folder, given)

    def require_unused(self) -> None:
        """Refuse a folder unless it is new, empty, or holds only a run of ours that never made an update."""
        self.require_short_path("Choose a folder with a shorter path.")
        if not self.folder.exists():
            return
        if self.folder.is_dir():
            names = {path.name for path in self.folder.iterdir()} - _IGNORED_FILES
            if not names or (names <= _FILES_BEFORE_TRAINING and self._never_trained()):
                return
        raise _already_in_use(self.folder)

    def require_short_path(self, remedy: str) -> None:
        """Refuse a folder that lies so deep that this system could not name the files of a checkpoint."""
        require_room_below(self.folder, LONGEST_INSIDE, remedy)

    def _never_trained(self) -> bool:
        """Return whether this is an idle run of ours, outside the queue, with no update and no checkpoint.

        The files' names prove nothing, since a user's own folder may also hold a `run.json` and a `data` folder.
        """
        try:
            is_ours = self.settings.out == str(self.folder)
        except UserError:
            return False
        checkpoints = self.folder / "checkpoints"
        has_saved = os.path.lexists(checkpoints) and any(checkpoints.iterdir())
        has_trained = self.event_log.mentions(Step)
        return is_ours and not (has_saved or has_trained or self.has_worker() or read_queue().entry_of(self.folder))

    @property
    def is_in_app_folder(self) -> bool:
        """Whether it lies where `past_runs` looks."""
        return any(self.folder.parent == (folder / "runs").resolve() for folder in homes())

    @property
    def settings(self) -> Settings:
        """The settings with the planner's choices filled in, once the worker has made them."""
        return Settings.from_json(self._read_run_file().settings)

    @property
    def settings_as_given(self) -> Settings:
        """What the user asked for. This never changes."""
        return Settings.from_json(self._read_run_file().given)

    def save_settings(self, settings: Settings) -> None:
        """Replace the completed settings."""
        stored = self._read_run_file()
        stored.settings = settings.to_json()
        write_json(self.folder / "run.json", stored.model_dump())

    def _read_run_file(self) -> _RunFile:
        path = self.folder / "run.json"
        if not path.is_file():
            raise UserError(
                f"{self.folder} is not a run: it has no run.json. Give the folder that training wrote. For a run that "
                "the page made, `trickletune project show PROJECT` names it."
            )
        stored = read_json_object(path)
        version = stored.setdefault("format_version", None)  # so that validation refuses a file without one
        if isinstance(version, int) and version != FORMAT_VERSION:
            raise UserError(f"{self.folder} is in a format that this Trickletune cannot read. Update Trickletune.")
        try:
            return _RunFile.model_validate(stored)
        except ValidationError as error:
            raise UserError(f"{path} does not hold a run's settings. Restore the file from a copy.") from error

    @property
    def events(self) -> list[Record]:
        """The log's lines, as dictionaries. Our own code reads typed events from `event_log` instead."""
        return self.event_log.records()

    @property
    def adapter(self) -> Path | None:
        """The PEFT adapter's folder, once there is one, unless the run has been resumed and has saved since."""
        folder, steps = self.folder / "adapter", self.checkpoints.steps()
        if not folder.is_dir():
            return None
        if not steps:
            return folder
        if self.earlier_result:
            return folder
        with suppress(OSError):  # which leaves it unknown whether the checkpoint is newer
            saved = self.checkpoints.folder(steps[-1]) / WEIGHTS_FILE
            is_current = filecmp.cmp(folder / WEIGHTS_FILE, saved, shallow=False)
            if is_current or self.has_reached_its_end or self.checkpoints.is_adapter_of(steps[-1], folder):
                return folder
            has_outlived_its_checkpoint = (self.published_step or 0) > steps[-1]
            return folder if has_outlived_its_checkpoint else None
        return folder

    @property
    def last_saved_step(self) -> int:
        """The last update that the log says was saved, or 0. Its checkpoint may have been lost since."""
        saves = self.event_log.of(Saved)
        return saves[-1].step if saves else 0

    @property
    def published_step(self) -> int | None:
        """The update that `adapter/` or `model/` holds. After a failure or a crash, it is not known."""
        endings = self.event_log.of(Ending)
        if not endings or isinstance(endings[-1], RunFailed):
            return None
        return endings[-1].earlier_result or self.last_saved_step or None

    @property
    def earlier_result(self) -> int | None:
        """The update that the run chose for its result when it ended, if that is not its last."""
        endings = self.event_log.of(Ending)
        return endings[-1].earlier_result if endings else None

    @property
    def model(self) -> Path | None:
        """The transformers model's folder, once a run that trains base weights has finished or stopped."""
        folder = self.folder / "model"
        if not (folder / MODEL_STAMP).is_file():
            return None
        stamp, last = (folder / MODEL_STAMP).read_bytes(), self.last_checkpoint
        if self.earlier_result:
            return folder if stamp == self.checkpoints.folder(self.earlier_result).name.encode() else None
        return folder if last is None or stamp >= last.name.encode() else None  # the run may have been resumed since

    @property
    def last_checkpoint(self) -> Path | None:
        """The folder of the newest checkpoint. Its checksums are not verified here."""
        steps = self.checkpoints.steps()
        return self.checkpoints.folder(steps[-1]) if steps else None

    @property
    def tuned_weights(self) -> Path | None:
        """The folder that holds all that has been learned so far: an adapter, a model or a checkpoint."""
        return self.adapter or self.model or self.last_checkpoint

    @property
    def is_finished(self) -> bool:
        """Whether training reached its end, and its result is there."""
        return bool(self.adapter or self.model) and self.has_reached_its_end

    @property
    def has_reached_its_end(self) -> bool:
        """Whether the log says that training finished, even if the result has been lost since."""
        return bool(self.event_log.of(RunFinished))

    @contextmanager
    def exclusively(self, timeout: float) -> Iterator[None]:
        """Hold the run's lock, as its worker does while it works. The system releases the lock if its holder dies."""
        with self._holding(_WORKER_LOCK, timeout):
            yield

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep others from resuming or deleting the run, while this process starts a worker that has no lock yet."""
        _ = self.settings  # refuses a folder that is not a run, before the lock's file is put in it
        with self._holding(_RESERVATION_LOCK, timeout=0):
            yield

    @contextmanager
    def _holding(self, name: str, timeout: float) -> Iterator[None]:
        try:
            lock = FileLock(self.folder / name).acquire(timeout=timeout)
        except Timeout:
            raise UserError(f"{self.folder} is being trained right now. Let it finish, or pause it first.") from None
        with lock:
            yield

    def has_worker(self) -> bool:
        """Return whether a live process holds the run's lock."""
        return self._is_held(_WORKER_LOCK)

    def is_reserved(self) -> bool:
        """Return whether a live process is starting, packing or deleting the run."""
        return self._is_held(_RESERVATION_LOCK)

    def _is_held(self, lock: str) -> bool:
        try:
            with self._holding(lock, timeout=0):
                return False
        except UserError:
            return True

    def is_being_trained(self) -> bool:
        """Return whether a worker is at work. An ended run's lock is left alone, as its drive may be read-only."""
        return not self.event_log.of(Ending) and self.has_worker()

    def close_loaded_weights(self) -> None:
        """End any loaded chat if the run has base weights, whose files Windows would not move while they are mapped."""
        with suppress(UserError):  # the move then says which file is in use
            if self.settings.training_method.trains_base_weights:
                recall_loan()

    def delete(self) -> None:
        """Delete the run's folder, unless it is being trained or another run needs its files."""
        locks = [self.folder / name for name in (_RESERVATION_LOCK, _WORKER_LOCK)]
        with self._holding(_RESERVATION_LOCK, timeout=0), self.exclusively(timeout=1):
            self.require_no_dependants("Deleting")
            self.close_loaded_weights()
            doomed = Path(tempfile.mkdtemp(".draft", ".trickletune-", self.folder))
            try:  # Windows refuses to move a file that is in use, as it would refuse to delete it
                move_all_or_none(sorted(set(self.folder.iterdir()) - {*locks, doomed, self.events_file}), doomed)
            except PermissionError as error:
                doomed.rmdir()
                raise UserError(
                    f"{failed_file(error) or 'A file'} is open in a program, or is protected, so nothing was deleted. "
                    "Let any export finish, close the programs that use this run's files, and delete it again."
                ) from error
            leave_queue(self.folder)
            shutil.rmtree(doomed)
            self.events_file.unlink(missing_ok=True)  # last, so that a run that is only partly deleted is still listed
        for lock in locks:  # only now, since Windows cannot delete a file that is open
            lock.unlink(missing_ok=True)
        self.folder.rmdir()

    def require_no_dependants(self, action: str) -> None:
        """Refuse an action, such as "Deleting", that would take away or change files that another run still needs."""
        require_not_needed(self, (*past_runs(), *map(Run, derived_runs())), action)

    def note_activity(self, block: int, backward: bool) -> None:
        """Record which block is at work. That changes far too often to be an event, so it has a file of its own."""
        with suppress(OSError):
            (self.folder / "activity").write_text(f"{block} {int(backward)}")

    def activity(self) -> tuple[int, bool] | None:
        """Return the block at work, and whether it is in the backward pass."""
        try:
            block, backward = map(int, (self.folder / "activity").read_text().split())
        except (OSError, ValueError):  # not written yet, or being written
            return None
        return block, bool(backward)

    def note_replies(self, compared: RepliesCompared) -> None:
        """Keep the latest best and worst reply. They stay out of the log, which holds none of the user's examples."""
        with suppress(OSError):
            write_json(self.folder / _REPLIES_FILE, asdict(compared))

    def compared_replies(self) -> RepliesCompared | None:
        return read_cache_file(self.folder / _REPLIES_FILE, RepliesCompared)

    def request(self, action: Literal["stop", "pause"]) -> None:
        """Ask the worker to stop or pause. A file, unlike a signal, works on Windows and from any process."""
        (self.folder / action).touch()

    def requested(self) -> str | None:
        """Return "stop" or "pause" if the user has asked for either."""
        return next((action for action in _REQUESTS if (self.folder / action).exists()), None)

    def clear_request(self) -> None:
        for action in _REQUESTS:
            (self.folder / action).unlink(missing_ok=True)


def past_runs() -> list[Run]:
    """Return the runs in the app's folders, starting with the one that was active last."""
    logs = [log for folder in homes() for log in (folder / "runs").glob("*/events.jsonl")]
    return [Run(path.parent) for path in sorted(logs, key=lambda path: -path.stat().st_mtime)]


def _already_in_use(folder: Path) -> UserError:
    return UserError(f"{folder} is already in use, and nothing is ever overwritten. Choose a new folder.")
