"""What set-up checks first, what it prints, and what it does when pip fails."""

import shutil
import struct
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.hardware import install_checks
from trickletune.engine.hardware.torch_builds import torch_variant
from trickletune.engine.units import GIB

from scripts.installing import gpus, steps, windows_runtime
from scripts.installing.environment import Environment
from scripts.installing.pip_progress import PipProgress
from scripts.installing.steps import ensure_installed
from tests.support.commands import ROOT

OLD_GPU, GPU_BUILD = "550.54, 7.5", "torch==2.13.0+cu126"
OS_ERROR = "ERROR: Could not install packages due to an OSError: "
UNPACKING = "Installing collected packages: torch\n"
UNREACHABLE = "WARNING: Retrying after 'NewConnectionError'\nERROR: No matching distribution found for torch"


@pytest.mark.parametrize(
    ("platform", "nvidia", "amd", "variant"),
    [
        ("win32", "581.15, 8.9", False, "cu130"),
        ("win32", "560.94, 8.6", False, "cu126"),
        ("win32", "581.15, 6.1", False, "cu126"),
        ("win32", "576.52, 12.0", False, "cu130"),
        ("win32", "472.12", False, "cu126"),
        ("win32", None, False, None),
        ("linux", "580.65.06, 8.9", True, None),
        ("linux", "550.54.14, 7.5", False, "cu126"),
        ("linux", None, True, "rocm7.2"),
        ("linux", None, False, None),
        ("darwin", None, False, None),
    ],
)
def test_the_torch_build_suits_the_hardware(platform, nvidia, amd, variant):
    assert torch_variant(platform, nvidia, amd) == variant


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_a_driver_too_old_to_give_the_capability_still_counts_as_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\ncase $1 in *compute_cap) exit 2;; esac\necho 472.12\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.nvidia_gpu() == "472.12"


def test_set_up_prints_a_few_lines_and_logs_the_rest(setup, capfd):
    ensure_installed(setup.environment, tests=False)
    printed = capfd.readouterr()
    assert (printed.out, len(printed.err.splitlines())) == ("", 5)
    assert "chatter" not in printed.err and "\r" not in printed.err.replace("\r\n", "")
    assert setup.environment.log.read_text().count("Collecting chatter") == 2
    assert all(Path(call.variables["TEMP"]).parent == setup.environment.folder for call in setup.calls())

    ensure_installed(setup.environment, tests=False)
    assert (capfd.readouterr().err, len(setup.calls())) == ("", 2)
    ensure_installed(setup.environment, tests=True)
    assert (setup.calls()[-1].words.endswith(".[test]"), len(setup.made)) == (True, 1)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_failure_names_the_log_and_only_a_terminal_gets_a_bar(setup, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    setup.fail({"--editable": "ERROR: something new"})
    with pytest.raises(UserError, match="something new") as failure:
        ensure_installed(setup.environment, tests=False)
    assert str(failure.value).endswith(str(setup.environment.log))
    printed = capsys.readouterr().err
    assert ("\r  [----" in printed, "chatter\nERROR: something new" in printed) == (terminal, not terminal)
    assert not setup.environment.is_ready(tests=False)


def test_the_bar_follows_the_bytes_and_then_the_packages(tmp_path):
    def write(name, size=0):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(bytes(size))

    write("packages/pip-24.0.dist-info/INSTALLER")
    progress = PipProgress(tmp_path / "tmp", tmp_path / "packages", expected_download=10e6)
    progress.read("  Using cached sympy-1.14.0-py3-none-any.whl (2.0 MB)\n")
    progress.read("  Downloading https://example.org/torch-2.13.0%2Bcu130-cp311-cp311-win_amd64.whl (8.0 MB)\n")
    assert progress.state() == (0.1, "Fetching torch, 0 of 8 MB")
    write("tmp/pip-unpack-1/torch-2.13.0+cu130-cp311-cp311-win_amd64.whl", 3_000_000)
    assert progress.state() == (0.25, "Fetching torch, 3 of 8 MB")
    progress.read("Installing collected packages: sympy, torch\n")
    assert progress.state() == (0.5, "Unpacking sympy (1 of 2)")
    write("packages/sympy-1.14.0.dist-info/INSTALLER")
    assert progress.state() == (0.75, "Unpacking torch (2 of 2)")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (f"{UNPACKING}{OS_ERROR}[WinError 206] Le nom de fichier est trop long", "path was longer"),
        (f"{OS_ERROR}[Errno 28] No space left on device", "disk filled up"),
        ("Downloading torch\nurllib3.exceptions.ReadTimeoutError: Read timed out.", "connection broke"),
        ("ERROR: something new", "something new"),
    ],
)
def test_a_failed_gpu_build_is_not_replaced_by_one_for_the_cpu(setup, monkeypatch, output, cause):
    monkeypatch.setattr(steps, "nvidia_gpu", lambda: OLD_GPU)
    setup.fail({GPU_BUILD: output})
    with pytest.raises(UserError, match=f"graphics card.*{cause}"):
        ensure_installed(setup.environment, tests=False)
    assert len(setup.calls()) == 1

    setup.fail({})
    ensure_installed(setup.environment, tests=False)
    _, torch, _ = setup.calls()
    assert torch.words.endswith(f"{GPU_BUILD} --index-url https://download.pytorch.org/whl/cu126")
    assert len(setup.made) == (2 if UNPACKING in output else 1)  # a half-unpacked torch is not trusted


