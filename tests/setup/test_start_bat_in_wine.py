"""`start.bat` and the set-up behind it, with Windows' Python and Windows' wheels under Wine.

Wine has no PowerShell, so the download of uv is not run. It allows long paths, so they are measured instead. Its cmd
expands a line's percent signs twice, so no path that `start.bat` is given has one.
"""

import re
import shutil
import zipfile

import pytest
from trickletune.engine.hardware.install_checks import DEEPEST_INSTALLED_PATH
from trickletune.engine.paths import LONGEST_WINDOWS_PATH

from scripts.installing.windows_runtime import RUNTIME_LIBRARIES, is_too_old
from tests.support.commands import ROOT
from tests.support.installs import copy_checkout
from tests.support.wine import PACKAGES, PYTHON, WHEELS, windows_computer

SET_UP = (
    *("start.bat", "scripts/bootstrap.py", "scripts/check_python.py", "scripts/installing", "trickletune"),
    *(f"engine/hardware/{name}.py" for name in ("install_checks", "pip_failures", "torch_builds")),
    "engine/errors.py",
)
pytestmark = [pytest.mark.slow(inputs=SET_UP), pytest.mark.xdist_group("start.bat")]

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_COMPILE": "0", "PIP_CERT": None, "PIP_CONSTRAINT": None}


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    with windows_computer(folder) as computer:
        yield computer
    shutil.rmtree(folder)  # it holds over a gigabyte


def unpack(windows, name):
    """Put a copy where Extract All would, at a path that left no room for an environment inside it."""
    checkout = copy_checkout(windows.home / "Downloads" / name / "trickletune-main")
    assert len(windows.path(checkout)) > 61
    return checkout


def start(windows, checkout, *arguments, **options):
    variables = OFFLINE | {"PIP_FIND_LINKS": "file:///" + windows.path(WHEELS).replace("\\", "/").replace(" ", "%20")}
    # Without the folder, Wine's cmd takes the name for its own command `start`.
    return windows.run("cmd", "/c", r".\start.bat", *arguments, cwd=checkout, **variables | options)


def test_the_limits_that_set_up_checks_are_those_of_the_pinned_wheels(windows):
    lengths, imported = [], set()
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                path = re.sub(r"^(torch-[\d.]+)\.dist-info", r"\1+cu130.dist-info", name)
                path = re.sub(r"([^/]+)\.py$", r"__pycache__/\1.cpython-311.pyc", path)
                lengths += [len(path), len(path.rpartition("/")[0]) + 12]  # a folder must leave room for an 8.3 name
                if name.endswith((".dll", ".pyd")) and wheel.name.startswith(("torch", "bitsandbytes")):
                    found = re.findall(rb"\0((?:msvcp|vcruntime|vcomp)140\w*\.dll)\0", archive.read(name).lower())
                    imported.update(map(bytes.decode, found))
    assert max(lengths) == DEEPEST_INSTALLED_PATH
    assert imported == set(RUNTIME_LIBRARIES)
    assert not is_too_old(PYTHON / "msvcp140.dll")


@pytest.mark.timeout(1500)  # Wine is slow to create tens of thousands of files
def test_start_bat_installs_at_a_short_path_and_a_second_copy_shares_it(windows):
    first = unpack(windows, "Mes modèles & données (1)")
    result = start(windows, first, "--help")
    assert result.stdout.startswith("usage: trickletune")
    assert len(result.stderr.splitlines()) == 5
    [environment] = (windows.home / ".trickletune").glob("env-????????")
    assert "Successfully installed" in (environment.parent / "setup.log").read_text(encoding="utf-8")
    assert max(len(windows.path(path)) for path in environment.rglob("*")) <= LONGEST_WINDOWS_PATH
    assert not (first / ".venv").exists()

    second = unpack(windows, "Mise à jour; prête!")
    shutil.rmtree(first)
    result = start(windows, second, "hardware")
    assert ("PyTorch        built for CPU" in result.stdout, result.stderr) == (True, "")
    assert "no-such-file" in start(windows, second, "data", "no-such-file.csv", status=2).stderr

    code = "import sys, pathlib; from scripts.installing.environment import *; print(is_running(Path(sys.argv[1])))"
    for python, expected in ((environment / "Scripts" / "python.exe", "True\n"), ("python", "False\n")):
        assert windows.run(python, "-c", code, environment, cwd=second).stdout == expected


@pytest.mark.parametrize(
    ("computer", "message"),
    [
        ({"WINEPATH": None, "typed": "N"}, "found none that it can use"),
        ({"WINEPATH": None, "typed": "Y"}, "could not be downloaded"),
        ({"TRICKLETUNE_SETUP": "C:\\" + "x" * 60}, "leave room for only 66"),
    ],
)
def test_start_bat_refuses_before_any_download(windows, computer, message):
    result = start(windows, unpack(windows, f"Téléchargé {message}"), "hardware", status=2, **computer)
    assert message in result.stdout + result.stderr
    assert "[1/3]" not in result.stderr


def test_start_bat_passes_over_store_python_for_the_one_that_it_downloaded(windows):
    checkout, setup = unpack(windows, "Python du Microsoft Store"), windows.home / "Réglages (1)"
    (checkout / "scripts" / "bootstrap.py").write_text("import sys; print(ascii(sys.executable))")
    store = windows.drive_c / "WindowsApps" / "PythonSoftwareFoundation.Python.3.11_x64"
    store.parent.mkdir()
    store.symlink_to(PYTHON)
    computer = {"WINEPATH": f"{windows.path(store)};{windows.path(PYTHON)}/Library/bin", "TRICKLETUNE_SETUP": setup}
    assert "is from the Microsoft Store" in start(windows, checkout, "hardware", typed="N", status=2, **computer).stdout

    (setup / "python").mkdir(parents=True)
    (downloaded := setup / "python" / "cpython-3.11.9-windows-x86_64-none").symlink_to(PYTHON)
    assert start(windows, checkout, **computer).stdout == f"{windows.path(downloaded / 'python.exe')!a}\n"


def test_the_shortcut_goes_on_a_desktop_that_onedrive_has_moved(windows):
    checkout, desktop = unpack(windows, "Zoë's 100% $PATH 模型 (2)"), windows.home / "OneDrive" / "Bureau à moi"
    desktop.mkdir(parents=True)
    folders = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Explorer\User Shell Folders"
    windows.run("reg", "add", folders, "/v", "Desktop", "/d", desktop, "/f")
    code = "from scripts.installing.shortcuts import *; write(usual_places()[0], Path.cwd())"
    windows.run("python", "-c", code, cwd=checkout)
    link = (desktop / "Trickletune.lnk").read_bytes()
    assert windows.path(checkout / "scripts" / "installing" / "icon.ico").encode("utf-16-le") in link
    assert b"start.bat" in link and (checkout / "scripts" / "installing" / "icon.ico").exists()


def test_torch_without_the_visual_cpp_runtime_is_explained(windows):
    code = (
        "from trickletune.engine.errors import explain_os_error\n"
        "try: import torch\n"
        "except OSError as error: print(ascii(explain_os_error(error)))"
    )
    without_runtime = windows.environment()["WINEDLLOVERRIDES"] + ";msvcp140="
    result = windows.run("python", "-c", code, cwd=ROOT, PYTHONPATH=PACKAGES, WINEDLLOVERRIDES=without_runtime)
    assert "Windows could not load a library" in result.stdout and "drive" not in result.stdout
