"""Reads the NVIDIA GPUs from their driver, through NVML. A missing driver or a missing field is not an error."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml
from trickletune.engine.units import GIB


@dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU. A field is None where the driver does not report it."""

    name: str
    memory_gib: float | None
    free_gib: float | None
    capability: float | None
    """Its CUDA compute capability, which numbers its generation."""
    busy_percent: int | None
    users: list[str]
    """The programs that hold some of its memory."""


@dataclass(frozen=True)
class Nvidia:
    """The NVIDIA driver and its GPUs."""

    cards: list[Gpu] = field(default_factory=list)
    """The GPUs. `trickletune hardware --json` prints them under this name."""
    driver: str | None = None
    fault: str | None = None
    """What is wrong with a driver that is installed but does not answer."""


def read_nvidia() -> Nvidia:
    """Return the driver's version and its GPUs, or what is wrong with it."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return Nvidia(fault=None if absent else str(error))
    try:
        handles = [_query(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(pynvml.nvmlDeviceGetCount())]
        gpus = [_describe_gpu(handle) for handle in handles if handle is not None]
        return Nvidia(gpus, _query(pynvml.nvmlSystemGetDriverVersion))
    except pynvml.NVMLError as error:
        return Nvidia(fault=str(error))
    finally:
        _query(pynvml.nvmlShutdown)


class FreeMemory:
    """Reads one GPU's free memory as its driver sees it.

    On Windows and WSL, CUDA's own figure leaves out other programs, so a run would plan for memory that they hold.
    """

    def __init__(self, uuid: str) -> None:
        """Find the GPU by torch's `uuid` for it, because CUDA and NVML may number their GPUs differently."""
        _query(pynvml.nvmlInit)  # for as long as the process lives, since starting NVML is slow
        self._handle = _query(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")

    def at_most(self, free_by_cuda: int) -> int:
        """Return the smaller of CUDA's figure and NVML's. There is none from NVML for an AMD GPU, say."""
        memory = None if self._handle is None else _query(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return min(free_by_cuda, int(memory.free)) if memory else free_by_cuda


def _query(question: Callable[..., Any], *arguments: Any) -> Any:
    """Call an NVML function, and return None if this GPU or driver cannot answer it."""
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _describe_gpu(handle: object) -> Gpu:
    """Ask NVML about one GPU, and list the programs that use it, the largest first."""
    memory = _query(pynvml.nvmlDeviceGetMemoryInfo, handle)  # there is none for a GPU that shares the computer's RAM
    capability = _query(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    use = _query(pynvml.nvmlDeviceGetUtilizationRates, handle)
    kinds = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    processes = {process.pid: process.usedGpuMemory for kind in kinds for process in _query(kind, handle) or []}
    return Gpu(
        name=_query(pynvml.nvmlDeviceGetName, handle) or "NVIDIA card",
        memory_gib=memory.total / GIB if memory else None,
        free_gib=memory.free / GIB if memory else None,
        capability=capability[0] + capability[1] / 10 if capability else None,
        busy_percent=use.gpu if use else None,
        users=[_program_name(pid, used) for pid, used in sorted(processes.items(), key=lambda item: -(item[1] or 0))],
    )


def _program_name(pid: int, used: int | None) -> str:
    """Name a program that uses a GPU, with its memory if the driver says; on Windows it does not."""
    try:
        name = psutil.Process(pid).name()
    except psutil.Error:  # it is another user's, or is outside this container
        name = f"process {pid}"
    return f"{name} ({used / GIB:.1f} GiB)" if used else name
