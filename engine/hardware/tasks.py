"""Offers the hardware probes and the speed test as tasks. Each imports torch only in its own process."""

from pathlib import Path
from typing import Any

from trickletune.engine.hardware.imports import hide_gpus_from
from trickletune.engine.tasks import Progress


def probe_gpus(progress: Progress) -> tuple[list[dict[str, Any]], list[str]]:
    from trickletune.engine.hardware import probes

    return probes.probe_gpus()


def time_formats(progress: Progress, device: str, candidate: str) -> str:
    hide_gpus_from(device)
    from trickletune.engine.hardware import probes

    return probes.time_formats(device, candidate)


def measure_rates(device: str, dtype: str, folder: Path) -> dict[str, Any]:
    hide_gpus_from(device)
    from trickletune.engine.hardware import speed_test

    return speed_test.measure_rates(device, dtype, str(folder))


def matmul_ceiling(device: str, dtype: str) -> float:
    from trickletune.engine.hardware import speed_test

    return speed_test.matmul_ceiling(device, dtype)
