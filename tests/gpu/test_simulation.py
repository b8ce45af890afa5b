"""The simulated GPU refuses what a real one does. Otherwise the tests that pass on it would prove nothing."""

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def ones(simulated):
    return torch.ones(4, 4, device=simulated.profile.device)


def test_tensors_of_two_devices_do_not_mix(ones):
    on_cpu = torch.ones(4, 4)
    for mix in (torch.add, torch.mm, lambda *pair: torch.cat(pair), lambda gpu, cpu: cpu.add_(gpu)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(ones, on_cpu)
    with pytest.raises(RuntimeError, match="same device"):
        on_cpu[ones[0].long()]
    with pytest.raises(RuntimeError, match="generator"):
        ones.bernoulli_(0.5, generator=torch.Generator())
    with pytest.raises((RuntimeError, TypeError)):
        ones.numpy()
    assert (ones * torch.tensor(2.0))[torch.tensor([0])].tolist() == [
        [2.0] * 4
    ]  # a scalar and an index may be the CPU's


def test_an_operator_that_only_the_cpu_has_is_refused(ones):
    heads = ones.view(1, 1, 4, 4)
    with pytest.raises(NotImplementedError, match="not implemented for the"):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)


def test_a_number_format_that_it_lacks_is_refused(ones, simulated):
    if simulated.profile.build == "mps":
        with pytest.raises(TypeError, match="float64"):
            ones.double()
    elif "bfloat16" not in simulated.profile.speeds:
        with pytest.raises(RuntimeError, match="no units"):
            ones.bfloat16() @ ones.bfloat16()
    else:
        assert (ones.bfloat16() @ ones.bfloat16()).double().sum() == 64


def test_its_memory_runs_out_and_comes_back(device, simulated):
    device.limit_memory(simulated.allocated + 3 * 2**20)
    held = torch.empty(2**19, device=device.torch)
    with pytest.raises(RuntimeError, match="out of memory"):
        held.clone()
    del held
    assert torch.empty(2**19, device=device.torch).nbytes == 2**21


def test_a_stream_that_has_not_waited_is_caught(ones, simulated):
    if simulated.profile.build == "mps":
        pytest.skip("MPS has one stream")
    other = torch.cuda.Stream()
    with torch.cuda.stream(other), pytest.raises(AssertionError, match="races"):
        ones.zero_()
    other.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(other):
        ones.zero_()
    with pytest.raises(AssertionError, match="races"):
        ones.sum()
