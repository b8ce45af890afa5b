"""Says how much of a run's gain a quantised export keeps, and which is the smallest file that keeps enough.

The gain is the fall in loss from the base model to the tuned one. An export with the loss L keeps the share

    (base - L) / (base - tuned)

of it. That counts what rounding does to the base model too, so it is negative if the file is worse than no training.
This module needs no torch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trickletune.engine.app_files import read_cache_file
from trickletune.engine.cache import cache_folder
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.request import ADAPTER_IN_GGUF, Findings
from trickletune.engine.files import versions_of
from trickletune.engine.units import size_text

ENOUGH = 0.9
_LEAST_GAIN = 1e-4  # in nats; a smaller one is within the rounding of the loss itself
_TRIED = ("q4_k_m", "q5_k_m", "q6_k", "q8_0")
"""The precisions that are tried unasked. Q4_0 is about as large as Q4_K_M, and has more error."""


@dataclass
class Measurements:
    """The losses of one state of a run, all in the same arithmetic and on the same examples."""

    base: float
    tuned: float
    examples: int
    are_held_out: bool
    """False if they are examples that the run was taught, because no held-out ones show a gain."""
    dtype: str
    losses: dict[str, float] = field(default_factory=dict)
    """The loss of each precision that has been measured."""

    @property
    def has_gain(self) -> bool:
        return self.base - self.tuned > _LEAST_GAIN

    def share(self, quant: str) -> float | None:
        """Return the share of the gain that a precision keeps, if it has been measured and there is a gain."""
        if quant not in self.losses or not self.has_gain:
            return None
        return (self.base - self.losses[quant]) / (self.base - self.tuned)

    def keeps_enough(self, quant: str) -> bool:
        """Return whether a precision is known to keep enough. F16 is, since its weights hold 99% of the change."""
        return quant == "f16" or (self.share(quant) or 0) >= ENOUGH


def measurements_file(origin: Origin) -> Path:
    """Return where the app's cache keeps the measurements of a result at a strength, so that none is made twice."""
    files = sorted(path for path in origin.tuned_weights.rglob("*") if path.is_file())
    return cache_folder("export-losses", [versions_of(files), origin.strength]) / "losses.json"


def stored_measurements(origin: Origin) -> Measurements | None:
    return read_cache_file(measurements_file(origin), Measurements)


class Candidate(NamedTuple):
    """A precision at which the model could be written."""

    size: int
    noise: float
    """A figure that is proportional to the squared rounding error of its weights."""


def best_quant(known: Measurements, candidates: Mapping[str, Candidate]) -> str:
    """Return the smallest precision that is known to keep enough."""
    return min(filter(known.keeps_enough, candidates), key=lambda quant: candidates[quant].size)


def open_quants(known: Measurements, candidates: Mapping[str, Candidate]) -> list[str]:
    """Return the precisions that could still prove better than the best, the smallest first.

    One that is at least as noisy as a precision that has failed is taken to fail too.
    """
    smallest = candidates[best_quant(known, candidates)].size
    failed = min((candidates[quant].noise for quant in known.losses if not known.keeps_enough(quant)), default=math.inf)
    untried = (quant for quant in _TRIED if quant not in known.losses)
    hopeful = (quant for quant in untried if candidates[quant].size < smallest and candidates[quant].noise < failed)
    return sorted(hopeful, key=lambda quant: candidates[quant].size)


def next_trial(known: Measurements, candidates: Mapping[str, Candidate]) -> str | None:
    """Return the precision whose loss would tell most, or None if the smallest that keeps enough is known.

    To second order, what rounding adds to the loss is proportional to its squared error. So a failure predicts how
    fine a precision must be. A success adds too little to scale up, so without a failure the search halves the range.
    """
    if not known.has_gain or not (hopeful := open_quants(known, candidates)):
        return None
    failures = [quant for quant in known.losses if not known.keeps_enough(quant)]
    if not failures:
        return hopeful[(len(hopeful) - 1) // 2]
    finest = min(failures, key=lambda quant: candidates[quant].noise)
    lost_per_noise = (1 - (known.share(finest) or 0)) / candidates[finest].noise
    return next((quant for quant in hopeful if candidates[quant].noise * lost_per_noise <= 1 - ENOUGH), hopeful[-1])


def percent(share: float) -> str:
    """Write a share without rounding it up, so that one that is not enough never reads as 90%."""
    return f"{math.floor(100 * share + 1e-9)}%"


def report(known: Measurements, quant: str, candidates: Mapping[str, Candidate], adapter_size: int | None) -> Findings:
    """Say what the export at `quant` keeps. `adapter_size` is given if a GGUF adapter would run on the base's file."""
    loss, share = known.losses[quant], known.share(quant)
    subject = "Its held-out loss" if known.are_held_out else f"Its loss on {known.examples:,} taught examples"
    figures = f"{subject} is {loss:.4f}, against {known.base:.4f} before training and {known.tuned:.4f} after."
    findings = Findings(loss=loss, kept=share)
    if share is None:
        findings.notes.append(f"{figures} The run has not lowered it, so there is no gain to keep.")
        return findings
    if share > 0:
        verdict = f"It keeps {percent(share)} of the run's gain."
    else:
        verdict = f"It keeps none of the run's gain ({percent(share)}): rounding costs more than training won."
    reason = "" if known.are_held_out else " No held-out examples show a gain to measure by."
    findings.notes.append(f"{verdict} {figures}{reason}")
    findings.recommended = ADAPTER_IN_GGUF if adapter_size else best_quant(known, candidates)
    whole = _recommendation(known, quant, candidates)
    if adapter_size:
        findings.notes.append(
            f"Recommended: the GGUF adapter ({size_text(adapter_size)}), which keeps all of the gain on the file that "
            f"you trained on. For a program that takes no adapter: {whole}"
        )
    else:
        findings.notes.append(f"Recommended: {whole}")
    return findings


def _recommendation(known: Measurements, exported: str, candidates: Mapping[str, Candidate]) -> str:
    best, unmeasured = best_quant(known, candidates), open_quants(known, candidates)
    which = "this file" if best == exported else f"{best.upper()} ({size_text(candidates[best].size)})"
    text = f"{which}, the smallest that is known to keep {ENOUGH:.0%}."
    by_size = sorted(known.losses.keys() - {exported}, key=lambda quant: candidates[quant].size)
    if others := [f"{quant.upper()} keeps {percent(max(0, known.share(quant) or 0))}" for quant in by_size]:
        text += f" {', '.join(others)}."
    if unmeasured:
        text += f" Not yet measured, and smaller: {', '.join(map(str.upper, unmeasured))}."
    return text
