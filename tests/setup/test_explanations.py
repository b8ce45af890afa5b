"""A failure to install or to load PyTorch is explained by its own cause."""

import errno
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from trickletune.engine.errors import UserError, explain_os_error
from trickletune.engine.hardware import install_checks
from trickletune.engine.hardware.pip_failures import read_pip_failure
from trickletune.engine.hardware.torch_builds import install_cuda_build

from tests.support.ports import free_port

RETRIED = "WARNING: Retrying (Retry(total=4)) after connection broken by 'ReadTimeoutError'\n"
OS_ERROR = "ERROR: Could not install packages due to an OSError: "


@pytest.mark.parametrize("cause", ["network", "proxy", "no wheel"])
def test_what_the_real_pip_prints_is_understood(tmp_path, cause):
    nobody = f"http://127.0.0.1:{free_port()}"
    (tmp_path / "torch-2.13.0-cp27-cp27m-win32.whl").touch()
    options = {
        "network": ["--index-url", nobody],
        "proxy": ["--index-url", nobody, "--proxy", nobody],
        "no wheel": ["--no-index", "--find-links", tmp_path],
    }
    variables = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    pip = [sys.executable, "-m", "pip", "--isolated", "download", "--disable-pip-version-check", "--retries=1"]
    result = subprocess.run(
        [*pip, "torch==2.13.0", *options[cause]],
        env=variables | {"PIP_CONFIG_FILE": os.devnull},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    failure = read_pip_failure(result.stderr)
    assert (failure.cause, failure.found_nothing) == (cause, True)
    assert ("internet" in failure.advice) == (cause == "network")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("[WinError 112] Es steht nicht genug Speicherplatz zur Verfügung", "disk"),
        ("[WinError 206] Der Dateiname oder die Erweiterung ist zu lang", "path"),
        ("[Errno 2] No such file\nHINT: ... https://pip.pypa.io/warnings/enable-long-paths", "path"),
        ("[WinError 5] Zugriff verweigert: 'c10.dll'", "access"),
    ],
)
def test_a_connection_that_recovered_does_not_take_the_blame(error, cause):
    assert read_pip_failure(RETRIED + OS_ERROR + error).cause == cause


@pytest.mark.parametrize(
    ("free", "prefix", "message", "downloads"),
    [(2**30, "env", r"only 1\.0 GiB is free", 0), (2**40, "x" * 70, "start.bat", 0), (2**40, "env", "is in use", 1)],
)
def test_enabling_the_gpu_checks_first_and_names_the_cause(monkeypatch, free, prefix, message, downloads):
    commands, failure = [], subprocess.CompletedProcess([], 1, "", f"{OS_ERROR}[WinError 5]\nCheck the permissions.")
    monkeypatch.setattr(subprocess, "run", lambda command, **options: commands.append(command) or failure)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free))
    monkeypatch.setattr(install_checks, "paths_are_limited", lambda: True)
    monkeypatch.setattr(sys, "prefix", f"/{prefix}")
    with pytest.raises(UserError, match=message) as refusal:
        install_cuda_build("581.15", 8.6)
    assert (len(commands), "internet" in str(refusal.value)) == (downloads, False)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(126, "vc_redist.x64.exe"), (1114, "vc_redist.x64.exe"), (1455, "paging file"), (4551, "blocked"), (206, "path")],
)
def test_a_library_that_does_not_load_is_not_blamed_on_the_drive(number, cause):
    error = OSError(errno.EINVAL, 'Module introuvable. Error loading "C:\\torch\\c10.dll" or one of its dependencies.')
    error.winerror = number
    assert cause in explain_os_error(error)
    assert "drive is connected" not in explain_os_error(error)
