"""The self-check: before the first update, prove on this device that the engine computes this architecture's gradients.

The real model may not fit in memory even once, so the proof uses a miniature: the same config and classes with small
sizes and random weights, stored in the run's weight format. The engine must match stock transformers + PEFT.

In fp32 every gradient tensor must match closely, which exposes any fault of logic. A run in 16 bits is then checked in
its own number format too. Rounding allows only a loose bound there, which is enough to expose a broken kernel.

These functions always do the work. `check_record.py` is what lets a run skip them.
"""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.utils import logging
from trickletune.engine.data.packing import Sample
from trickletune.engine.errors import UserError, is_out_of_memory
from trickletune.engine.hardware.probes import TORCH_DTYPES
from trickletune.engine.methods import LORA, Method
from trickletune.engine.planning.layout import Layout
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.streaming.miniature import VOCABULARY, miniature
from trickletune.engine.streaming.model import StreamedModel, Trainable
from trickletune.engine.streaming.reference import (
    dequantised_model,
    random_model,
    saved_gradients,
    stock_backward,
    with_adapter,
)
from trickletune.engine.weights.gguf.dequantising import dequantise_into
from trickletune.engine.weights.gguf.tensors import QUANTISED_TYPES, GgufSpan
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.meta_model import Unsupported, load_config
from trickletune.engine.weights.nf4 import convert
from trickletune.engine.weights.source import ModelSource, open_source

TOLERANCE = 1e-3
"""The most that the loss, or any one gradient tensor, may be off by in fp32."""
TOLERANCE_16_BITS = {"bf16": 0.25, "fp16": 0.05}
"""The most that the loss, or the gradient as a whole, may be off by in each 16-bit format."""
_NEGLIGIBLE = 1e-4  # of the largest gradient; some, such as a key's bias, are zero but for rounding
_NORM_SCALE_IN_16_BITS = 0.5  # softens attention; Gemma 4's is otherwise so sharp that bf16 alone costs a third
_CHECKED_WEIGHTS = 2**16  # of each type in a GGUF
CHECK_LOSS_SCALE = 2.0**6  # keeps fp16 gradients from underflowing; a power of two changes nothing in other formats


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The choices of a run that change which of the engine's code it uses."""

    method: Method = LORA
    train_tokens: bool = False
    four_bit: bool = False
    """True if the frozen weights are in NF4."""
    four_bit_head: bool = False
    dtype: str = "fp32"
    matmul: str = "blas"


class _Errors(NamedTuple):
    """Relative errors against the reference. Each is at least the loss's own."""

    worst_tensor: float
    whole_gradient: float


def self_check(model: Path | ModelSource, device: Device, variant: Variant | None = None) -> float:
    """Check the engine in fp32. Return the worst relative error, or raise a `UserError` that says what is to blame."""
    config, variant = load_config(open_source(model)), variant or Variant()
    exact = replace(variant, dtype="fp32")
    try:
        return _check_in_fp32(config, device, exact)
    except Unsupported as failure:
        if device.torch == torch.device("cpu"):
            raise
        _check_in_fp32(config, Device(), exact)  # raises if the model is to blame
        raise UserError(
            f"The self-check passes on the processor but not on {device.torch} ({failure.reason}). Close other "
            "programs that use the GPU and update its driver, or set the device to cpu."
        ) from failure


def _check_in_fp32(config: Any, device: Device, variant: Variant) -> float:
    error = _try_miniature(config, device, variant).worst_tensor
    if not error <= TOLERANCE:
        raise Unsupported(config.model_type, f"in the self-check, its gradients were off by {error:.1%}")
    return error


def check_16_bits(model: Path | ModelSource, device: Device, variant: Variant) -> float:
    """Check the variant's 16-bit format once `self_check` has passed. Return the error, or raise a `UserError`."""

    def refusal(reason: str) -> UserError:
        return UserError(
            f"The self-check passes in fp32 on {device.torch}, but not in {variant.dtype} ({reason}). "
            "Set dtype to fp32 under Advanced."
        )

    try:
        error = _try_miniature(load_config(open_source(model)), device, variant).whole_gradient
    except Unsupported as failure:
        raise refusal(failure.reason) from failure
    if not error <= TOLERANCE_16_BITS[variant.dtype]:
        raise refusal(f"its gradients were off by {error:.1%}")
    return error


