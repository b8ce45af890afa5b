"""What the probes and the speed test find on a GPU."""

from dataclasses import replace

import pytest
from trickletune.engine.hardware.probes import probe_gpus, time_formats
from trickletune.engine.hardware.speed_test import measure_rates
from trickletune.engine.units import GIB

pytestmark = pytest.mark.gpu


def test_the_speed_test_measures_every_rate(target, tmp_path):
    rates = measure_rates(target.device, target.fast_dtype, str(tmp_path))
    if not target.traits.has_integer_products:
        assert rates.pop("int8_gain") is None
    assert min(*rates.pop("flop").values(), *rates.values()) > 0


def test_16_bits_are_used_unless_they_are_much_slower(target, simulated):
    expected = {"GeForce GTX 1650": "fp32", "Tesla T4": "fp16"}.get(target.name, "bf16")
    assert time_formats(target.device, target.fast_dtype) == expected


def test_free_memory_leaves_out_what_other_programs_hold(device, simulated, monkeypatch):
    if simulated.profile.build == "mps":
        pytest.skip("a Mac's GPU has no memory of its own")
    monkeypatch.setattr(simulated, "others", 3 * GIB)
    [gpu], _ = probe_gpus()
    assert [gpu["free_bytes"], device.spare_bytes()] == pytest.approx([simulated.total - 3 * GIB] * 2, rel=0.01)


def test_a_gpu_that_this_build_has_no_kernels_for_is_left_out_with_the_reason(simulated, monkeypatch):
    if simulated.profile.build == "mps":
        pytest.skip("a Mac has one kind of GPU")
    monkeypatch.setattr(simulated, "profile", replace(simulated.profile, fault="no kernels"))
    gpus, [fault] = probe_gpus()
    assert (gpus, "no kernel image" in fault) == ([], True)
