"""Runs Windows' own Python, with the Windows builds of our dependencies, under Wine.

The first use builds these in `.tools/windows`, which takes a few minutes. Later uses find them there.

    python/     Windows' Python from conda-forge, with nothing but pip installed
    wheels/     the Windows wheels of our dependencies at the versions in constraints.txt, and setuptools
    packages/   those wheels, installed
    prefix/     a Wine prefix (drive C: and the registry), which each `windows_computer` copies

Wine is not Windows. It allows long paths, for one, so windows_rules.py enforces what it does not.
"""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import tomllib
from pathlib import Path, PureWindowsPath

import pytest
from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tests.support.commands import ROOT

TOOLS = ROOT / ".tools" / "windows"
PYTHON, WHEELS, PACKAGES, _PREFIX = (TOOLS / name for name in ("python", "wheels", "packages", "prefix"))
USER = "Zoë Müller"

_PYTHON_VERSION = "3.11"
_LINKER = "x86_64-w64-mingw32-ld"
_FOR_WINDOWS = ["--no-deps", "--only-binary=:all:", "--platform=win_amd64", f"--python-version={_PYTHON_VERSION}"]
_MARKERS = {
    "os_name": "nt",
    "sys_platform": "win32",
    "platform_system": "Windows",
    "platform_machine": "AMD64",
    "python_version": _PYTHON_VERSION,
    "python_full_version": f"{_PYTHON_VERSION}.0",
}


