"""Reads a pack's ZIP file, which may come from anyone. Each entry's name, kind and size is checked first."""

import json
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from trickletune.engine.errors import UserError
from trickletune.engine.files import sync
from trickletune.engine.projects.pack_format import (
    MANIFEST_FILE,
    PACK_VERSION,
    SUFFIX,
    Manifest,
    belongs_in_a_pack,
    portable_name,
)
from trickletune.engine.tasks import Progress
from trickletune.engine.units import MIB

_LARGEST_JSON = 16 * MIB
_DISK_BLOCK = 4096
_ENCRYPTED = 0x1
_LAYOUT = re.compile(r"(?P<kind>runs|data|adapters)/(?P<number>0|[1-9][0-9]{0,5})/(?P<inside>.+)")
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


class DamagedPack(UserError):
    """A file is a pack, but it does not hold what a pack should."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"That pack is damaged ({problem}), so nothing was added. Copy it again, or pack it again.")


@contextmanager
def open_pack(file: Path) -> Iterator["PackReader"]:
    """Yield a reader for a pack. Messages give only the file's name, since its folder may be a temporary one."""
    if not file.is_file():
        raise UserError(f"There is no file at {file}. Check the path.")
    foreign = UserError(
        f"{file.name} is not a packed project, or only a part of it has arrived. Choose a whole {SUFFIX} file."
    )
    try:
        archive = zipfile.ZipFile(file)
    except (*_ZIP_FAULTS, ValueError) as error:
        raise foreign from error
    with archive:
        if MANIFEST_FILE not in archive.namelist():
            raise foreign
        yield PackReader(archive)


class PackReader:
    """An open pack whose entries have passed the checks."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        for entry in entries:
            _require_plain_file(entry)
        self.manifest = self._read_manifest()
        self._entries = [entry for entry in entries if entry.filename != MANIFEST_FILE]
        self.names = [entry.filename for entry in self._entries]
        """The path of every file apart from the manifest."""
        for name in self.names:
            self._require_in_layout(name)
        _require_distinct(self.names)
        self.size = sum(entry.file_size for entry in self._entries)
        """The bytes that unpacking writes. `zipfile` reads no more of an entry than it declares."""
        self.size_on_disk = self.size + _DISK_BLOCK * sum(name.count("/") for name in self.names)

    def _read_manifest(self) -> Manifest:
        content = self.read_json(MANIFEST_FILE)
        if isinstance(version := content.get("format_version"), int) and version > PACK_VERSION:
            raise UserError("That pack is in a format that this Trickletune cannot read. Update Trickletune.")
        try:
            return Manifest.model_validate(content)
        except ValidationError as error:
            raise DamagedPack(f"{MANIFEST_FILE} does not describe a project") from error

    def _require_in_layout(self, name: str) -> None:
        found = _LAYOUT.fullmatch(name)
        parts = tuple(found["inside"].split("/")) if found else ()
        if not found or any(part != portable_name(part) for part in parts):
            is_allowed = False
        elif found["kind"] == "runs":
            is_allowed = int(found["number"]) < len(self.manifest.runs) and belongs_in_a_pack(parts)
        else:  # a file beside an adapter's folder could make that pass for a run's
            is_allowed = found["kind"] == "data" or len(parts) > 1
        if not is_allowed:
            raise DamagedPack(f"it holds {name[:100]!r}, which does not belong in one")

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in one of the pack's small files."""
        entry = self._archive.getinfo(name)
        if entry.file_size > _LARGEST_JSON:
            raise DamagedPack(f"{name} is too large")
        try:
            content = json.loads(b"".join(self._pieces(entry)))
        except (ValueError, RecursionError) as error:
            raise DamagedPack(f"{name} is not valid JSON") from error
        if not isinstance(content, dict):
            raise DamagedPack(f"{name} does not hold what it should")
        return content

    def extract(self, folder: Path, on_progress: Progress) -> None:
        """Write every file below a new folder."""
        done = 0
        for entry in self._entries:
            (path := folder / entry.filename).parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                for piece in self._pieces(entry):
                    file.write(piece)
                    on_progress(done := done + len(piece), self.size)
            sync(path)

    def _pieces(self, entry: zipfile.ZipInfo) -> Iterator[bytes]:
        """Yield an entry's content. `zipfile` verifies its CRC at the end."""
        try:
            with self._archive.open(entry) as packed:
                while piece := packed.read(4 * MIB):
                    yield piece
        except _ZIP_FAULTS as error:
            raise DamagedPack(f"{entry.filename} has changed since it was packed") from error


def _require_plain_file(entry: zipfile.ZipInfo) -> None:
    """Refuse a link, a password, and any compression but deflate, since the others can fill the memory in one read."""
    is_file = stat.S_IFMT(entry.external_attr >> 16) in (0, stat.S_IFREG) and entry.header_offset >= 0
    is_readable = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and not entry.flag_bits & _ENCRYPTED
    if not (is_file and is_readable):
        raise DamagedPack(f"{entry.filename[:100]!r} is not a plain file")


def _require_distinct(names: list[str]) -> None:
    """Refuse two entries that some system would write to one place, and a file that is also a folder."""
    files = {name.casefold() for name in names}
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    if len(files) < len(names) or files & folders:
        raise DamagedPack("two of its files have the same name")
