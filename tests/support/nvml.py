"""A stub of NVIDIA's library beneath the real pynvml, with the same C functions, structures and return codes."""

import ctypes
import os

import pynvml

GIB = 2**30


class Nvml:
    """Answers for GPUs that are given as dicts. A key that is left out is a field that the GPU does not support."""

    def __init__(self, gpus, driver="580.65.06", start=pynvml.NVML_SUCCESS):
        self.gpus, self.driver, self.start, self.users = gpus, driver, start, 0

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

    def _gpu(self, handle):
        return self.gpus[ctypes.cast(handle, ctypes.c_void_p).value - 1]

    def nvmlInitWithFlags(self, flags):
        self.users += not self.start
        return self.start

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = self.driver.encode()

    def nvmlDeviceGetCount_v2(self, count):
        count.value = len(self.gpus)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.c_void_p.from_buffer(handle).value = index.value + 1
        return self.gpus[index.value].get("error")

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        for number, gpu in enumerate(self.gpus, 1):
            if gpu.get("uuid", "").encode() == uuid.value:
                ctypes.c_void_p.from_buffer(handle).value = number
                return None
        return pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = self._gpu(handle)["name"].encode()

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory.total, memory.free = (int(size * GIB) for size in self._gpu(handle)["memory"])

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major.value, minor.value = self._gpu(handle)["capability"]

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        rates.gpu = self._gpu(handle)["busy"]

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, into, kind="compute"):
        processes = self._gpu(handle)[kind]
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
