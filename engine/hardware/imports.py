"""Imports torch and transformers in half of the usual time, for a process that the engine has to itself.

- The libraries create a great many objects that live as long as the process. By default the garbage collector walks
  through all of them several times during the import, and again at each full collection and at exit.
- Nothing is compiled or sharded here, so torch's Dynamo, FSDP and DTensor are left out.
- transformers' index of its models comes from a cache.

These changes last as long as the process, so a user's own script or notebook must never make them.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from trickletune.engine.hardware.import_hooks import after_import
from trickletune.engine.hardware.process import prepare_for_torch, set_mps_watermark
from trickletune.engine.hardware.transformers_index import cache_index
from trickletune.engine.hardware.without_dynamo import stub_dynamo

_YOUNG_COLLECTIONS_ONLY = (5000, 10**6, 10**6)  # young garbage is still collected, so this costs no memory


def hide_gpus_from(device: str) -> None:
    """Keep a process that works on the CPU away from the GPU's driver, which libraries would start on their import.

    A broken driver would crash the very run that has fallen back to the CPU because of it.
    """
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # ROCm reads it too


@contextmanager
def importing_torch(device: str = "cpu", budget: int | None = None) -> Iterator[None]:
    """Wrap the imports that first bring torch into a process that works on `device`, within `budget` bytes.

    The allocators are set up beforehand.
    """
    if budget:
        set_mps_watermark(budget)
    prepare_for_torch()
    if "torch" in sys.modules:
        yield
        return
    hide_gpus_from(device)
    after_import("torch", stub_dynamo)
    after_import("transformers.utils.import_utils", _lighten_transformers)
    after_import("transformers.modeling_utils", _skip_unwrapping)
    thresholds = gc.get_threshold()
    gc.set_threshold(*_YOUNG_COLLECTIONS_ONLY)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


def _skip_unwrapping(modeling_utils: ModuleType) -> None:
    """Have transformers save a model as it is. Its search for wrappers, which none has here, would import FSDP."""
    vars(modeling_utils)["unwrap_model"] = lambda model, recursive=False: model


def _lighten_transformers(import_utils: ModuleType) -> None:
    """Cache transformers' index, and have it work as on a build of torch without `torch.distributed`.

    The engine's own data parallelism asks torch directly, and so still finds it. SciPy, where it is installed, would
    be imported only for the losses of object detection.
    """
    cache_index(import_utils)
    vars(import_utils)["is_torch_distributed_available"] = lambda: False
    vars(import_utils)["is_scipy_available"] = lambda: False
