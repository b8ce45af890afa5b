"""What the fork server of warm_start.py imports once, in the order in which a worker does."""

import gc
from importlib import import_module

from trickletune.engine.hardware.imports import importing_torch

import_module("trickletune.engine.cli")
with importing_torch("auto"):
    import_module("trickletune.engine.streaming.opening")
    import_module("trickletune.engine.training.loop")
    import_module("transformers.models.llama.modeling_llama")
    import_module("transformers.models.auto.tokenization_auto")
    import_module("peft")
    import_module("torch._dynamo.eval_frame")  # as the self-check does, which every test's empty app folder needs
gc.freeze()  # a collection in a fork would otherwise copy every page that holds an object
