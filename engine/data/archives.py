"""Unpacks .gz and .zip files into a cache, from which they are read as any other file or folder is.

Only files of a kind that can be read are unpacked. The others, such as a chat's videos, are left as empty files of the
same name, so that the report can name them and they count towards no limit of size.
"""

import gzip
import lzma
import os
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO

from trickletune.engine.cache import build_once, cache_folder, cache_lock
from trickletune.engine.data.formats.opening import KINDS, SUFFIXES
from trickletune.engine.data.formats.records import MAX_FILE_BYTES
from trickletune.engine.errors import UserError, shown_path
from trickletune.engine.files import delete_folder, require_space, versions_of
from trickletune.engine.units import MIB, size_text

ARCHIVE_SUFFIXES = (".gz", ".zip")
READABLE_SUFFIXES = (*SUFFIXES, *ARCHIVE_SUFFIXES)
MAX_MEMBERS = 20_000

_CACHE = "unpacked"
_CACHES_KEPT = 4
_SECONDS_IN_USE = 3600
_LONGEST_STEM = 100
_BEST_GZIP_RATIO = 1032
_DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, UnicodeError)


def unpacked(path: Path) -> Path:
    """Return the file inside a .gz, or a folder with the content of a .zip or a .tar.gz."""
    if not path.is_file():
        raise UserError(f"There is no file at {shown_path(path)}. Check the path, or add the file again.")
    [(name, (modified, changed, size))] = versions_of([path.absolute()])
    if not size:
        raise UserError(f"{path.name} is empty. Choose a file with examples in it.")
    folder = build_once(cache_folder(_CACHE, [name, size, modified, changed, SUFFIXES]), partial(_unpack, path))
    os.utime(folder)  # marks it as the most recently used
    return folder / _legal_name(path.stem) if _holds_one_file(path) else folder


def is_unpacked(path: Path) -> bool:
    """Return whether a file came out of an archive."""
    return path.is_relative_to(cache_folder(_CACHE, None).parent)


def is_readable(name: str) -> bool:
    """Return whether a file's name says that it is of a kind that can be read, and not an archive."""
    suffix = PurePosixPath(name).suffix.lower()
    return suffix in SUFFIXES and suffix not in ARCHIVE_SUFFIXES


