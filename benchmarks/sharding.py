"""The largest process's peak in a full run, alone and with its state sharded: python -m benchmarks.sharding"""

import tempfile
from pathlib import Path

from trickletune.assets import ASSETS
from trickletune.engine.events import Planned, Step
from trickletune.engine.runs.folder import Run

from benchmarks.gnu_time import peak_gib

_FLAGS = [
    *("--model=HuggingFaceTB/SmolLM2-360M-Instruct", f"--data={ASSETS / 'samples' / 'captain.jsonl'}"),
    *("--method=full", "--device=cpu", "--optimizer=adamw", "--steps=3", "--batch=4"),
]


def measure(processes: int) -> float:
    """Train, evaluate, save and write the model, and return the highest peak of any process."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run = Run(Path(folder) / "run")
        first_peak, _ = peak_gib(["train", *_FLAGS, f"--processes={processes}", f"--out={run.folder}"])
        steps, [plan] = run.event_log.of(Step), run.event_log.of(Planned)
    peak, losses = max(first_peak, steps[-1].peak_gib), ", ".join(f"{step.loss:.4f}" for step in steps)
    print(f"{processes} processes: {peak:.2f} GiB, planned {plan.peak_gib:.2f}; losses {losses}", flush=True)
    return peak


def main() -> None:
    alone, sharded = measure(1), measure(2)
    print(f"With two processes, the largest peak is {sharded / alone:.0%} of one process's")


if __name__ == "__main__":
    main()
