"""Words a plan's verdict: that the run fits, or why it does not."""

import statistics

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.planning.fitting import Fitter
from trickletune.engine.planning.length_limit import cuts_most
from trickletune.engine.planning.memory import host_bytes
from trickletune.engine.planning.remedies import Remedy, gib_rounded_up, remedy_text
from trickletune.engine.units import GIB, duration_text


def approval(peak: int, budget: int, seconds: tuple[float, float] | None, lengths_note: str) -> str:
    """Say how long a run that fits will take, and how much memory it will use."""
    time = f" About {duration_text(statistics.geometric_mean(seconds))}." if seconds else ""
    return f"Fits.{time} Uses up to {peak / GIB:.2f} GiB of the {budget / GIB:.2f} GiB allowed. {lengths_note}".strip()


def refusal(fitter: Fitter, budget: int, whole_lengths: NDArray[np.int64], remedies: list[Remedy]) -> str:
    """Say why even the leanest layout does not fit, and what would help."""
    work, target, leanest = fitter.work, fitter.target, fitter.leanest()
    needed, changes = fitter.peak(leanest), ", or with ".join(map(remedy_text, remedies))
    advice = f"It would fit with {changes}." if remedies else "Choose a smaller model."
    if cuts_most(whole_lengths, work.longest // 2) and not work.reply_tokens:
        advice += f" The examples have up to {work.longest:,} tokens, and shorter ones would need less."
    if not fitter.fits_host(leanest):
        return (
            f"Does not fit: beside the GPU's memory it needs {host_bytes(work, leanest, target) / GIB:.1f} GiB of RAM, "
            f"and too little is free. {advice} Closing other programs may help."
        )
    if needed > target.free_bytes:
        each = f" for each of the {target.processes_per_device} processes" if target.processes_per_device > 1 else ""
        advice += f" Only {target.free_bytes / GIB:.2f} GiB is free{each}; closing other programs may help."
    allowed = f"{budget / GIB:.2f} GiB is allowed"
    return f"Does not fit: it needs at least {gib_rounded_up(needed):.2f} GiB, and {allowed}. {advice}"
