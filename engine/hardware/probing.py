"""Runs the probes in processes of their own, and remembers their answers. A probe that fails costs only its GPU."""

import contextlib
import importlib.metadata
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from trickletune.engine.hardware.records import forget_fast_dtype, known_fast_dtype, record_fast_dtype
from trickletune.engine.hardware.tasks import probe_gpus, time_formats
from trickletune.engine.tasks import Progress, TaskKilled, no_progress, run_with_progress

_ANSWER_LIFETIME_S = 60  # a GPU's free memory changes
_LIFETIME_PER_PROBE_TIME = 3  # a broken driver may take minutes to fail, and is then left alone for longer
_PATIENCE_S = 240  # torch's first import can take minutes under a virus scanner
_LONGEST_REASON = 200


@dataclass(frozen=True)
class GpuSurvey:
    """The GPUs that torch can use, and why it cannot use any other."""

    gpus: list[dict[str, Any]] = field(default_factory=list)
    """Each is described by fields of `Target`."""
    fault: str | None = None


_latest: tuple[float, GpuSurvey] | None = None
"""The latest survey, and when it expires."""
_probing = threading.RLock()
"""Held during a probe. The page's handlers ask side by side, and two probes would spoil each other's figures."""


class _NoAnswer(Exception):
    """The probe has hung, as it does on some broken drivers."""


def survey_gpus() -> GpuSurvey:
    """Probe the GPUs, unless that has just been done."""
    global _latest
    with _probing:
        latest = _latest
        if latest is None or time.monotonic() > latest[0]:
            started, survey, ended = time.monotonic(), _survey(), time.monotonic()
            latest = _latest = ended + max(_ANSWER_LIFETIME_S, _LIFETIME_PER_PROBE_TIME * (ended - started)), survey
    return latest[1]


def forget_gpus() -> None:
    """Have the next survey look again, because something has changed."""
    global _latest
    _latest = None


def _survey() -> GpuSurvey:
    deadline = time.monotonic() + _PATIENCE_S

    def give_up_when_late(done: float, total: float) -> None:
        if time.monotonic() > deadline:
            raise _NoAnswer

    try:
        gpus, faults = run_with_progress(give_up_when_late, probe_gpus)
        for gpu in gpus:
            gpu["fast_dtype"] = fastest_dtype(gpu["name"], gpu["device"], gpu["fast_dtype"], give_up_when_late)
    except _NoAnswer:
        return GpuSurvey(fault="its driver does not answer")
    except TaskKilled:
        return GpuSurvey(fault="its driver crashed")
    except RuntimeError as error:
        return GpuSurvey(fault=str(error).strip().splitlines()[-1][:_LONGEST_REASON])
    return GpuSurvey(gpus, faults[0][:_LONGEST_REASON] if faults else None)


def fastest_dtype(name: str, device: str, candidate: str, on_progress: Progress = no_progress) -> str:
    """Return the candidate number format, or fp32 if timing the two on the device says so.

    Timing imports torch, and would be wrong beside a run, so the answer is kept for each version of torch.
    """
    if candidate == "fp32":
        return candidate
    version = importlib.metadata.version("torch")
    with _probing:
        if known := known_fast_dtype(name, version):
            return known
        dtype = run_with_progress(on_progress, time_formats, device, candidate)
        with contextlib.suppress(OSError):  # a full drive only means timing again
            record_fast_dtype(name, version, dtype)
    return dtype


def forget_timings(name: str) -> None:
    """Have the device's number formats timed again when they are next asked for."""
    forget_fast_dtype(name)
    forget_gpus()
