"""Attention's precision. Its results in fp32 are part of every parity test."""

import pytest
from trickletune.engine.streaming.devices import Device

from tests.support.large_keys import attention_error, chat_error


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("fused", [True, False])
def test_keys_as_large_as_qwens_lose_nothing_in_16_bits(fused, dtype):
    device = Device(fused_attention=fused)
    assert attention_error(device, dtype) < 0.03
    assert chat_error(device, dtype) < 0.03
