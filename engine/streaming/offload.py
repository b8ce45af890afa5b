"""Activation offload: where each block's input waits between the forward and the backward pass."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from trickletune.engine.planning.layout import Offload
from trickletune.engine.streaming.devices import Device


class ActivationStack(Protocol):
    """Gives tensors back in the opposite order to that in which it took them, as the backward pass needs them."""

    def push(self, tensor: Tensor) -> None: ...

    def pop(self) -> Tensor: ...

    def close(self) -> None: ...


class MemoryStack:
    """Keeps the tensors in the memory of `storage`, which is the computing device itself or the host."""

    def __init__(self, storage: torch.device, device: torch.device) -> None:
        self._storage, self._device = storage, device
        self._tensors: list[Tensor] = []

    def push(self, tensor: Tensor) -> None:
        self._tensors.append(tensor.to(self._storage))

    def pop(self) -> Tensor:
        return self._tensors.pop().to(self._device)

    def close(self) -> None:
        self._tensors.clear()


class FileStack:
    """Keeps the tensors in a nameless file, which also goes if the pass is abandoned."""

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self._file, self._device = tempfile.TemporaryFile(dir=folder), device  # noqa: SIM115 (closed below)
        self._close = weakref.finalize(self, self._file.close)
        self._entries: list[tuple[int, torch.Size, torch.dtype]] = []
        self._end = 0

    def push(self, tensor: Tensor) -> None:
        self._entries.append((self._end, tensor.shape, tensor.dtype))
        self._file.seek(self._end)
        self._end += self._file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)

    def pop(self) -> Tensor:
        self._end, shape, dtype = self._entries.pop()
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(self._end)
        if self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
            raise OSError("the scratch file was cut short")
        return tensor.to(self._device)

    def close(self) -> None:
        self._close()


def open_stack(offload: Offload, device: Device, scratch: Path | None) -> ActivationStack:
    """Return an empty stack. `scratch` should be on a real disk, since the system's temporary folder may be in RAM."""
    if offload == "disk":
        elsewhere = os.environ.get("TRICKLETUNE_SCRATCH")  # for runs that are kept on a cloud drive
        return FileStack(Path(elsewhere) if elsewhere else scratch, device.torch)
    return MemoryStack(device.torch if offload == "device" else torch.device("cpu"), device.torch)
