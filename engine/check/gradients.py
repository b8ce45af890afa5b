"""Runs the self-check in each number format and weight format that a run on this device may use."""

from pathlib import Path

from trickletune.engine.check.report import Check, Checking, failing_as, percent
from trickletune.engine.hardware.process import resident_bytes
from trickletune.engine.hardware.rates import DTYPES
from trickletune.engine.hardware.records import record_run
from trickletune.engine.hardware.target import Target
from trickletune.engine.methods import FULL
from trickletune.engine.streaming.devices import open_device
from trickletune.engine.streaming.selfcheck import TOLERANCE, TOLERANCE_16_BITS, Variant, check_16_bits, self_check
from trickletune.engine.tasks import Publish


def compare_gradients(publish: Publish[Checking], model: Path, target: Target) -> None:
    """Publish a check for each variant. The reference is stock transformers + PEFT, on the CPU in fp32."""
    # A CPU can emulate every format, and a user may ask it to.
    dtypes = [dtype for dtype in DTYPES if target.traits.is_cpu or target.supports(dtype)]
    variants = {f"Gradients in {dtype}": Variant(dtype=dtype) for dtype in dtypes}
    variants["Gradients with 4-bit weights"] = Variant(dtype=target.fast_dtype, four_bit=True)
    variants["Gradients of the base weights"] = Variant(dtype=target.fast_dtype, method=FULL)
    device = open_device(target.device, target.fused_attention)
    checks: list[Check] = []
    for name, variant in variants.items():
        publish(Checking(f"Checking the {name.lower()}", tuple(checks)))
        with failing_as(name, checks):
            error = (self_check if variant.dtype == "fp32" else check_16_bits)(model, device, variant)
            allowed = percent(TOLERANCE_16_BITS.get(variant.dtype, TOLERANCE))
            detail = f"They differ from transformers + PEFT by {percent(error)}. {variant.dtype} allows {allowed}."
            checks.append(Check(name, True, detail))
    record_run(target.name, resident_bytes(), ratio=None)  # the trial's memory limit must leave room for the libraries
    publish(Checking("Checking the gradients", tuple(checks)))
