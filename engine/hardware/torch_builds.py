"""Chooses a computer's build of PyTorch. The set-up script imports this, so it uses only the standard library."""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.install_checks import LONGEST_ENVIRONMENT_PATH, disk_shortage, require_short_path
from trickletune.engine.hardware.pip_failures import read_pip_failure
from trickletune.engine.units import GIB

TORCH_INDEX = "https://download.pytorch.org/whl"


class InstallSize(NamedTuple):
    """The bytes that some packages take as wheels, and once installed."""

    download: float
    installed: float


def torch_variant(platform: str, nvidia: str | None, amd: bool) -> str | None:
    """Return the build to take from PyTorch's own index, or None where the default index has it.

    `nvidia` is nvidia-smi's "driver_version, compute_cap" line for the first GPU.
    """
    if nvidia is not None:
        # CUDA 13, which the default Linux build uses, needs driver 580 and a GPU of the Turing generation (7.5).
        numbers = [float(number) for number in re.findall(r"\d+\.\d+", nvidia)]
        # CUDA 12.6 has no kernels for Blackwell (10 and up), so there the driver has to be updated.
        if len(numbers) < 2 or numbers[-1] < 7.5 or (numbers[0] < 580 and numbers[-1] < 10):
            return "cu126"
        return "cu130" if platform == "win32" else None
    return "rocm7.2" if amd and platform == "linux" else None


def torch_size(platform: str, variant: str | None) -> InstallSize:
    """Estimate the size of a build of torch, with the GPU libraries that it brings."""
    if variant and variant.startswith("rocm"):
        return InstallSize(6 * GIB, 14 * GIB)
    if platform == "linux":  # where the default build has CUDA too
        return InstallSize(3 * GIB, 5 * GIB)
    return InstallSize(2.5 * GIB, 4.5 * GIB) if variant else InstallSize(0.15 * GIB, 0.7 * GIB)


def oldest_driver(capability: float) -> int:
    """Return the oldest NVIDIA driver that runs the build that `torch_variant` picks for a GPU of this generation."""
    return 580 if capability >= 10 else 528 if sys.platform == "win32" else 525


def install_cuda_build(driver: str, capability: float) -> None:
    """Replace a CPU-only torch. pip downloads everything first, so a failure leaves the old one in place."""
    variant = torch_variant(sys.platform, f"{driver}, {capability:.1f}", amd=False) or "cu130"
    wanted = f"torch=={importlib.metadata.version('torch').partition('+')[0]}+{variant}"
    environment, size = Path(sys.prefix), torch_size(sys.platform, variant)
    remedy = "Open Trickletune with start.bat, which installs at a short path."
    require_short_path(environment, LONGEST_ENVIRONMENT_PATH, remedy)
    if shortage := disk_shortage([(environment, size.installed), (Path(tempfile.gettempdir()), size.download)]):
        raise _not_installed(shortage)
    pip = [sys.executable, "-X", "utf8", "-m", "pip", "install", "--no-input", "--no-cache-dir"]
    command = [*pip, wanted, "--index-url", f"{TORCH_INDEX}/{variant}"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode:
        raise _not_installed(read_pip_failure(result.stderr).advice)


def _not_installed(reason: str) -> UserError:
    return UserError(f"PyTorch for your card could not be installed. {reason} Training on the processor still works.")