class WindowsComputer:
    """A Wine prefix of a test's own. `home` is the user's folder on its drive C:, as Linux sees it."""

    def __init__(self, prefix):
        self.prefix = prefix
        self.drive_c = prefix / "drive_c"
        self.home = self.drive_c / "users" / USER

    def path(self, path):
        """Spell a Linux path as Windows programs see it: on C: if it lies there, and otherwise on Z:."""
        drive, root = ("C:/", self.drive_c) if path.is_relative_to(self.drive_c) else ("Z:/", "/")
        return str(PureWindowsPath(drive, path.relative_to(root)))

    def environment(self, **variables):
        """Return the variables for a Windows program, in which `python` is on the PATH. None removes a variable.

        The app folder is Windows' usual one, under `home`, unless TRICKLETUNE_HOME is given here.
        """
        linux_only = ("TRICKLETUNE_HOME", "PYTHONPATH", "VIRTUAL_ENV", "DISPLAY", "WAYLAND_DISPLAY", "TMPDIR")
        environment = {name: value for name, value in os.environ.items() if name not in linux_only}
        environment |= {
            "USER": USER,
            "LC_ALL": "C.UTF-8",  # Wine decodes file names by the locale
            "WINEPREFIX": self.prefix.as_posix(),
            "WINEDEBUG": "-all",
            "WINEPATH": f"{self.path(PYTHON)};{self.path(PYTHON / 'Library' / 'bin')}",
            # numpy needs functions that Wine's C runtime lacks. The others would install Mono, Gecko and menu entries.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe=",
            "KMP_AFFINITY": "disabled",  # torch's OpenMP asks for a processor layout that Wine does not give
        }
        return {name: self._spell(value) for name, value in (environment | variables).items() if value is not None}

    @contextlib.contextmanager
    def started(self, *command, cwd=None, typed="", **variables):
        """Yield a running Windows program, and kill it afterwards. Its `printed()` gives its stdout and stderr so far.

        A `Path`, in the command or as a variable's value, is spelt for Windows. `typed` is the program's stdin.
        """
        pipe = subprocess.PIPE  # Windows' Python does not start with a Linux file as its output
        process = subprocess.Popen(
            ["wine", *map(self._spell, command)],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=cwd or self.home,
            env=self.environment(**variables),
        )
        outputs = [_Output(process.stdout), _Output(process.stderr)]
        process.printed = lambda: [output.text() for output in outputs]
        process.outputs = outputs
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(typed.encode())
            yield process
        finally:
            process.kill()
            process.wait()

    def run(self, *command, status=0, **options):
        """Run a Windows program to its end, and check its status unless that is None. The options are `started`'s."""
        with self.started(*command, **options) as process:
            process.wait()
            for output in process.outputs:
                output.join()
            result = subprocess.CompletedProcess(command, process.returncode, *process.printed())
        assert status in (None, result.returncode), f"Status {result.returncode}:\n{result.stdout}{result.stderr}"
        return result

    @contextlib.contextmanager
    def switched_on(self):
        """Keep Wine's server and services running, and afterwards end them and every program of this prefix."""
        quiet = {"env": self.environment(), "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            subprocess.run(["wineserver", "--persistent"], check=True, **quiet)
            # The first program starts the services, which would hold its pipes open for as long as they run.
            subprocess.run(["wine", "cmd", "/c", "exit"], check=True, **quiet)
            yield self
        finally:
            for option in ("--kill", "--wait"):
                subprocess.run(["wineserver", option], check=False, **quiet)

    def _spell(self, word):
        return self.path(word) if isinstance(word, Path) else str(word)


class _Output(threading.Thread):
    """Drains a pipe, so that the program never waits for its reader."""

    def __init__(self, pipe):
        super().__init__(daemon=True)
        self._pipe, self._pieces = pipe, []
        self.start()

    def run(self):
        with self._pipe:
            while piece := self._pipe.read1():
                self._pieces.append(piece)

    def text(self):
        return b"".join(self._pieces).decode(errors="replace").replace("\r\n", "\n")


@contextlib.contextmanager
def windows_computer(folder):
    """Yield a new `WindowsComputer` in `folder`, which takes a few seconds. Without Wine, skip the test."""
    _require_programs()
    _build()
    prefix = shutil.copytree(_PREFIX, folder / "wine", symlinks=True, copy_function=_link_or_copy)
    with WindowsComputer(prefix).switched_on() as computer:
        yield computer


def _link_or_copy(source, destination):
    """Share the programs and libraries, which are large and never change. Wine rewrites the registry in place."""
    if source.endswith((".dll", ".exe")):
        with contextlib.suppress(OSError):  # another drive
            return os.link(source, destination)
    return shutil.copy2(source, destination)


def _require_programs():
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("Windows' Python runs under Wine only on Linux for x86-64")
    for name in ("wine", "wineserver", _LINKER, "micromamba"):
        if shutil.which(name) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see .ci/run")


def _build():
    """Build each part that is missing, unfinished, or was made from other inputs."""
    TOOLS.mkdir(parents=True, exist_ok=True)
    requirements = _windows_requirements()
    wine_version = _call("wine", "--version")
    with FileLock(TOOLS / "build.lock"):
        for part, inputs, build in (
            (PYTHON, [_PYTHON_VERSION], _build_python),
            (WHEELS, requirements, lambda: _download_wheels(requirements)),
            (PACKAGES, requirements, _install_wheels),
            (_PREFIX, [wine_version, USER], _build_prefix),
        ):
            stamp = part.with_suffix(".built")
            if not (part.exists() and stamp.exists() and stamp.read_text(encoding="utf-8") == "\n".join(inputs)):
                stamp.unlink(missing_ok=True)
                build()
                stamp.write_text("\n".join(inputs), encoding="utf-8")


def _windows_requirements():
    """List every package that the product needs on Windows, with its version where constraints.txt has one.

    pip judges markers such as `sys_platform == "win32"` by the system that it runs on, even with `--platform`. So this
    follows the dependencies itself, through the metadata of the packages that are installed here.
    """
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = {canonicalize_name(Requirement(line).name): line for line in lines if line and not line.startswith("#")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    seen = set()

    def follow(dependencies, extra):
        for requirement in map(Requirement, dependencies):
            if requirement.marker and not requirement.marker.evaluate(_MARKERS | {"extra": extra}):
                continue
            name = canonicalize_name(requirement.name)
            for wanted in ("", *requirement.extras):
                if (name, wanted) not in seen:
                    seen.add((name, wanted))
                    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # it is for Windows only
                        follow(importlib.metadata.requires(name) or [], wanted)

    follow([*project["dependencies"], "setuptools"], "")
    return sorted({pins.get(name, name) for name, _ in seen})


def _build_python():
    shutil.rmtree(PYTHON, ignore_errors=True)
    packages = [f"python={_PYTHON_VERSION}", "pip", "vc14_runtime"]
    _call("micromamba", "create", "-q", "-y", "-p", PYTHON, "-c", "conda-forge", "--platform", "win-64", *packages)
    # micromamba lays out pure Python packages as on Linux, in `lib`, which to Windows is the same name as `Lib`.
    for misplaced in PYTHON.glob("lib/python*/site-packages"):
        shutil.copytree(misplaced, PYTHON / "Lib" / "site-packages", dirs_exist_ok=True)
    shutil.rmtree(PYTHON / "lib", ignore_errors=True)


def _download_wheels(requirements):
    """Fetch the wheels that are missing, and delete those of other versions."""
    wanted = {canonicalize_name(each.name): each.specifier for each in map(Requirement, requirements)}
    present = set()
    for wheel in sorted(WHEELS.glob("*.whl")):
        name, version, *_ = parse_wheel_filename(wheel.name)
        if name in wanted and version in wanted[name]:
            present.add(name)
        else:
            wheel.unlink()
    if missing := [name + str(versions) for name, versions in wanted.items() if name not in present]:
        _call(sys.executable, "-m", "pip", "download", *_FOR_WINDOWS, "--dest", WHEELS, *missing)


def _install_wheels():
    shutil.rmtree(PACKAGES, ignore_errors=True)
    options = ["--no-index", "--no-compile", "--target", PACKAGES]
    _call(sys.executable, "-m", "pip", "install", *_FOR_WINDOWS, *options, *WHEELS.glob("*.whl"))


def _build_prefix():
    shutil.rmtree(_PREFIX, ignore_errors=True)
    _PREFIX.mkdir()
    with WindowsComputer(_PREFIX).switched_on() as computer:
        computer.run("winecfg", "-v", "win10")
    for link in computer.home.rglob("*"):  # Wine points Desktop, Documents and the like at the Linux user's own
        if link.is_symlink():
            link.unlink()
            link.mkdir()
    # Extensions written in Rust take their random numbers from a library that Wine 8 lacks.
    library = computer.drive_c / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        with tempfile.TemporaryDirectory() as folder:
            exports = Path(folder) / "exports.def"
            exports.write_text("LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
            _call(_LINKER, "--shared", "--entry=0", "-o", library, exports)


def _call(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout
