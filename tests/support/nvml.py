"""A stand-in for NVIDIA's library, beneath the real pynvml: the same C functions, structures and return codes."""

import ctypes
import os

import pynvml

GIB = 2**30


class Nvml:
    """Each card is a dict. A key that is left out is a field that the card does not support."""

    def __init__(self, cards, driver="580.65.06", start=pynvml.NVML_SUCCESS):
        self.cards, self.driver, self.start, self.users = cards, driver, start, 0

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", self._function)
        return self

    def _function(self, name):
        def call(*arguments):
            try:
                return getattr(self, name)(*(getattr(a, "_obj", a) for a in arguments)) or pynvml.NVML_SUCCESS
            except KeyError:
                return pynvml.NVML_ERROR_NOT_SUPPORTED

        return call

    def _card(self, handle):
        return self.cards[ctypes.cast(handle, ctypes.c_void_p).value - 1]

    def nvmlInitWithFlags(self, flags):
        self.users += not self.start
        return self.start

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = self.driver.encode()

    def nvmlDeviceGetCount_v2(self, count):
        count.value = len(self.cards)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.c_void_p.from_buffer(handle).value = index.value + 1
        return self.cards[index.value].get("error")

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = self._card(handle)["name"].encode()

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory.total, memory.free = (int(size * GIB) for size in self._card(handle)["memory"])

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major.value, minor.value = self._card(handle)["capability"]

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        rates.gpu = self._card(handle)["busy"]

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, into, kind="compute"):
        processes = self._card(handle)[kind]
        count.value = len(processes)
        if processes and into is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for entry, (pid, used) in zip(into or [], processes, strict=False):
            entry.pid, entry.usedGpuMemory = pid, used or pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
        return None

    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, handle, count, into):
        return self.nvmlDeviceGetComputeRunningProcesses_v3(handle, count, into, "graphics")


RTX = {
    "name": "GeForce RTX 3060",
    "memory": (12, 5),
    "capability": (8, 6),
    "busy": 40,
    "compute": [(os.getpid(), 6 * GIB)],
    "graphics": [(2**22 + 1, None)],
}
