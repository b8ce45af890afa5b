"""Reading from the disk itself, past the page cache."""

import errno
import os
import sys
from io import FileIO
from pathlib import Path

PAGE = 4096


def open_uncached(path: Path) -> FileIO:
    """Offsets, sizes and buffers must be multiples of `PAGE`. Where the system cannot, this is an ordinary file."""
    if sys.platform == "linux":
        try:
            return FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))
        except OSError as error:
            if error.errno != errno.EINVAL:  # the file system's way to say no
                raise
    file = FileIO(path)
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
    return file
