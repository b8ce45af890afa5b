"""The GPU that these tests run on: a real one, or the simulated one that tests/test_simulated_gpus.py asks for."""

import gc

import pytest
from trickletune.engine.hardware.probes import probe_gpus
from trickletune.engine.hardware.target import GPU_BUILD_LIBRARY_BYTES, Target
from trickletune.engine.streaming.devices import open_device

from tests.support.simulated.profiles import own_profile


@pytest.fixture
def target():
    gc.collect()  # earlier tests' models
    gpus, _ = probe_gpus()
    if not gpus:
        assert not own_profile(), "The simulated GPU was not found."
        pytest.skip("there is no GPU")
    return Target(**gpus[0], host_free_bytes=2**34, library_bytes=GPU_BUILD_LIBRARY_BYTES)


@pytest.fixture
def device(target):
    device = open_device(target.device, target.fused_attention)
    yield device
    device.limit_memory(2**60)


@pytest.fixture
def dtype(request, target):
    """Give a number format, for indirect parametrisation, or skip if the GPU has no units for it."""
    if not target.supports(request.param):
        pytest.skip(f"{target.name} has no {request.param}")
    return request.param


@pytest.fixture
def simulated():
    """Give the simulated GPU's state, or skip on a real one."""
    if not own_profile():
        pytest.skip("it needs a simulated GPU")
    from tests.support.simulated.state import gpu

    return gpu
