"""Timed probes on a simulated processor, where another program makes each product on several threads wait."""

from types import SimpleNamespace

import pytest
import torch
from trickletune.engine.hardware.probes import time_formats
from trickletune.engine.hardware.speed_test import matmul_ceiling

WAIT_S = 0.008  # a scheduler's time slice
FP32_A_THREAD = 6e10


@pytest.fixture
def cpu(monkeypatch):
    cpu = SimpleNamespace(now=0.0, threads=2, bf16_a_thread=3.5e11)

    def mm(a, b, out=None):
        rate = cpu.threads * (cpu.bf16_a_thread if a.dtype == torch.bfloat16 else FP32_A_THREAD)
        cpu.now += 2 * a.numel() * b.shape[1] / rate + WAIT_S * (cpu.threads > 1)
        return a

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cpu.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: setattr(cpu, "threads", threads))
    monkeypatch.setattr("trickletune.engine.hardware.heap.reuse_freed", lambda reuse: None)
    for module in ("kernels", "probes"):
        monkeypatch.setattr(f"trickletune.engine.hardware.{module}.time", SimpleNamespace(perf_counter=lambda: cpu.now))
    return cpu


def test_waiting_is_not_taken_for_emulation(cpu):
    assert cpu.bf16_a_thread < matmul_ceiling("cpu", "bf16") < 2 * cpu.bf16_a_thread
    assert cpu.threads == 2


def test_an_emulated_format_is_measured_briefly(cpu):
    cpu.bf16_a_thread = 3e8
    assert matmul_ceiling("cpu", "bf16") == pytest.approx(cpu.bf16_a_thread)
    assert cpu.now < 0.2


@pytest.mark.parametrize(("bf16_a_thread", "dtype"), [(3.5e11, "bf16"), (FP32_A_THREAD, "fp32"), (3e8, "fp32")])
def test_waiting_does_not_hide_which_format_is_faster(cpu, bf16_a_thread, dtype):
    cpu.bf16_a_thread = bf16_a_thread
    assert time_formats("cpu", "bf16") == dtype
    assert cpu.threads == 2
