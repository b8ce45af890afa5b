"""Decides where a copy of Trickletune has its virtual environment, and keeps track of whether that is ready.

On Linux and macOS it is `.venv` in the checkout. Windows limits a path to 259 characters and torch's files take most of
them, so there it is in the user's profile, wherever the ZIP was unpacked. That environment is named after the pinned
versions, and is shared by every copy that pins the same ones. A second copy or a moved folder thus installs nothing.
"""

import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

SETUP_VARIABLE = "TRICKLETUNE_SETUP"
_CHECKOUT_VARIABLE = "TRICKLETUNE_CHECKOUT"


def shared_environment_name(checkout: Path) -> str:
    pins = (checkout / "constraints.txt").read_text(encoding="utf-8")
    return f"env-{hashlib.sha256(pins.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Environment:
    """A checkout's virtual environment, which may not have been made yet."""

    checkout: Path
    folder: Path
    setup_folder: Path
    """Holds the lock, the log and any Python that a start script has downloaded."""
    is_shared: bool

    @classmethod
    def of(cls, checkout: Path, platform: str = sys.platform) -> "Environment":
        if platform != "win32":
            return cls(checkout, checkout / ".venv", checkout / ".tools", is_shared=False)
        # start.bat names this folder too. It is shorter than %LOCALAPPDATA%, which leaves room for a long user name.
        setup_folder = Path(os.environ.get(SETUP_VARIABLE) or Path.home() / ".trickletune").absolute()
        return cls(checkout, setup_folder / shared_environment_name(checkout), setup_folder, is_shared=True)

    @property
    def python(self) -> Path:
        return python_in(self.folder)

    @property
    def packages(self) -> Path:
        """The folder `site-packages`."""
        return next(self.folder.glob("lib/python*/site-packages"), self.folder / "Lib" / "site-packages")

    @property
    def log(self) -> Path:
        return self.setup_folder / "setup.log"

    @property
    def unfinished_marker(self) -> Path:
        """A file that exists while a package may be half unpacked."""
        return self.folder / "installing"

    def _stamp(self, tests: bool) -> Path:
        """Name the file that marks a finished install.

        It is written last, so an interrupted install is noticed. Its name is a hash of the requirements and, for an
        environment inside the checkout, of the checkout's path. Changing either one causes a new install.
        """
        pins = b"".join((self.checkout / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
        place = b"" if self.is_shared else os.fsencode(self.checkout)
        return self.folder / f"ready-{'tests' if tests else 'app'}-{hashlib.sha256(pins + place).hexdigest()[:16]}"

    def is_ready(self, tests: bool) -> bool:
        is_whole = self._stamp(tests).exists() and not self.unfinished_marker.exists()
        return is_whole and self.python.exists() and self._has_base_python()

    def _has_base_python(self) -> bool:
        """Return whether the Python that the environment was made from is still installed."""
        configuration = self.folder / "pyvenv.cfg"
        lines = configuration.read_text("utf-8", errors="replace").splitlines() if configuration.exists() else []
        homes = [Path(line.removeprefix("home = ")) for line in lines if line.startswith("home = ")]
        return any(program.is_file() for home in homes for program in home.glob("python*"))

    def mark_not_ready(self) -> None:
        """Remove the stamps before versions change. In a shared environment they never do, so other copies' stay."""
        if not self.is_shared:
            for stamp in self.folder.glob("ready-*"):
                stamp.unlink()

    def mark_ready(self, tests: bool) -> None:
        if self.is_shared:
            # The editable install names one copy. This line puts the copy that was started ahead of it, in the app and
            # in every process that the app starts. PYTHONPATH could not hold a folder whose name has a semicolon.
            line = f"import os, sys; sys.path.extend(filter(None, [os.environ.get({_CHECKOUT_VARIABLE!r})]))\n"
            (self.packages / "trickletune-checkout.pth").write_text(line, encoding="ascii")
        self._stamp(tests=False).touch()
        self._stamp(tests).touch()

    def variables(self) -> dict[str, str]:
        """Return the environment variables with which this environment's Python runs this checkout."""
        return {_CHECKOUT_VARIABLE: str(self.checkout)} if self.is_shared else {}


def python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def is_running(folder: Path) -> bool:
    """Return whether a shared environment is in use. Windows lets no one write to a program while it runs."""
    try:
        python_in(folder).open("r+b").close()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
