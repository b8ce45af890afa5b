"""Exit with 0 if Trickletune can be installed with the Python that runs this. Otherwise print why not, and exit with 1.

The start scripts run this with each Python that they find, so it must also work on versions that are too old. They
check the computer itself, since no other Python could cure that.
"""

import importlib
import os
import platform
import struct
import sys
import sysconfig
from pathlib import Path

_OLDEST, _NEWEST = (3, 11), (3, 14)  # the pinned packages have no builds for 3.15
_TORCH_PLATFORMS = {"win32": ("win-amd64",), "darwin": ("arm64",), "linux": ("x86_64", "aarch64")}


def objection() -> "str | None":
    """Return what is wrong with this Python, as the end of a sentence, or None if nothing is."""
    if not _OLDEST <= sys.version_info[:2] <= _NEWEST:
        return "is too old" if sys.version_info[:2] < _OLDEST else "is too new for the libraries that Trickletune uses"
    if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "is a free-threaded or other special build, which Trickletune does not support"
    if struct.calcsize("P") < 8:
        return "is a 32-bit program, and PyTorch needs a 64-bit one"
    # On Windows, platform.machine() can name the computer's processor, even for a program that is being emulated.
    built_for = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
    if built_for not in _TORCH_PLATFORMS.get(sys.platform, ()):
        if sys.platform == "darwin":
            return "runs as an Intel program, and PyTorch needs one for Apple silicon"
        return f"is built for {built_for}, and PyTorch is not"
    if "PythonSoftwareFoundation.Python." in sys.base_prefix:
        return "is from the Microsoft Store, and Windows hides its files and deletes them when it is uninstalled"
    for module, remedy in (("ensurepip", " (on Debian and Ubuntu, the package python3-venv)"), ("ssl", "")):
        try:
            importlib.import_module(module)
        except ImportError:
            return f"lacks its {module} module{remedy}"
    own_runtime = Path(sys.base_prefix, "msvcp140.dll")  # Anaconda has one, and Windows prefers it to the system's
    if own_runtime.exists():
        from installing.windows_runtime import is_too_old

        if is_too_old(own_runtime):
            return "brings its own Visual C++ runtime, which is too old for PyTorch"
    return None


if __name__ == "__main__":
    sys.path.insert(0, os.fspath(Path(__file__).parent))
    reason = objection()
    if reason:
        print(f"Python {platform.python_version()} on this computer {reason}.")
    sys.exit(1 if reason else 0)
