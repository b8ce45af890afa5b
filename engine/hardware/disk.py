"""Opens files to read from the disk itself, past the page cache, and measures how fast that is."""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from trickletune.engine.files import require_space, sync
from trickletune.engine.units import MIB

PAGE = 4096

_TEST_FILE_BYTES = 128 * MIB
_TEST_PIECE_BYTES = 8 * MIB

# These are the parameters of Windows' CreateFileW, and one of its errors.
_GENERIC_READ, _FILE_SHARE_READ_WRITE, _OPEN_EXISTING, _FILE_FLAG_NO_BUFFERING = 0x80000000, 3, 3, 0x20000000
_ERROR_INVALID_PARAMETER = 87


def open_uncached(path: Path) -> FileIO:
    """Open a file for reads that bypass the page cache, or as an ordinary file where the system cannot.

    Offsets, sizes and buffer addresses must be multiples of `PAGE`.
    """
    if sys.platform == "linux":
        try:
            return FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means that this file system has no direct reads
                raise
    if sys.platform == "win32" and (unbuffered := _open_without_buffering(path)):
        return unbuffered
    return _uncached_on_a_mac(FileIO(path))


if sys.platform == "win32":
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes, _create_file.restype = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE), HANDLE

    def _open_without_buffering(path: Path) -> FileIO | None:
        """Open a file with a flag that `os.open` cannot pass. Return None if its file system refuses the flag."""
        handle = _create_file(
            str(path), _GENERIC_READ, _FILE_SHARE_READ_WRITE, None, _OPEN_EXISTING, _FILE_FLAG_NO_BUFFERING, None
        )
        if handle != HANDLE(-1).value:
            return FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))
        if (code := ctypes.get_last_error()) == _ERROR_INVALID_PARAMETER:
            return None
        raise OSError(None, ctypes.FormatError(code), str(path), code)


def _uncached_on_a_mac(file: FileIO) -> FileIO:
    """On macOS, keep this file's reads and writes out of the page cache. Pages that are there already still serve."""
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
    return file


def read_rates(folder: Path) -> tuple[float, float]:
    """Return the bytes a second that are read from the disk that holds `folder`, and from the page cache."""
    require_space(folder, 2 * _TEST_FILE_BYTES, "The speed test")
    with tempfile.TemporaryDirectory(dir=folder) as scratch, mmap.mmap(-1, _TEST_PIECE_BYTES) as buffer:
        path = Path(scratch) / "noise"
        buffer.write(os.urandom(_TEST_PIECE_BYTES))  # no drive can compress random bytes
        with _uncached_on_a_mac(FileIO(path, "w")) as file:
            while file.tell() < _TEST_FILE_BYTES:
                file.write(buffer)  # from whole pages, as macOS needs to bypass its cache
        sync(path)

        def rate(open_file: Callable[[Path], FileIO]) -> float:
            started, size = time.perf_counter(), 0
            with open_file(path) as source:
                while count := source.readinto(buffer):
                    size += count
            return size / (time.perf_counter() - started)

        from_disk = rate(open_uncached)
        rate(FileIO)  # fills the cache, which a Mac's writer has bypassed, and Windows' direct reader may have emptied
        return from_disk, rate(FileIO)
