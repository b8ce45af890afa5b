"""The reference for the self-check: stock transformers, run on one example at a time."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D
from trickletune.engine.data.packing import Sample
from trickletune.engine.files import read_json_object, write_json
from trickletune.engine.streaming.recurrent import recurrent_layers
from trickletune.engine.weights.checkpoint import SINGLE_FILE
from trickletune.engine.weights.meta_model import MetaModel, auto_class

# Linear attention keeps about 95% of its state from token to token. At transformers' initial rates it keeps almost
# none, and then rounding alone can move the reference's own gradients by more than the tolerance.
_LOG_DECAY_RATE = -3.0


def random_model(config: Any, folder: Path, norm_scale: float) -> Any:
    """Return an fp32 model with seeded random weights, and save the same values to `folder` in bf16.

    They are saved in bf16 so that the engine has to convert them a tile at a time, as it does a real model's.
    """
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.should_save_on_this_rank = lambda _: True  # among several processes, only the first would save it
    with torch.no_grad():
        for layer in recurrent_layers(model):
            layer.get_parameter("A_log").fill_(_LOG_DECAY_RATE)
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight) / 5).mul_(norm_scale if "norm" in name else 1)
            weight.copy_(weight.bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    return model


def stock_dequantise(packed: torch.Tensor, state: QuantState) -> torch.Tensor:
    """Have bitsandbytes dequantise a whole matrix as one row, a shape that all of its kernels get right."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, math.prod(state.shape)])
    row: torch.Tensor = dequantize_4bit(packed, flat)
    return row.view(state.shape)


def dequantised_model(original: Path, quantised: Path, scratch: Path) -> Any:
    """Return an fp32 model with the weights that bitsandbytes itself reads from a 4-bit copy of `original`."""
    stored, meta_model = load_file(quantised / SINGLE_FILE), MetaModel(original)
    transposed = {f"{name}.weight" for module, name in meta_model.names.items() if isinstance(module, Conv1D)}
    tensors = {}
    for name, tensor in stored.items():
        if ".weight." in name:  # a companion of a 4-bit matrix
            continue
        if state := {key: value for key, value in stored.items() if key.startswith(f"{name}.")}:
            tensor = stock_dequantise(tensor, QuantState.from_dict(state, tensor.device))
            tensor = tensor.T.contiguous() if name in transposed else tensor
        tensors[meta_model.keys.get(name, name)] = tensor
    config = read_json_object(quantised / "config.json")
    del config["quantization_config"]
    scratch.mkdir()
    save_file(tensors, scratch / SINGLE_FILE, {"format": "pt"})
    write_json(scratch / "config.json", config)
    return auto_class(meta_model.model.config).from_pretrained(
        scratch, dtype=torch.float32, attn_implementation="eager"
    )


def with_adapter(model: Any, adapter: Path) -> Any:
    """Return the stock model with a saved adapter, as PEFT loads one for training."""
    from peft import PeftModel  # a run whose check is on record starts without PEFT

    return PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")


def stock_backward(model: Any, samples: Sequence[Sample]) -> float:
    """Compute the gradient of the mean loss over the samples' supervised tokens, and return that loss."""
    model.eval()
    supervised, total = sum(sample.supervised for sample in samples), 0.0
    for sample in samples:
        ids = torch.from_numpy(sample.ids)[None]
        labels = ids.masked_fill(~torch.from_numpy(sample.loss_mask), -100)
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss * sample.supervised / supervised
        loss.backward()
        total += loss.item()
    return total


def saved_gradients(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """Return a stock model's gradients under the keys and in the shapes of its files. This destroys its weights.

    Saving the gradients in place of the weights has transformers undo its own renaming and fusing.
    """
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(folder, **{"save_embedding_layers": False} if hasattr(model, "peft_config") else {})
    return load_file(next(folder.glob("*.safetensors")))
