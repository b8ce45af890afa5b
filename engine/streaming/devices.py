"""All that differs at run time between a CPU, a CUDA or ROCm GPU, and Apple's GPU: copies, allocators and kernels.

The properties that the planner needs, without torch, are in `hardware.devices`.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from trickletune.engine.hardware import heap
from trickletune.engine.hardware.computer import ram
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.hardware.gpus import FreeMemory
from trickletune.engine.hardware.neighbours import Neighbours
from trickletune.engine.hardware.process import peak_resident_bytes, resident_and_mapped, resident_bytes, under_windows
from trickletune.engine.streaming.attention import AttentionKernel


class Device:
    """The CPU, which computes straight from the mapped file. It is also the base class of every other device."""

    may_spill = False
    """True if tensors that do not fit its memory are silently moved to the host's, which is very slow."""
    _kernel: AttentionKernel = "cpu_flash"

    def __init__(self, name: str = "cpu", fused_attention: bool = True) -> None:
        self.torch, self.traits = torch.device(name), traits_of(name)
        self.attention: AttentionKernel = self._kernel if fused_attention else "eager"
        self.neighbours: Neighbours | None = None
        """What adapts the threads to other programs, if anything may."""
        self._heap = heap.Growth()
        self._heap_ceiling: int | None = None
        self._recent_peak = self._reported_peak = self._mapped = 0

    def limit_memory(self, budget: int) -> None:
        """Have the allocator enforce the budget, where it can."""

    def reuse_freed(self, ceiling: int | None) -> None:
        """Keep freed memory for reuse while the process, less any files that it maps later, is below `ceiling`."""
        heap.reuse_freed(ceiling is not None)
        self._mapped = max(self._mapped, resident_and_mapped()[1])  # pages that the system drops will come back
        self._heap_ceiling = ceiling and ceiling - self._mapped

    def watch_memory(self) -> None:
        """Note the memory in use, and trim the heap if it is too large. This is called before each matrix product."""
        resident, mapped = resident_and_mapped()
        self._recent_peak = max(self._recent_peak, resident)
        if self._heap_ceiling is not None:
            self._heap.follow()
            if resident - mapped > self._heap_ceiling:
                heap.trim()

    def note_mappings(self) -> None:
        """Note how much of the model's files is mapped, after the resident blocks have changed."""
        self._mapped = resident_and_mapped()[1]

    def release_freed(self) -> None:
        """Return freed memory to the system. Call this before any large allocation outside a pass."""
        heap.trim()

    def peak_bytes(self) -> int:
        """Return the most memory that has been in use, in the measure that the budget bounds."""
        return peak_resident_bytes()

    def recent_peak_bytes(self) -> int:
        """Return the peak since the last call."""
        peak = self.peak_bytes()
        recent = peak if peak > self._reported_peak else self._recent_peak
        self._recent_peak, self._reported_peak = 0, peak
        return recent

    def spare_bytes(self) -> int:
        """Return the memory that no program is using."""
        return ram()[1]


class MpsDevice(Device):
    """Apple's GPU. Its queue is not thread-safe, so weights are mapped ahead and copied by the computing thread."""

    _kernel = "sdpa"
    _peak = 0

    def limit_memory(self, budget: int) -> None:
        torch.mps.set_per_process_memory_fraction(min(1.0, budget / torch.mps.recommended_max_memory()))

    def watch_memory(self) -> None:
        self._recent_peak = max(self._recent_peak, torch.mps.driver_allocated_memory() + resident_bytes())

    def release_freed(self) -> None:
        torch.mps.empty_cache()

    def peak_bytes(self) -> int:
        self._peak = max(self._peak, self._recent_peak)  # MPS keeps no peak
        return self._peak


class StreamDevice(Device, ABC):
    """A device with memory of its own, which copies on one stream while it computes on another.

    A fence marks a point in a stream's work. On CUDA it is an event.
    """

    _kernel = "sdpa"

    @abstractmethod
    def staging(self, size: int) -> Tensor:
        """Return pinned host memory, from which the device can copy while it computes."""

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
    """NVIDIA's GPUs, and AMD's, which torch drives through the same calls."""

    def __init__(self, name: str, fused_attention: bool = True) -> None:
        super().__init__(name, fused_attention)
        torch.cuda.set_device(self.torch)
        self._copies = torch.cuda.Stream(self.torch)
        self._nvml = FreeMemory(str(torch.cuda.get_device_properties(self.torch).uuid))
        self.may_spill = under_windows()

    def limit_memory(self, budget: int) -> None:
        total = torch.cuda.get_device_properties(self.torch).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), self.torch)

    def watch_memory(self) -> None:
        """Do nothing, since the allocator keeps its own peak and its own limit."""

    def release_freed(self) -> None:
        torch.cuda.synchronize(self.torch)  # a copy may still be writing to a buffer that has been let go
        torch.cuda.empty_cache()

    def peak_bytes(self) -> int:
        return max(self._reported_peak, torch.cuda.max_memory_reserved(self.torch))

    def recent_peak_bytes(self) -> int:
        recent, self._reported_peak = torch.cuda.max_memory_reserved(self.torch), self.peak_bytes()
        torch.cuda.reset_peak_memory_stats(self.torch)
        return recent

    def spare_bytes(self) -> int:
        return self._nvml.at_most(torch.cuda.mem_get_info(self.torch)[0])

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
    """Return the device that torch knows by this name: cpu, cuda:N or mps."""
    kinds = {"cpu": Device, "cuda": CudaDevice, "mps": MpsDevice}
    return kinds[torch.device(name).type](name, fused_attention)
