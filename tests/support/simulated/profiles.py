"""The GPUs that can be simulated, and how a test asks for one. This module does not import torch.

A simulated GPU takes over torch's one spare backend for good, so it lives in processes of its own. Every Python that is
started with `environment(...)` has it, and so do the workers that it starts in turn.
"""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

VARIABLE = "TRICKLETUNE_TEST_GPU"
UUID = "6f1e0c52-3a9b-4c77-9d10-5b2a8e7c4d31"
_STARTUP_FOLDER = Path(__file__).parent / "startup"


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One model of GPU in one computer."""

    name: str
    build: str
    """The build of torch that drives it: cuda, rocm or mps."""
    memory_gib: float
    capability: tuple[int, int] = (0, 0)
    speeds: dict[str, float] = field(default_factory=dict)
    """The speed of a matrix product in each 16-bit format that it has, as a multiple of fp32's."""
    windows: bool = False
    others_gib: float = 0
    """What other programs hold. On Windows only NVML sees it."""
    fault: str | None = None
    """How it fails: "crash" or "error" when the driver starts, and "no kernels" or "wrong products" at a product."""

    @property
    def device(self):
        return "mps" if self.build == "mps" else "cuda:0"


PROFILES = {
    "rtx-3060-windows": Profile(
        name="GeForce RTX 3060",
        build="cuda",
        memory_gib=12,
        capability=(8, 6),
        speeds={"bfloat16": 2, "float16": 2},
        windows=True,
    ),
    "t4": Profile(name="Tesla T4", build="cuda", memory_gib=15, capability=(7, 5), speeds={"float16": 8}),
    "gtx-1650": Profile(
        name="GeForce GTX 1650", build="cuda", memory_gib=4, capability=(7, 5), speeds={"float16": 0.2}
    ),
    "rx-7900": Profile(
        name="Radeon RX 7900 XTX", build="rocm", memory_gib=24, capability=(11, 0), speeds={"bfloat16": 2, "float16": 2}
    ),
    "m1": Profile(name="Apple M1", build="mps", memory_gib=5.3, speeds={"bfloat16": 0.9, "float16": 1.1}),
}


def environment(profile, **changes):
    """Return the variables that give a new process this GPU, with some of its fields changed."""
    folders = [_STARTUP_FOLDER, Path(__file__).parents[3], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {VARIABLE: json.dumps([profile, changes]), "PYTHONPATH": os.pathsep.join(map(str, folders))}


def own_profile():
    """Return this process's simulated GPU, or None."""
    if VARIABLE not in os.environ:
        return None
    profile, changes = json.loads(os.environ[VARIABLE])
    return replace(PROFILES[profile], **changes)
