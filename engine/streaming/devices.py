"""The seam between the engine and the hardware: all that differs between CPU, CUDA or ROCm, and MPS."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from engine.hardware.process import peak_resident_bytes, resident_bytes

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Device:
    """The CPU, which computes straight from the mapped file; and the base of every other device."""

    def __init__(self, name: str = "cpu", fused_attention: bool = True) -> None:
        self.torch = torch.device(name)
        self.fused_attention = fused_attention

    def limit_memory(self, budget: int) -> None:
        """Have the allocator enforce the budget, where it can."""

    def peak_bytes(self) -> int:
        """The most that has been in use, in the measure that the budget bounds."""
        return peak_resident_bytes()


class MpsDevice(Device):
    """Apple's GPU. Its queue is not thread-safe, so weights are mapped ahead and copied by the computing thread."""

    _peak = 0

    def limit_memory(self, budget: int) -> None:
        torch.mps.set_per_process_memory_fraction(min(1.0, budget / torch.mps.recommended_max_memory()))

    def peak_bytes(self) -> int:
        self._peak = max(self._peak, torch.mps.driver_allocated_memory() + resident_bytes())  # MPS keeps no peak
        return self._peak


class StreamDevice(Device, ABC):
    """A device with memory of its own, which copies on one stream while it computes on another.

    A fence marks a point in a stream's work, and is whatever object the device likes.
    """

    @abstractmethod
    def staging(self, size: int) -> Tensor:
        """Host bytes from which the device can copy while it computes."""

    @abstractmethod
    def copy(self, into: Tensor, source: Tensor, after: Any) -> Any:
        """Queue a copy that starts once the fence `after` has passed, and return the fence that follows it."""

    @abstractmethod
    def vacate(self, buffer: Tensor) -> Any:
        """Return the fence after which no computation queued so far touches `buffer`."""

    @abstractmethod
    def compute_after(self, fence: Any) -> None:
        """Hold back later computation until the fence has passed."""

    @abstractmethod
    def wait(self, fence: Any) -> None:
        """Block the calling thread until the fence has passed."""


class CudaDevice(StreamDevice):
    """NVIDIA cards, and AMD cards, which torch drives through the same calls."""

    def __init__(self, name: str, fused_attention: bool = True) -> None:
        super().__init__(name, fused_attention)
        torch.cuda.set_device(self.torch)
        self._copies = torch.cuda.Stream(self.torch)

    def limit_memory(self, budget: int) -> None:
        total = torch.cuda.get_device_properties(self.torch).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), self.torch)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.torch)

    def staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, into: Tensor, source: Tensor, after: Any) -> Any:
        with torch.cuda.device(self.torch), torch.cuda.stream(self._copies):
            self._copies.wait_event(after)
            into.copy_(source, non_blocking=True)
            return self._copies.record_event()

    def vacate(self, buffer: Tensor) -> Any:
        return torch.cuda.current_stream(self.torch).record_event()

    def compute_after(self, fence: Any) -> None:
        torch.cuda.current_stream(self.torch).wait_event(fence)

    def wait(self, fence: Any) -> None:
        fence.synchronize()


def open_device(name: str, fused_attention: bool = True) -> Device:
    kinds = {"cpu": Device, "cuda": CudaDevice, "mps": MpsDevice}
    return kinds[torch.device(name).type](name, fused_attention)
