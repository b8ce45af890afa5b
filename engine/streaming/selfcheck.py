"""Before the first step, prove on this device that the engine computes this architecture's gradients.

The real model may not fit in memory even once, so the proof uses a miniature: the same config and classes with
small sizes and random weights. Whatever could hide at ordinary values is exaggerated (windows of a few tokens, low
soft caps, uneven replies, a shared prefix), and the engine must match stock transformers + PEFT run one example at a
time.
"""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from engine.data.packing import Sample
from engine.errors import UserError
from engine.planning.layout import Layout
from engine.streaming.adapter import AdapterSpec
from engine.streaming.devices import Device
from engine.streaming.model import StreamedModel
from engine.streaming.passes import Runner
from engine.weights.skeleton import Unsupported, build_empty, load_config

TOLERANCE = 1e-3
_VOCABULARY = 96
_MOST_LAYERS = 8
_MOST_WEIGHTS = 20_000_000
_SMALL = {
    "intermediate_size": 48,
    "n_inner": 48,
    "vocab_size": _VOCABULARY,
    "sliding_window": 5,
    "attention_chunk_size": 5,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 2.0,
}


def self_check(folder: Path, device: Device, matmul: str = "blas") -> float:
    """Return the worst relative error, or refuse the model."""
    config = load_config(folder)
    if device.torch.type == "cpu":
        return _check(config, device, matmul)
    try:
        return _check(config, device)
    except Unsupported as failure:
        _check(config, Device())  # raises if the model is to blame
        raise UserError(
            f"The self-check passes on the processor but not on {device.torch} ({failure.reason}). Close other "
            "programs that use the card and update its driver, or set the device to cpu."
        ) from failure


def _check(config: Any, device: Device, matmul: str = "blas") -> float:
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            error = _compare(miniature(config), Path(scratch), device, matmul)
    except (UserError, OSError):
        raise
    except Exception as failure:  # an unknown family can fail in any way at all
        reason = f"the self-check could not run it ({type(failure).__name__}: {failure})"
        raise Unsupported(config.model_type, reason) from failure
    if not error <= TOLERANCE:
        reason = f"in the self-check, its gradients were off by {error:.1%}"
        raise Unsupported(config.model_type, reason)
    return error


def miniature(config: Any) -> Any:
    small = copy.deepcopy(config)
    if hasattr(small, "quantization_config"):
        del small.quantization_config
    text = small.get_text_config()
    # The head size stays, since rotary settings depend on it.
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    grouped = getattr(text, "num_key_value_heads", None) not in (None, text.num_attention_heads)
    sizes = _SMALL | {"hidden_size": 2 * head_dim, "num_attention_heads": 2, "num_key_value_heads": 1 if grouped else 2}
    for name, value in sizes.items():
        if getattr(text, name, None):
            setattr(text, name, value)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        setattr(text, name, None)

    # Keep enough layers to include one of every kind.
    layers = text.num_hidden_layers
    by_layer = {
        name: value
        for name, value in vars(text).items()
        if isinstance(value, list) and len(value) == layers and name != "architectures"
    }
    kinds = [repr([value[index] for value in by_layer.values()]) for index in range(layers)]
    firsts = sorted({kinds.index(kind) for kind in kinds} | {min(1, layers - 1)})[:_MOST_LAYERS]
    text.num_hidden_layers = len(firsts)
    for name, value in by_layer.items():
        setattr(text, name, [value[index] for index in firsts])

    if vision := getattr(small, "vision_config", None):
        vision.update({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2})
    if sum(weight.numel() for weight in build_empty(small, torch.float32, "eager").parameters()) > _MOST_WEIGHTS:
        raise Unsupported(config.model_type, "it has parts that the self-check cannot shrink and test")
    return small


def _compare(config: Any, scratch: Path, device: Device, matmul: str) -> float:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        for weight in stock.parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight) / 5)
            weight.copy_(weight.bfloat16())
    # Stored in bf16, so that the engine has to decode it tile by tile, as it does a real model.
    copy.deepcopy(stock).bfloat16().save_pretrained(scratch / "model")

    layout = Layout(micro_tokens=24, tile_weights=4096, matmul=matmul)
    model = StreamedModel(scratch / "model", layout, device, AdapterSpec(rank=4, alpha=8))
    assert model.adapter
    with torch.no_grad():
        for parameter in model.adapter.parameters.values():
            parameter.normal_(std=0.05)  # B starts at zero, which would leave A without a gradient
    model.adapter.save(scratch / "adapter", str(scratch / "model"))

    random = np.random.default_rng(0)
    samples = [
        Sample(random.integers(_VOCABULARY, size=length), np.arange(length) >= length - reply)
        for length, reply in ((13, 2), (9, 6), (21, 17), (15, 4))
    ]
    samples[-1].ids[:9] = samples[0].ids[:9]  # a shared prefix
    loss = Runner(model).accumulate(samples)
    stock = PeftModel.from_pretrained(stock, scratch / "adapter", is_trainable=True, torch_device="cpu")
    stock_loss, expected = _stock_gradients(stock, samples)
    errors = [torch.tensor(abs(loss / stock_loss - 1))]
    for name, parameter in model.adapter.parameters.items():
        actual = torch.zeros(()) if parameter.grad is None else parameter.grad.cpu()
        errors.append((actual - expected[name]).norm() / expected[name].norm())
    return float(torch.stack(errors).max())  # NaN wins


def _stock_gradients(model: Any, samples: Sequence[Sample]) -> tuple[float, dict[str, torch.Tensor]]:
    model.eval()
    supervised, total = sum(sample.supervised for sample in samples), 0.0
    for sample in samples:
        ids = torch.from_numpy(sample.ids)[None]
        labels = ids.masked_fill(~torch.from_numpy(sample.learned), -100)
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss * sample.supervised / supervised
        loss.backward()
        total += loss.item()
    named = model.named_parameters()
    return total, {name.replace(".default.", "."): weight.grad for name, weight in named if weight.requires_grad}
