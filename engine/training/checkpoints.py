"""Saves, verifies and prunes a run's checkpoints. This module needs no torch.

A checkpoint holds a PEFT adapter or the trained base weights, the optimizer's state, and `state.json`, which has the
loop's counters and the other files' checksums. No random generator or data position is stored, since both follow from
the seed and the step.

A checkpoint counts as damaged only on proof: one of its own files is absent, or a file has the wrong checksum.
A file that cannot be read proves nothing, as a loose cable or a virus scanner may be the cause, so that error is
raised. So is the absence of an elevator's block file, which many checkpoints share and which may only have been moved.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import BaseModel, Field
from trickletune.engine.errors import UserError
from trickletune.engine.files import atomic_folder, delete_folder, file_digest, rename, write_json
from trickletune.engine.settings import CHECKPOINTS_KEPT
from trickletune.engine.weights.store import STORED_FILE, clear_store, files_written_by, stored_files

OPTIMIZER_FILE = "optimizer.safetensors"
REFERENCE_FILE = "reference.npz"
_STATE_FILE = "state.json"
_ADAPTER_PREFIX = "adapter_"
_DAMAGED_PREFIX = "damaged-"
_HOLD_PREFIX = "in-use-"


class MissingBlock(UserError):
    """A checkpoint's own files are intact, but a file that it needs from the elevator's store is not there."""

    def __init__(self, step: int, path: Path) -> None:
        super().__init__(
            f"The checkpoint of update {step} needs {path}, which is missing. Nothing has been changed. Put that file "
            "back."
        )


@dataclass(frozen=True)
class Int8Choice:
    """What the gradient check decided before the first update of a run in int8. A resumed run keeps to it."""

    float_dtype: str
    """The number format of everything that is not in int8."""
    exact_layers: tuple[str, ...] | None
    """The layers that stay in floating point, or None if the whole run does."""


@dataclass
class State:
    """All that the loop carries from one update to the next, apart from tensors. An alias is a field's stored name."""

    step: int = 0
    loss_scale: float | None = None
    clean_updates: int = 0
    """Updates since the fp16 loss scale last changed."""
    skipped_in_a_row: int = 0
    """Consecutive updates that were skipped because their gradients were not finite."""
    applied: int = 0
    """Updates that changed a weight."""
    stage: Annotated[int, Field(alias="stop")] = 0
    """The index of the elevator's current stage. Each alias here is the field's name in a checkpoint's file."""
    stage_start: Annotated[int, Field(alias="arrived")] = 0
    """The update after which that stage began."""
    seconds: float = field(default=0.0, compare=False)
    """The time spent training so far, for the time limit."""
    time_limited_total: Annotated[int | None, Field(alias="fitted")] = field(default=None, compare=False)
    """The run's length in updates, as last fitted to a time limit."""
    evals: list[tuple[int, float]] = field(default_factory=list)
    """The step and the objective's score at each evaluation. For SFT, the score is the held-out loss."""
    int8: Int8Choice | None = None
    has_compared: bool = False
    """In a run on rewards, whether any prompt's replies have got different rewards yet."""

    @property
    def best_step(self) -> int | None:
        """The step with the lowest score. It is 0 if no update has improved on the model before training."""
        return min(self.evals, key=lambda entry: entry[1])[0] if self.evals else None

    @property
    def best_checkpoint(self) -> int | None:
        """The step with the lowest score among those that have a checkpoint, which is never pruned."""
        return min(((score, step) for step, score in self.evals if step), default=(0, None))[1]


class _Manifest(BaseModel):
    """The content of `state.json`, apart from its own checksum."""

    state: State
    files: dict[str, str]
    """The SHA-256 of each other file in the checkpoint."""


