"""Checks for Microsoft's Visual C++ runtime, which torch needs on Windows and which Python does not ship whole."""

import os
import struct
import sys
from pathlib import Path

RUNTIME_LIBRARIES = (
    "msvcp140.dll",
    "msvcp140_atomic_wait.dll",
    "vcruntime140.dll",
    "vcruntime140_1.dll",
    "vcomp140.dll",
)
"""The runtime's files that the pinned wheels import."""

_OLDEST_VERSION = (14, 40)  # std::mutex changed here, and a program built since crashes on an earlier msvcp140.dll
_VERSION_RESOURCE = "VS_VERSION_INFO".encode("utf-16-le")
_VERSION_SIGNATURE = struct.pack("<I", 0xFEEF04BD)  # the start of the structure VS_FIXEDFILEINFO


def is_too_old(library: Path) -> bool:
    """Return whether a file of the runtime is older than torch needs. One that states no version is trusted."""
    resource = library.read_bytes().rpartition(_VERSION_RESOURCE)[2]
    fields = resource.partition(_VERSION_SIGNATURE)[2]
    if len(fields) < 8:
        return False
    _structure_version, minor, major = struct.unpack_from("<IHH", fields)
    return (major, minor) < _OLDEST_VERSION


def runtime_problem() -> str | None:
    """Return a sentence if the runtime is missing or too old, looking where Windows and torch will look."""
    python, windows = Path(sys.base_prefix), Path(os.environ.get("SYSTEMROOT", r"C:\Windows"))
    folders = (python, python / "Library" / "bin", windows / "System32")
    for name in RUNTIME_LIBRARIES:
        library = next((folder / name for folder in folders if (folder / name).exists()), None)
        if library is None:
            return f"PyTorch needs the Microsoft Visual C++ runtime, and this computer lacks it ({name} is missing)."
        if name == "msvcp140.dll" and is_too_old(library):
            return "PyTorch needs a newer Microsoft Visual C++ runtime than this computer has."
    return None
