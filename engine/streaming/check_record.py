"""Remembers that the self-check has passed, for as long as nothing changes that could change its outcome.

The check is seeded, so the same code on the same processor gives the same result. A GPU's result also depends on its
driver and on other programs, so there every run is checked. A failure raises, and so is never recorded.
"""

import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from trickletune.engine.cache import recall, remember
from trickletune.engine.hardware.computer import cpu_name
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.selfcheck import Variant
from trickletune.engine.weights.source import ModelSource

_CACHE = "self-checks"
_ENGINE = Path(__file__).parents[1]
_KERNEL_VARIABLES = ("ATEN_", "BNB_", "DNNL_", "KMP_", "MKL", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "TORCH_")
"""The starts of the environment variables with which the libraries choose their kernels."""


class PassedCheck(NamedTuple):
    error: float
    """The worst relative error in fp32."""
    loaded_bytes: int
    """How much the process grew by the library code that the check brought into memory."""


class CheckRecord:
    """The place in the cache for one architecture's check, in one variant, on this computer as it is now."""

    def __init__(self, source: ModelSource, device: Device, variant: Variant) -> None:
        self._key: list[object] | None = None
        if device.traits.is_cpu:
            self._key = [source.config(), repr(variant), device.attention, _processor(), _libraries(), _engine_digest()]

    def read(self) -> PassedCheck | None:
        earlier = self._key and recall(_CACHE, self._key)
        return PassedCheck(*earlier) if earlier else None

    def write(self, passed: PassedCheck) -> None:
        if self._key:
            remember(_CACHE, self._key, passed)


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