class Checkpoints:
    """Manages the `checkpoints` folder of one run."""

    def __init__(self, run: Path) -> None:
        self._run, self._root = run, run / "checkpoints"

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, intact or not, in ascending order."""
        try:
            names = [path.name for path in self._root.iterdir()]  # `glob` would take an unreadable folder for empty
        except (FileNotFoundError, NotADirectoryError):
            return []
        numbers = (name.removeprefix("step-") for name in names if name.startswith("step-"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def save(self, state: State, write_tensors: Callable[[Path], None], keep_every: int | None) -> None:
        """Write a checkpoint, and delete older ones only once it is safely on the disk."""
        with atomic_folder(self.folder(state.step)) as temporary:
            write_tensors(temporary)
            _write_manifest(temporary, state, {path.name: file_digest(path) for path in temporary.iterdir()})
        for step in self.steps()[:-CHECKPOINTS_KEPT]:
            if (
                step != state.best_checkpoint
                and not self._is_held(step)
                and not (keep_every and step % keep_every == 0)
            ):
                with suppress(OSError):  # on Windows, a chat may be reading it; it goes next time
                    delete_folder(self.folder(step))
        with suppress(UserError, OSError):  # a checkpoint that cannot be read may need any file, so none is deleted
            clear_store(self._run, self._needed_from_store())

    @contextmanager
    def holding(self) -> Iterator[Callable[[int | None], None]]:
        """Keep a worker from pruning any checkpoint, and yield a function that narrows the hold to the one chosen.

        A hold is an empty file, whose name has the holder's process id, so it ends if that process is killed.
        """
        name = f"{_HOLD_PREFIX}{os.getpid()}-{uuid.uuid4().hex[:8]}"
        holds = [self._root / f"{name}-all"]

        def narrow(step: int | None) -> None:
            holds.append(self._root / f"{name}-{step}")
            with suppress(OSError):
                holds[0].rename(holds[1])

        with suppress(OSError):  # where nothing can be written, nothing is pruned either
            holds[0].touch()
        try:
            yield narrow
        finally:
            for hold in holds:
                with suppress(OSError):
                    hold.unlink()

    def _is_held(self, step: int) -> bool:
        for hold in self._root.glob(f"{_HOLD_PREFIX}*"):
            found = re.fullmatch(rf"{_HOLD_PREFIX}(\d+)-\w+-(all|{step})", hold.name)
            if found and psutil.pid_exists(int(found[1])):
                return True
        return False

    def _needed_from_store(self) -> set[Path]:
        """Return the elevator's block files that any checkpoint needs, and raise if that cannot be known.

        A checkpoint that was set aside counts too, since the user may yet repair it.
        """
        needed: set[Path] = set()
        for step in self.steps():
            if (files := _listed_blocks(self.folder(step))) is None:
                raise UserError(f"The checkpoint of update {step} is damaged.")
            needed |= files
        for folder in self._root.iterdir():
            if name := re.match(rf"{_DAMAGED_PREFIX}(\d+)", folder.name):
                files = _listed_blocks(folder)
                needed |= files_written_by(self._run, int(name[1])) if files is None else files
        return needed

    def update(self, state: State) -> None:
        """Record an evaluation in the checkpoint that was saved just before it."""
        if checksums := self.checksums(state.step):
            _write_manifest(self.folder(state.step), state, checksums)

    def publish(self, step: int) -> None:
        """Copy a checkpoint's adapter, if it holds one, to the run's `adapter` folder."""
        files = [path for path in self.folder(step).iterdir() if path.name.startswith(_ADAPTER_PREFIX)]
        if files:
            with atomic_folder(self._run / "adapter") as temporary:
                for path in files:
                    shutil.copyfile(path, temporary / path.name)

    def checksums(self, step: int) -> dict[str, str]:
        """Return the checksums that a checkpoint's files were saved with, or none if its `state.json` is damaged."""
        manifest = _read_manifest(self.folder(step))
        return manifest.files if manifest else {}

    def holds(self, step: int, digest: str) -> bool:
        """Return whether the checkpoint was saved with a file of that checksum."""
        return digest in self.checksums(step).values()

    def is_adapter_of(self, step: int, folder: Path) -> bool:
        """Return whether a folder holds, byte for byte, the adapter that the checkpoint was saved with."""
        expected = {name: digest for name, digest in self.checksums(step).items() if name.startswith(_ADAPTER_PREFIX)}
        return bool(expected) and all(_matches(folder / name, digest) for name, digest in expected.items())

    def read(self, step: int) -> State | None:
        """Return a checkpoint's state, or None if any byte of it has changed. An absent block raises `MissingBlock`."""
        folder = self.folder(step)
        manifest = _read_manifest(folder)
        if manifest is None or not all(_matches(folder / name, digest) for name, digest in manifest.files.items()):
            return None
        blocks = stored_files(folder)
        if missing := next((path for path in blocks if not path.exists()), None):
            raise MissingBlock(step, missing)
        return manifest.state if all(_matches(path, digest) for path, digest in blocks.items()) else None

    def newest_intact(self) -> State:
        """Return the state of the newest intact checkpoint, or that of a new run if there is no checkpoint at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                if state := self.read(step):
                    return state
            except MissingBlock as missing:
                raise UserError(f"{missing} {self._how_to_go_back(step)}") from None
        if steps:
            raise UserError(
                f"Every checkpoint of {self._run} is damaged or lacks a file, so the run cannot carry on. Nothing has "
                "been changed. Restore the run's folder from a copy, or start a new run."
            )
        return State()

    def _how_to_go_back(self, before: int) -> str:
        """Say how to resume on purpose from the newest intact checkpoint before that step, if there is one."""
        steps = self.steps()
        for step in reversed(steps[: steps.index(before)]):
            with suppress(MissingBlock):
                if self.read(step):
                    return (
                        f"If it is lost, you can go back to update {step}: in {self._root}, change step- to "
                        f"{_DAMAGED_PREFIX} in the name of each folder after {self.folder(step).name}, and resume."
                    )
        return "Every checkpoint is damaged or lacks a file, so there is none to go back to."

    def recover(self) -> tuple[State, list[int]]:
        """Return the newest intact state, and the steps of the damaged checkpoints after it, which are set aside."""
        state = self.newest_intact()
        return state, self.set_aside_after(state)

    def set_aside_after(self, state: State) -> list[int]:
        """Set aside the checkpoints after the newest intact one, whose state is given, and return their steps."""
        for leftover in (*self._root.glob(".step-*.draft"), self._run / ".model.draft"):  # of a killed worker
            shutil.rmtree(leftover, ignore_errors=True)
        damaged = [step for step in reversed(self.steps()) if step > state.step]
        for step in damaged:
            set_aside(self.folder(step), f"{_DAMAGED_PREFIX}{step:08d}")
        return damaged


def optimizer_shard_file(rank: int, ranks: int) -> str:
    """Return the name of the file that holds one rank's part of a sharded optimizer's state."""
    return f"optimizer-{rank + 1:05d}-of-{ranks:05d}.safetensors"


def optimizer_files(checkpoint: Path) -> list[Path]:
    """Return the files that a checkpoint's optimizer state was saved in, by however many ranks."""
    manifest = _read_manifest(checkpoint)
    if manifest is None:
        raise UserError(f"{checkpoint / _STATE_FILE} has just changed or gone. Resume the run.")
    return [checkpoint / name for name in manifest.files if name.startswith("optimizer")]


