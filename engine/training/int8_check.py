"""Before a run in int8 trains, compares its gradient with the exact one, on the real model and the first examples.

How much rounding harms a gradient depends on the model's real weights, so the self-check's miniature cannot show it.
If the two gradients point too far apart, ever more of the most sensitive layers are kept in floating point.
If half of them are not enough, little speed would be left to gain, and the whole run is exact.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from trickletune.engine.data.packing import Sample
from trickletune.engine.events import Note
from trickletune.engine.hardware.integer_kernels import integer_kernel
from trickletune.engine.observer import Observer, phase
from trickletune.engine.planning.arithmetic import MOST_CHECKED_TOKENS
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.selfcheck import CHECK_LOSS_SCALE
from trickletune.engine.streaming.sensitivity import Sensitivity
from trickletune.engine.training.checkpoints import Int8Choice
from trickletune.engine.training.replica import Replica
from trickletune.engine.weights.int8_copy import discard_if_damaged

LEAST_COSINE = 0.98
_EXACT_SHARES = (1 / 16, 1 / 4, 1 / 2)  # of the layers, in the order that they are tried


def usable_layers(model: StreamedModel, choice: Int8Choice) -> tuple[str, ...] | None:
    """Return the choice's `exact_layers`, or None if the run has come to a device without integer products."""
    return choice.exact_layers if integer_kernel(str(model.device.torch)) else None


def start_int8(
    replica: Replica, earlier: Int8Choice | None, samples: Sequence[Sample], observer: Observer
) -> Int8Choice:
    """Convert the model if need be, and return what stays exact: as it was decided earlier, or else by the check."""
    model = replica.model
    if earlier and earlier.exact_layers is None:
        return earlier
    if integer_kernel(str(model.device.torch)) is None:
        message = f"This computer has no fast and exact products in int8, so the run computes in {model.layout.dtype}."
        observer.emit(Note(message=message))
        return earlier or Int8Choice(model.layout.dtype, None)
    if replica.int8_folder.exists():
        discard_if_damaged(
            replica.int8_folder, phase(observer, "fingerprint", "Checking the copy for faster arithmetic")
        )
    if not replica.int8_folder.exists():
        replica.use_int8(
            (), phase(observer, "convert", "Copying the model for faster arithmetic (once for each model)")
        )
    if earlier:
        return earlier
    phase(observer, "check", "Checking the faster arithmetic against the exact one")
    within_limit = sum(
        tokens <= MOST_CHECKED_TOKENS for tokens in accumulate(sum(map(len, each.with_partner)) for each in samples)
    )
    exact_layers, cosine = choose_exact_layers(replica, samples[: max(1, within_limit)])
    observer.emit(Note(message=_verdict(exact_layers, cosine, model.layout.dtype)))
    return Int8Choice(model.layout.dtype, exact_layers)


def choose_exact_layers(replica: Replica, samples: Sequence[Sample]) -> tuple[tuple[str, ...] | None, float]:
    """Return the layers to keep exact, or None if that is all of them, and the last cosine that was measured."""
    # In bf16 the copy fits into the memory of any optimizer's state, and a cosine changes only in its fifth digit.
    reference = [gradient.to("cpu", torch.bfloat16) for gradient in _gradients(replica, samples, None)]
    if (cosine := _cosine(_gradients(replica, samples, ()), reference)) >= LEAST_COSINE:
        return (), cosine
    sensitivity = _measure_sensitivity(replica, samples)
    ranked = sensitivity.worst_first()
    for share in _EXACT_SHARES:
        exact_layers = (*sensitivity.unmeasured(), *ranked[: math.ceil(share * len(ranked))])
        if (cosine := _cosine(_gradients(replica, samples, exact_layers), reference)) >= LEAST_COSINE:
            return exact_layers, cosine
    return None, cosine


def _gradients(replica: Replica, samples: Sequence[Sample], exact_layers: Sequence[str] | None) -> list[Tensor]:
    replica.use_int8(exact_layers)
    replica.zero_gradients()
    replica.accumulate(samples, "int8 check", CHECK_LOSS_SCALE)
    return replica.gradients()


def _cosine(gradients: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """Return the cosine between two whole gradients. It is NaN if either is zero or is not finite."""
    sums = torch.zeros(3, dtype=torch.float64)
    for gradient, exact in zip(gradients, reference, strict=True):
        one, other = gradient.cpu().double().flatten(), exact.double().flatten()
        sums += torch.stack([one @ other, one @ one, other @ other])
    return float(sums[0] / (sums[1] * sums[2]).sqrt())


def _measure_sensitivity(replica: Replica, samples: Sequence[Sample]) -> Sensitivity:
    integers = replica.model.matmul.integers
    integers.sensitivity = sensitivity = Sensitivity()
    try:
        _gradients(replica, samples, ())
    finally:
        integers.sensitivity = None
    return sensitivity


def _verdict(exact_layers: Sequence[str] | None, cosine: float, dtype: str) -> str:
    agreement = f"a cosine of {cosine:.3f}, where {LEAST_COSINE} is needed"
    if exact_layers is None:
        return f"Faster arithmetic (int8) is too rough for this model ({agreement}), so the run computes in {dtype}."
    kept = f" {len(exact_layers)} of its layers, the most sensitive, stay in {dtype}." if exact_layers else ""
    return f"Faster arithmetic (int8) passed its check: the gradient agrees with the exact one ({agreement}).{kept}"