def is_hidden(name: str) -> bool:
    """Return whether a file or a folder is one that a system or a program keeps for itself."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _holds_one_file(path: Path) -> bool:
    return path.suffix.lower() == ".gz" and not path.stem.lower().endswith(".tar")


def _delete_old_entries(cache: Path) -> None:
    """Keep the last few entries, since they may be private chats. A folder of many archives needs all of its own."""
    used = {}
    for entry in cache.glob("[0-9a-f]" * 20):
        with suppress(FileNotFoundError):  # another process has just deleted it
            used[entry] = entry.stat().st_mtime
    for entry in sorted(used, key=used.__getitem__, reverse=True)[_CACHES_KEPT - 1 :]:
        if time.time() - used[entry] > _SECONDS_IN_USE:
            with cache_lock(entry), suppress(OSError):  # on Windows, one that is being read goes next time
                delete_folder(entry)


class _Unpacker:
    """Writes an archive's members below a folder, within the limits, whatever its headers claimed."""

    def __init__(self, archive: Path, folder: Path) -> None:
        self.archive, self.folder = archive, folder
        self._members = self._size = 0
        self._taken: set[str] = set()

    def check(self, members: int, size: int) -> None:
        """Refuse the archive if it has so many members, or so many bytes that are to be unpacked."""
        if members > MAX_MEMBERS:
            raise UserError(
                f"{self.archive.name} holds more files than the limit of {MAX_MEMBERS:,}. Unpack it yourself, and "
                "choose the files or the folder that you need."
            )
        if size > MAX_FILE_BYTES:
            raise UserError(
                f"{self.archive.name} unpacks to more than the limit of {size_text(MAX_FILE_BYTES)}. Unpack it "
                "yourself, and choose a part of it."
            )

    def add(self, name: str, size: int, open_member: Callable[[], IO[bytes] | BufferedIOBase | None]) -> None:
        """Unpack a member, or leave an empty file in its place. `size` is what its header says."""
        self._members += 1
        self.check(self._members, self._size + (size if _is_wanted(name) else 0))
        parts = _parts(name)
        if not parts or any(map(is_hidden, parts)):
            return
        target = self._free_path(parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            if _is_wanted(name) and (member := open_member()):
                with member:
                    while piece := member.read(MIB):
                        self._size += len(piece)
                        self.check(self._members, self._size)
                        file.write(piece)

    def _free_path(self, parts: list[str]) -> Path:
        """Return a path that no other member has, even on a drive that ignores case."""
        target = wanted = self.folder.joinpath(*map(_legal_name, parts))
        if str(target).casefold() in self._taken:
            target = wanted.with_stem(f"{wanted.stem} ({self._members})")
        self._taken.add(str(target).casefold())
        return target


def _parts(name: str) -> list[str]:
    """Split a member's name into its folders and its file, without any step that leads out of the archive."""
    return [part for part in name.replace("\\", "/").split("/") if part.strip(". ")]


def _is_wanted(name: str) -> bool:
    return is_readable(name) and not any(map(is_hidden, _parts(name)))


def _legal_name(name: str) -> str:
    """Return a name that is legal on every system, and has the same suffix."""
    from pathvalidate import sanitize_filename

    path = PurePosixPath(name.encode(errors="replace").decode())
    short = path.stem.encode()[:_LONGEST_STEM].decode(errors="ignore") + path.suffix[:20]
    return sanitize_filename(short, replacement_text="_", platform="universal") or "_"


def _unpack(path: Path, folder: Path) -> None:
    _delete_old_entries(folder.parent)
    unpack = _unpack_gzip if _holds_one_file(path) else _unpack_tar if path.suffix.lower() == ".gz" else _unpack_zip
    try:
        unpack(path, _Unpacker(path, folder))
    except (*_DAMAGE, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise UserError(
            f"{path.name} is damaged or cut short, or is not really a {path.suffix.lower()} file. Download it or make "
            "it again, or unpack it yourself."
        ) from error
    except NotImplementedError as error:
        raise UserError(
            f"{path.name} is compressed in a way that cannot be read here. Unpack it yourself, and choose the folder."
        ) from error


def _unpack_gzip(path: Path, unpacker: _Unpacker) -> None:
    if not is_readable(path.stem):
        raise UserError(
            f"{path.name} holds {path.stem}, which is not a kind of file that can be read. Unpack it yourself or, if "
            f"it is {KINDS}, give it a name that says so, such as data.jsonl.gz."
        )
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":  # pandas compresses the columns, and not the file
            raise UserError(f"{path.name} is really Parquet data. Rename it to end in .parquet.")
        packed = file.seek(max(0, path.stat().st_size - 4)) + 4
        claimed = int.from_bytes(file.read(), "little")  # a whole file ends with its unpacked size
    if MAX_FILE_BYTES < claimed <= packed * _BEST_GZIP_RATIO:
        raise UserError(
            f"{path.name} unpacks to more than the limit of {size_text(MAX_FILE_BYTES)}, or else it is cut short. "
            "Unpack it yourself, and choose a part of it."
        )
    unpacker.add(_legal_name(path.stem), 0, partial(gzip.GzipFile, path))


def _unpack_tar(path: Path, unpacker: _Unpacker) -> None:
    """Unpack a .tar.gz. It has no list of contents, so it is read through, and all of its bytes count."""
    with gzip.open(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            unpacker.check(count, member.offset_data + member.size)
            if not member.isdir():
                content = partial(archive.extractfile, member) if member.isfile() else lambda: None
                unpacker.add(member.name, member.size, content)
        file.read(MIB)  # reaching the end verifies the checksum


def _unpack_zip(path: Path, unpacker: _Unpacker) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        wanted = [member for member in members if _is_wanted(member.filename)]
        size = sum(member.file_size for member in wanted)
        unpacker.check(len(members), size)
        if any(member.header_offset < 0 for member in wanted):  # zipfile would fail on it with a bare OSError
            raise zipfile.BadZipFile
        if any(member.flag_bits & 1 for member in wanted):
            raise UserError(f"{path.name} is protected by a password. Unpack it yourself, and choose the folder.")
        require_space(unpacker.folder, size, f"Unpacking {path.name}")
        for member in members:
            unpacker.add(_zip_name(member), member.file_size, partial(archive.open, member))


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. A Mac writes names in UTF-8 without saying so, and zipfile then reads code page 437."""
    with suppress(UnicodeError):
        return member.filename.encode("cp437").decode()
    return member.filename
