"""Decides whether a run that asks for the `fastest` number format gets int8."""

from dataclasses import replace

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.fitting import Fitter, soft_limit
from trickletune.engine.planning.speed import update_seconds
from trickletune.engine.planning.workload import Workload, in_int8

WORTHWHILE_GAIN = 1.3
"""The least by which the speed test's products must be faster in int8."""
MOST_CHECKED_TOKENS = 768
"""How much of its first update a run uses to compare the gradient in int8 with the exact one."""
_WORTHWHILE_UPDATE_GAIN = 1.05  # in a very small model, quantising the activations costs what the products gain


def require_integer_products(target: Target) -> None:
    if not target.traits.has_integer_products:
        raise UserError(f"{target.name} has no faster arithmetic (int8). Turn it off (dtype auto).")


def gains_from_int8(target: Target) -> bool:
    """Return whether the device's speed test has shown int8 to be worth having."""
    return bool(target.rates and (target.rates.int8_gain or 0) >= WORTHWHILE_GAIN)


def with_fastest_arithmetic(exact: Fitter, budget: int) -> Fitter:
    """Settle the number format `fastest`, as int8 or as auto. Any other is left as it is."""
    if exact.settings.dtype != "fastest":
        return exact
    exact = replace(exact, settings=replace(exact.settings, dtype="auto"))
    if not gains_from_int8(exact.target) or not _needs_no_consent(exact.work) or exact.work.rollouts:
        return exact
    integer = replace(exact, settings=replace(exact.settings, dtype="int8"), work=in_int8(exact.work))
    return integer if _seconds(integer, budget) * _WORTHWHILE_UPDATE_GAIN < _seconds(exact, budget) else exact


def _needs_no_consent(work: Workload) -> bool:
    """Return whether the copy is no larger than the model. One of a GGUF or of 4-bit weights is the user's choice."""
    return not (work.trains_base_weights or work.quantised or work.shape.gguf)


def _seconds(fitter: Fitter, budget: int) -> float:
    layout, rates = fitter.best(budget, soft_limit(budget, fitter.target)), fitter.target.rates
    return update_seconds(fitter.work, layout, fitter.target, rates) if layout and rates else float("inf")
