"""Finds what holds this computer back, and words the remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

from trickletune.engine.hardware.computer import Computer
from trickletune.engine.hardware.target import Target
from trickletune.engine.hardware.torch_builds import oldest_driver
from trickletune.engine.places import damaged_places_warning, runs_inside_store_python

_SLOW_DISK_BYTES_PER_S = 200e6
_LOW_DISK_GIB = 10
_CROWDED_GPU_FREE_SHARE = 0.7  # a GPU is crowded when less than this share of its memory is free


@dataclass(frozen=True)
class Diagnosis:
    """One problem with the computer and its remedy, both in words for the screen."""

    problem: str
    remedy: str
    cured_by_cuda_build: bool = False
    """Installing a CUDA build of torch would solve it, so the page offers that."""


def diagnose(computer: Computer, target: Target) -> Iterator[Diagnosis]:
    """Yield each problem that slows or prevents training here."""
    yield from _gpu_problems(computer, target)
    elsewhere = "Choose another drive under Storage on the Hardware tab"
    if problem := damaged_places_warning():
        yield Diagnosis(
            problem, "If you kept files on another drive, choose it again under Storage on the Hardware tab."
        )
    for folder in runs_inside_store_python():
        yield Diagnosis(
            f"Windows deletes the runs in {folder} if the Microsoft Store's Python is uninstalled.",
            "Before uninstalling it, move them into the runs folder that Storage names.",
        )
    if computer.free_disk_gib < _LOW_DISK_GIB:
        yield Diagnosis(
            f"The disk is nearly full: {computer.free_disk_gib:.1f} GiB is free.",
            f"{elsewhere}, or free some space there.",
        )
    if target.rates and target.rates.disk_bytes < _SLOW_DISK_BYTES_PER_S:
        problem = f"The disk is slow ({target.rates.disk_bytes / 1e6:.0f} MB a second) for models larger than RAM."
        yield Diagnosis(problem, f"{elsewhere} if you have an SSD, or use QLoRA, which reads a quarter as much.")
    if computer.battery and not computer.battery.plugged_in:
        yield Diagnosis("The computer is on its battery, which is slower and will not last.", "Plug it in.")


def _gpu_problems(computer: Computer, target: Target) -> Iterator[Diagnosis]:
    """Yield a fault of the NVIDIA driver, and the first reason why the best GPU is unused or crowded."""
    nvidia, update = computer.nvidia, "Install the latest driver from NVIDIA, and restart the computer."
    if nvidia.fault:
        yield Diagnosis(
            f"The NVIDIA driver does not answer ({nvidia.fault}).", f"Restart the computer. If that fails: {update}"
        )
    if not nvidia.cards:
        if target.gpu_fault and not nvidia.fault:
            yield Diagnosis(
                f"PyTorch cannot use the GPU ({target.gpu_fault}), so training runs on the processor.",
                "Update the system and the graphics driver, and restart the computer.",
            )
        return
    gpu = max(nvidia.cards, key=lambda gpu: gpu.free_gib or 0)
    needed, version = oldest_driver(gpu.capability or 0), (nvidia.driver or "").partition(".")[0]
    if version.isdecimal() and int(version) < needed:
        yield Diagnosis(
            f"The NVIDIA driver ({nvidia.driver}) is too old: the {gpu.name} needs {needed} or newer.", update
        )
    elif computer.torch_build == "cpu":
        remedy = 'Click "Enable my GPU" on the Hardware tab. It downloads about 3 GB.'
        yield Diagnosis(f"The {gpu.name} is not being used: this PyTorch runs only on the processor.", remedy, True)
    elif target.traits.is_cpu:
        reason = f" ({target.gpu_fault})" if target.gpu_fault else ""
        yield Diagnosis(
            f"PyTorch cannot use the {gpu.name}{reason}, so training runs on the processor.",
            f'Close programs that fill it, and click "Test the speed again". If that fails: {update}',
        )
    elif gpu.memory_gib and gpu.free_gib is not None and gpu.free_gib < _CROWDED_GPU_FREE_SHARE * gpu.memory_gib:
        problem = f"Other programs hold {gpu.memory_gib - gpu.free_gib:.1f} GiB of the {gpu.name}."
        yield Diagnosis(
            problem, f"Close them to train faster: {', '.join(gpu.users[:3]) or 'games and browsers, say'}."
        )