def test_the_default_build_stands_in_for_an_index_out_of_reach_and_says_so(setup, monkeypatch, capsys):
    monkeypatch.setattr(steps, "nvidia_gpu", lambda: OLD_GPU)
    setup.fail({GPU_BUILD: UNREACHABLE})
    ensure_installed(setup.environment, tests=False)
    assert setup.calls()[1].words.endswith("--constraint constraints.txt torch==2.13.0")
    printed = capsys.readouterr().err
    assert "could not be reached" in printed and "may run on the processor" in printed


def test_a_proxys_certificate_is_looked_up_in_the_system(setup):
    setup.fail({"torch==2.13.0": "SSLError(SSLCertVerificationError(1, '[SSL: CERTIFICATE_VERIFY_FAILED]"})
    ensure_installed(setup.environment, tests=False)
    assert [call.variables.get("PIP_USE_FEATURE") for call in setup.calls()] == [None, "truststore", "truststore"]


def test_an_environment_from_a_python_that_does_not_suit_is_made_again(setup):
    ensure_installed(setup.environment, tests=False)
    (setup.environment.checkout / "scripts" / "check_python.py").write_text("raise SystemExit(1)")
    ensure_installed(setup.environment, tests=True)
    assert len(setup.made) == 2


def test_the_disk_is_checked_for_this_build_before_any_download(setup, monkeypatch):
    monkeypatch.setattr(steps, "torch_variant", lambda *computer: "rocm7.2")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=12 * GIB))
    with pytest.raises(UserError, match=r"needs about 21\.4 GiB .* only 12\.0 GiB is free"):
        ensure_installed(setup.environment, tests=False)
    assert setup.calls() == []

    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=22 * GIB))
    monkeypatch.delenv("PIP_NO_CACHE_DIR", raising=False)
    ensure_installed(setup.environment, tests=False)
    assert [call.variables.get("PIP_NO_CACHE_DIR") for call in setup.calls()] == ["1", "1"]  # no room for the cache


@pytest.mark.parametrize(("letters", "fits"), [(31, True), (32, False)])
def test_on_windows_only_the_user_name_decides_the_paths_length(make_checkout, monkeypatch, letters, fits):
    monkeypatch.delenv("TRICKLETUNE_SETUP", raising=False)
    monkeypatch.setattr(install_checks, "paths_are_limited", lambda: True)
    folder = Environment.of(make_checkout("Downloads/trickletune-main (1)/trickletune-main"), "win32").folder
    on_windows = PureWindowsPath("C:/Users", "é" * letters, folder.relative_to(Path.home()))
    if fits:
        install_checks.require_short_path(on_windows, install_checks.LONGEST_ENVIRONMENT_PATH, "")
    else:
        with pytest.raises(UserError, match="has 67 characters"):
            install_checks.require_short_path(on_windows, install_checks.LONGEST_ENVIRONMENT_PATH, "")


def test_a_path_that_is_too_long_is_refused_before_any_download(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(install_checks, "paths_are_limited", lambda: True)
    monkeypatch.setenv("TRICKLETUNE_SETUP", str(tmp_path / ("x" * 60)))
    with pytest.raises(UserError, match=r"room for only 66\..*TRICKLETUNE_SETUP"):
        ensure_installed(Environment.of(setup.environment.checkout, "win32"), tests=False)
    assert (setup.made, setup.calls()) == ([], [])


def test_our_own_files_fit_in_the_longest_checkout_that_is_accepted():
    files = [file for name in ("engine", "ui", "assets", "scripts") for file in (ROOT / name).rglob("*.*")]
    deepest = max(len(str(file.relative_to(ROOT))) for file in files if "__pycache__" not in file.parts)
    assert steps.LONGEST_CHECKOUT_PATH + len("/__pycache__/.cpython-311c") + deepest <= 259


@pytest.mark.parametrize(
    ("absent", "version", "complaint"),
    [("msvcp140.dll", 44, "lacks it"), ("msvcp140_atomic_wait.dll", 44, "lacks it"), (None, 36, "newer")],
)
def test_the_visual_cpp_runtime_is_checked_before_any_download(
    setup, tmp_path, monkeypatch, absent, version, complaint
):
    def install_runtime(minor, absent=None):
        resource = "VS_VERSION_INFO\0\0".encode("utf-16-le") + struct.pack("<IIHH", 0xFEEF04BD, 0x10000, minor, 14)
        for name in set(windows_runtime.RUNTIME_LIBRARIES) - {absent}:
            (tmp_path / "System32" / name).write_bytes(resource)

    (tmp_path / "System32").mkdir()
    install_runtime(version, absent)
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "python"))
    monkeypatch.setattr(steps, "runtime_problem", windows_runtime.runtime_problem)
    with pytest.raises(UserError, match=rf"(?=.*Visual C\+\+).*{complaint}.*vc_redist\.x64\.exe"):
        ensure_installed(Environment.of(setup.environment.checkout, "win32"), tests=False)
    assert (setup.made, setup.calls()) == ([], [])
    install_runtime(40)
    assert windows_runtime.runtime_problem() is None
