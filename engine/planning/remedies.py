"""Searches for the changes of settings with which a run that does not fit would."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.planning.fitting import Fitter
from trickletune.engine.planning.length_limit import cuts_most
from trickletune.engine.planning.workload import Workload
from trickletune.engine.settings import Settings
from trickletune.engine.units import GIB

_MIN_COMBINED_SEQ_LEN = 256  # a remedy that changes several settings leaves examples at least this long

Remedy = dict[str, Any]
"""New values for one or more settings, by name."""


def find_remedies(
    fitter: Fitter, budget: int, whole_lengths: NDArray[np.int64], fits_with: Callable[[Remedy], bool]
) -> list[Remedy]:
    """Return the smallest change of each setting that fits on its own or, failing that, one of several settings."""
    leanest = fitter.leanest()
    remedies: list[Remedy] = []
    if budget < fitter.peak(leanest) <= fitter.target.free_bytes and fitter.fits_host(leanest):
        remedies.append({"memory_gib": gib_rounded_up(fitter.peak(leanest))})
    if fitter.work.reply_tokens:  # the other settings of a trained model can no longer change
        return remedies
    options = _leaner_values(fitter.settings, fitter.work)
    options["seq_len"] = [limit for limit in options["seq_len"] if not cuts_most(whole_lengths, limit)]
    for name, values in options.items():
        for value in values:
            if fits_with({name: value}):
                remedies.append({name: value})
                break
    return remedies or _combined_remedy(options, fits_with)


def _combined_remedy(options: dict[str, list[Any]], fits_with: Callable[[Remedy], bool]) -> list[Remedy]:
    """Lower one setting after another until the run fits. Return those changes as one remedy, or return none."""
    changes: Remedy = {}
    for name, values in options.items():
        for value in values:
            if name == "seq_len" and value < _MIN_COMBINED_SEQ_LEN:
                break
            changes[name] = value
            if fits_with(changes):
                return [changes]
    return []


def _leaner_values(settings: Settings, work: Workload) -> dict[str, list[Any]]:
    """Return the values that need less memory, for each setting. Both are ordered by how little the user gives up."""
    options: dict[str, list[Any]] = {}
    if settings.window.isdecimal():
        options["window"] = ["auto"]
    if work.int8:
        options["dtype"] = ["auto"]
    if settings.training_method.trains_in_stages:
        options["elevator_blocks"] = list(range(min(8, settings.elevator_blocks - 1), 0, -1))
    options["method"] = [method.name for method in settings.training_method.leaner]
    options["seq_len"] = [2**power for power in range(17, 5, -1) if 2**power < work.longest]
    if settings.reply_tokens and work.rollouts:
        options["reply_tokens"] = [2**power for power in range(17, 4, -1) if 2**power < settings.reply_tokens]
    if not work.trains_base_weights:
        if settings.targets == "all":
            options["targets"] = ["attention"]
        options["rank"] = [2**power for power in range(9, 1, -1) if 2**power < settings.rank]
    return options


def gib_rounded_up(size: int) -> float:
    """Round up to a hundredth of a GiB, so that a limit of the printed figure is enough."""
    return math.ceil(size / GIB * 100) / 100


def remedy_text(changes: Remedy) -> str:
    """Word a remedy so that it completes "It would fit with ..."."""
    return " and ".join(
        f"a memory limit of {value:.2f} GiB" if name == "memory_gib" else f"{name.replace('_', '-')} {value}"
        for name, value in changes.items()
    )
