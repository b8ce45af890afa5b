"""Describes the processor and the software, on which a CPU's result depends as well as on its inputs."""

import hashlib
import os
import platform
import sys
from pathlib import Path

import torch
import transformers
from trickletune.engine.hardware.computer import cpu_name
from trickletune.engine.streaming.devices import Device

_ENGINE = Path(__file__).parents[1]
_KERNEL_VARIABLES = ("ATEN_", "BNB_", "DNNL_", "KMP_", "MKL", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "TORCH_")
"""The starts of the environment variables with which the libraries choose their kernels."""


def conditions_of(device: Device) -> list[object] | None:
    """Return what must stay the same, as JSON, for the same work to give the same bits again.

    For a GPU, return None: its results also depend on its driver and on other programs, so none is ever reused.
    """
    return [device.attention, _processor(), _libraries(), _engine_digest()] if device.traits.is_cpu else None


def _processor() -> list[object]:
    """Return all that decides which kernels the processor runs."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_KERNEL_VARIABLES))
    system = platform.node(), platform.system(), platform.release(), platform.machine()
    return [system, cpu_name(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), variables]


def _libraries() -> list[object]:
    """Return the versions of Python and of every installed package, since transformers uses some merely if it can."""
    packages = [sorted(path.name for path in Path(folder).glob("*.*-info")) for folder in sys.path]
    return [sys.version, torch.__version__, transformers.__version__, list(filter(None, packages))]


def _engine_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_ENGINE.rglob("*.py")):
        digest.update(path.relative_to(_ENGINE).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()