def check_stored_types(source: ModelSource, device: Device, dtype: str) -> None:
    """Check that this device dequantises each type in a GGUF as the gguf package does, on some of the file's own rows.

    The miniature cannot show this, because it is stored as plain numbers.
    """
    examples = {span.dtype: span for span in source.tensors().values() if span.dtype in QUANTISED_TYPES}
    for kind, span in examples.items():
        assert isinstance(span, GgufSpan)
        stored = read_span(span.as_rows_of_bytes().rows(0, max(1, _CHECKED_WEIGHTS // math.prod(span.shape[1:]))))
        exact = torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[kind]))
        expected = exact.to(TORCH_DTYPES[dtype])
        if not expected.isfinite().all():
            raise UserError(f"The weights in {span.name} are not numbers, so the file is damaged. Download it again.")
        actual = torch.empty_like(expected, device=device.torch)
        dequantise_into(actual, stored.to(device.torch), kind)
        if not torch.allclose(actual.cpu(), expected, rtol=2 * torch.finfo(expected.dtype).eps, atol=1e-7):
            raise UserError(
                f"The self-check found that {device.torch} reads {kind} weights wrongly. Update the GPU's driver, set "
                "the device to cpu, or choose the model in another type."
            )


def _try_miniature(config: Any, device: Device, variant: Variant) -> _Errors:
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            # In 16 bits, rounding would make a router choose other experts than the reference's does.
            small = miniature(config, route_to_all=variant.dtype != "fp32")
            return _compare(small, Path(scratch), device, variant)
    except Exception as failure:  # an unknown family can fail in any way at all
        if isinstance(failure, UserError | OSError) or is_out_of_memory(failure):
            raise
        reason = f"the self-check could not run it ({type(failure).__name__}: {failure})"
        raise Unsupported(config.model_type, reason) from failure


def _compare(config: Any, scratch: Path, device: Device, variant: Variant) -> _Errors:
    logging.disable_progress_bar()
    folder = scratch / "model"
    stock = random_model(config, folder, norm_scale=1.0 if variant.dtype == "fp32" else _NORM_SCALE_IN_16_BITS)
    if variant.four_bit:
        original, folder = folder, scratch / "nf4"
        folder.mkdir()
        convert(original, folder, variant.four_bit_head)
        stock = dequantised_model(original, folder, scratch / "dequantised")

    samples = _samples()
    layout = Layout(micro_tokens=24, tile_weights=4096, dtype=variant.dtype, matmul=variant.matmul)
    model = StreamedModel(folder, layout, device, _trainable(config, variant, samples))
    if model.adapter:
        with torch.no_grad():
            for parameter in model.parameters.values():
                parameter.normal_(std=0.05)  # B starts at zero, which would leave A without a gradient
        model.adapter.save(scratch / "adapter", str(folder))
        stock = with_adapter(stock, scratch / "adapter")

    loss_error = abs(_engine_backward(model, samples) / stock_backward(stock, samples) - 1)
    expected = saved_gradients(stock, scratch / "gradients")
    sizes = torch.stack([expected[name].norm() for name in model.parameters])
    misses = torch.stack([(_gradient(value) - expected[name]).norm() for name, value in model.parameters.items()])
    worst_tensor = (misses / sizes.clamp(min=_NEGLIGIBLE * sizes.max())).max()
    errors = torch.stack([worst_tensor, misses.norm() / sizes.norm()])
    return _Errors(*errors.maximum(torch.tensor(loss_error)).tolist())  # unlike Python's max, this keeps a NaN


def _samples() -> list[Sample]:
    """Return examples of uneven lengths, with uneven replies, two of which share a prefix."""
    random = np.random.default_rng(0)
    samples = [
        Sample(random.integers(VOCABULARY, size=length), np.arange(length) >= length - reply)
        for length, reply in ((13, 2), (9, 6), (21, 17), (15, 4))
    ]
    samples[-1].ids[:9] = samples[0].ids[:9]
    return samples


def _trainable(config: Any, variant: Variant, samples: list[Sample]) -> Trainable:
    if variant.method.trains_base_weights:
        blocks = range(config.get_text_config().num_hidden_layers)
        return MasterSpec(blocks=blocks, everything=variant.method.trains_embeddings)
    tokens = {int(samples[0].ids[0]), *samples[2].ids[-4:].tolist()} if variant.train_tokens else ()
    return AdapterSpec(rank=4, alpha=8, tokens=tuple(tokens))


def _engine_backward(model: StreamedModel, samples: list[Sample]) -> float:
    """Compute the gradient of the mean loss in one pass, and return that loss."""
    backbone, context = Backbone(model), model.context()
    states = backbone.hidden_states(backbone.share_prefixes(samples, context), context)
    loss = -model.head.log_probs(states.values, states.targets, context).mean()
    (loss * CHECK_LOSS_SCALE).backward()
    return loss.item()


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros(()) if parameter.grad is None else parameter.grad.cpu() / CHECK_LOSS_SCALE
