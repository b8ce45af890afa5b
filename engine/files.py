"""Checks disk space, computes checksums, and writes files so that they appear whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trickletune.engine.errors import UserError, os_reason, shown_path
from trickletune.engine.units import MIB, size_text

_RENAME_TRIES = 40


def absolute(path: str | None) -> str | None:
    """Return a path as an absolute one. None and an empty string stay as they are."""
    return path and os.fspath(Path(path).absolute())


def disk_usage(path: Path) -> tuple[int, int]:
    """Return the total and free bytes of the drive that holds `path`, or zeros if the drive is unplugged."""
    path = path.absolute()
    for place in (path, *path.parents):
        if place.exists():
            usage = shutil.disk_usage(place)
            return usage.total, usage.free
    return 0, 0


def drive_of(path: Path) -> int | None:
    """Return a number that is equal for paths on one drive, whether or not they exist yet."""
    path = path.absolute()
    return next((place.stat().st_dev for place in (path, *path.parents) if place.exists()), None)


def files_in(folder: Path) -> list[Path]:
    """Return the files in a folder and below it, apart from hidden ones."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def require_space(path: Path, size: int, purpose: str) -> None:
    """Refuse to go on unless the drive that holds `path` has `size` bytes free."""
    _, free = disk_usage(path)
    if free < size:
        raise UserError(
            f"{purpose} needs {size_text(size)} of disk space, but the drive that holds {shown_path(path)} has "
            f"{size_text(free)} free. Free some space and try again."
        )


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a message for the user. The app's own files go through `app_files`."""
    name = shown_path(path)
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{name} could not be opened: {os_reason(error)}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}). Restore the file, or fetch it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{name} should hold a JSON object, in curly braces. Restore the file, or fetch it again.")
    return value


def file_digest(path: Path, on_read: Callable[[int], None] = lambda size: None) -> str:
    """Return a file's SHA-256, telling `on_read` the size of each piece as it is read."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(4 * MIB):
            digest.update(piece)
            on_read(len(piece))
    return digest.hexdigest()


def file_digests(paths: Mapping[str, Path], on_progress: Callable[[float, float], None]) -> dict[str, str]:
    """Return the SHA-256 of each file under its name, reporting how many of all their bytes have been read."""
    done, total = 0, sum(path.stat().st_size for path in paths.values())

    def on_read(size: int) -> None:
        nonlocal done
        done += size
        on_progress(done, total)

    return {name: file_digest(path, on_read) for name, path in paths.items()}


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, would survive a power cut."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder, and journals its changes itself
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network drives cannot
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that a reader, even after a power cut, finds either the old content or the new."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(temporary)
        rename(temporary, path, Path.replace)
    finally:
        temporary.unlink(missing_ok=True)


def readable_json(value: object) -> str:
    """Return a value as one line of JSON, in the user's own letters. Unicode's other line breaks are escaped too."""
    line_breaks = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
    return json.dumps(value, ensure_ascii=False, default=str).translate(line_breaks)


def write_json(path: Path, value: object) -> None:
    """Write a value as indented JSON, atomically."""
    write_atomically(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def atomic_folder(final: Path) -> Iterator[Path]:
    """Yield a temporary folder that replaces `final` if the block succeeds. Only one writer may do so at a time."""
    temporary, old = (final.with_name(f".{final.name}.{role}") for role in ("draft", "old"))
    for leftover in (temporary, old):  # a writer that was killed leaves these behind
        shutil.rmtree(leftover, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for path in (*temporary.rglob("*"), temporary):
            sync(path)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
    if final.exists():
        rename(final, old)
    rename(temporary, final)
    sync(final.parent)
    shutil.rmtree(old, ignore_errors=True)


def delete_folder(folder: Path) -> None:
    """Delete a folder whole, or raise `PermissionError` and leave it whole.

    Windows cannot delete a file that any program has open, so `rmtree` could leave a part that passes for the folder.
    It cannot rename a folder that holds such a file either. The folder therefore first takes the name that an
    unfinished `atomic_folder` has, under which it is also cleared up if this process is killed.
    """
    doomed = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def move_all_or_none(paths: Iterable[Path], folder: Path) -> None:
    """Move files and folders into a folder. If one cannot be moved, put the others back, and raise."""
    with ExitStack() as undo:
        for path in paths:
            rename(path, folder / path.name)
            undo.callback(rename, folder / path.name, path)
        undo.pop_all()


def rename(temporary: Path, final: Path, move: Callable[[Path, Path], object] | None = None) -> None:
    """Rename a file or a folder, waiting up to ten seconds while another program has it open."""
    move = move or Path.rename
    for _ in range(_RENAME_TRIES):  # on Windows, a reader or a virus scanner may still have either open
        with suppress(PermissionError):
            move(temporary, final)
            return
        time.sleep(0.25)
    move(temporary, final)  # if this fails too, the temporary one stays, and the error names it


Version = tuple[int, int, int]
"""What changes when a file is edited. A cached function takes it as an argument, only to make it part of the key."""


def version_of(path: Path) -> Version:
    """Return a file's times of change and its size."""
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def versions_of(paths: Iterable[Path]) -> list[tuple[str, Version]]:
    """Return each file's path and version, as the key of a cache that is stale once any of the files is edited."""
    return [(str(path), version_of(path)) for path in paths]
