"""Finds the GPU before any library is installed, so that set-up can choose the build of torch."""

import subprocess
from contextlib import suppress
from pathlib import Path

from .console import say


def nvidia_gpu() -> str | None:
    """Return the first NVIDIA GPU's "driver version, compute capability", or None if there is no such GPU."""
    for fields in ("driver_version,compute_cap", "driver_version"):  # an old driver refuses to give the capability
        query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            with suppress(subprocess.SubprocessError):
                result = subprocess.run(query, capture_output=True, check=True, timeout=30)
                return result.stdout.decode(errors="replace").partition("\n")[0].strip()
        except OSError:  # no driver is installed
            return None
    say("An NVIDIA driver is installed but does not answer, so the standard PyTorch is used. See the Hardware tab.")
    return None


def has_amd_gpu() -> bool:
    """Say whether there is an AMD GPU with enough memory to train in.

    The driver's /dev/kfd alone proves nothing, since every Ryzen's built-in graphics has it too.
    """
    sizes = Path("/sys/class/drm").glob("card*/device/mem_info_vram_total")
    return Path("/dev/kfd").exists() and any(int(size.read_text()) >= 3 * 2**30 for size in sizes)
