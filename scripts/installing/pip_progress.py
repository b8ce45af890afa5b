"""Works out how far a `pip install` has come, from the lines that it prints and the files that it writes.

The pip that comes with Python 3.11 reports no progress that a program can read. But it announces each download with its
size, writes it into the temporary folder that we gave it, and lists the packages before it unpacks them in that order.
"""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

_FETCHING = re.compile(r"\s*(Downloading|Using cached) (\S+\.whl) \(([\d.]+) (kB|MB|GB)\)")
_COLLECTING = re.compile(r"Collecting ([\w.-]+)")
UNPACKING = "Installing collected packages: "
_UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}
_DOWNLOAD_SHARE = 0.5  # of the bar; unpacking has the rest


class PipProgress:
    """Follows one run of pip. `expected_download` is an estimate in bytes, since pip never states the total."""

    def __init__(self, temporary_folder: Path, packages: Path, expected_download: float) -> None:
        self._temporary_folder, self._packages, self._expected_download = temporary_folder, packages, expected_download
        self._activity = "Looking for the files"
        self._finished_bytes = 0.0
        self._download: tuple[str, float] | None = None  # the present file's name and size
        self._to_unpack: list[str] = []
        self._installed_before = self._installed()

    def read(self, line: str) -> None:
        """Take in a line of pip's output."""
        if self._download:  # pip prints nothing during a download, so it is over
            self._finished_bytes += self._download[1]
            self._download = None
        if fetching := _FETCHING.match(line):
            self._download = unquote(fetching[2]).rpartition("/")[2], float(fetching[3]) * _UNITS[fetching[4]]
        elif collecting := _COLLECTING.match(line):
            self._activity = f"Fetching {collecting[1]}"
        elif line.startswith(UNPACKING):
            self._to_unpack = line.removeprefix(UNPACKING).strip().split(", ")

    def state(self) -> tuple[float, str]:
        """Return the fraction that is done, and what pip is doing now."""
        if self._to_unpack:
            total = len(self._to_unpack)
            done = min(len(self._installed() - self._installed_before), total - 1)
            fraction = _DOWNLOAD_SHARE + (1 - _DOWNLOAD_SHARE) * done / total
            return fraction, f"Unpacking {self._to_unpack[done]} ({done + 1} of {total})"
        name, size = self._download or ("", 0.0)
        received = min(self._size_so_far(name), size)
        total_bytes = max(self._expected_download, self._finished_bytes + size, 1)
        fraction = _DOWNLOAD_SHARE * (self._finished_bytes + received) / total_bytes
        if size < _UNITS["MB"]:
            return fraction, self._activity
        return fraction, f"Fetching {name.partition('-')[0]}, {received / 1e6:,.0f} of {size / 1e6:,.0f} MB"

    def _size_so_far(self, name: str) -> int:
        with suppress(OSError):  # pip removes its folders as it goes
            return max((file.stat().st_size for file in self._temporary_folder.glob(f"*/{name or '.whl'}")), default=0)
        return 0

    def _installed(self) -> set[Path]:
        """Return a file for each package that is installed in full. pip writes it after unpacking and compiling."""
        with suppress(OSError):
            return set(self._packages.glob("*.dist-info/INSTALLER"))
        return set()