def set_aside(folder: Path, name: str) -> Path:
    """Rename a folder instead of deleting it, and return its new path. A number is added if the name is taken."""
    candidates = (folder.with_name(name if number == 1 else f"{name}-{number}") for number in count(1))
    aside = next(path for path in candidates if not path.exists())
    rename(folder, aside)
    return aside


def _matches(path: Path, digest: str) -> bool:
    """Return whether a file exists and has that SHA-256. Any other failure to read it is raised."""
    try:
        return file_digest(path) == digest
    except FileNotFoundError:
        return False


def _listed_blocks(folder: Path) -> set[Path] | None:
    """Return the store's files that a checkpoint lists, or None if that list is damaged."""
    manifest = _read_manifest(folder)
    if manifest is None:
        return None
    if STORED_FILE in manifest.files and not _matches(folder / STORED_FILE, manifest.files[STORED_FILE]):
        return None
    return set(stored_files(folder))


def _read_manifest(folder: Path) -> _Manifest | None:
    """Return a checkpoint's `state.json`, or None if it is absent or damaged."""
    try:
        content = json.loads((folder / _STATE_FILE).read_bytes())
        if not isinstance(content, dict) or content.pop("checksum", None) != _checksum(content):
            return None
        return _Manifest.model_validate(content)
    except (FileNotFoundError, ValueError, RecursionError):
        return None


def _write_manifest(folder: Path, state: State, files: dict[str, str]) -> None:
    """Write `state.json` with a checksum of its own content, so that a changed counter is noticed too."""
    content = _Manifest(state=state, files=files).model_dump(by_alias=True)
    write_json(folder / _STATE_FILE, content | {"checksum": _checksum(content)})


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
