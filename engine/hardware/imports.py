"""Importing torch, transformers and PEFT with less work for Python's garbage collector.

They create a great many objects that live as long as the process. By default the collector walks through all of them
several times during the import, and again at each full collection and at exit.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trickletune.engine.hardware.process import prepare_for_torch, set_mps_watermark

_WITHOUT_FULL_COLLECTIONS = (5000, 10, 10**6)  # young garbage is still collected, so this costs no memory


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
    thresholds = gc.get_threshold()
    gc.set_threshold(*_WITHOUT_FULL_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
