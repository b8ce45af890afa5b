"""Runs contenders in turn, round after round, and prints their medians beside this machine's matmul ceiling."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from trickletune.engine.data.order import Order
from trickletune.engine.hardware.target import find_target
from trickletune.engine.hardware.tasks import matmul_ceiling
from trickletune.engine.tasks import python_environment, run_task

from benchmarks.contenders.job import FORMATS, Job, Outcome

_CHECKOUT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Contender:
    module: str
    options: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    rounds: int | None = None
    """How many rounds it runs in. One is enough for a variant that only has to be shown to be the slower one."""
    one_thread: bool = False
    beside_a_busy_core: bool = False


def ours(**options: Any) -> Contender:
    return Contender("ours", options)


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run_once(contender: Contender, job: Job) -> Outcome:
    count = len(job.examples)
    order = next(Order(np.arange(count), np.zeros(count, np.int32), [None], 0).updates(count)).tolist()
    with tempfile.TemporaryDirectory(dir=".") as folder:  # not the system's, which may be in RAM
        (Path(folder) / "job.json").write_text(json.dumps(asdict(replace(job, order=order, options=contender.options))))
        command = [contender.python, "-m", f"benchmarks.contenders.{contender.module}"]
        environment = python_environment() | {
            "PYTHONPATH": os.fspath(_CHECKOUT),  # the benchmarks are not installed, and Soup has its own Python
            "SOUP_LAYER_STREAM_CACHE_DIR": os.fspath(Path(folder).resolve()),
        }
        environment |= {"OMP_NUM_THREADS": "1"} if contender.one_thread else {}
        with _busy_core() if contender.beside_a_busy_core else nullcontext():
            result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise SystemExit(result.stdout + result.stderr)
        return Outcome(**json.loads((Path(folder) / "outcome.json").read_text()))


def in_fastest_format(peer: Contender, job: Job) -> Contender:
    """Return the peer in whichever number format makes the job's first update fastest on this machine."""
    # Without units for it, bf16 is emulated, and a backward product is hundreds of times slower than in fp32.
    formats = list(FORMATS if find_target(job.device).supports("bf16") else FORMATS[:1])
    if peer.options.get("soup"):  # it has no autocast on a CPU
        formats = formats[:2]
    variants = [replace(peer, options=peer.options | {"format": name}) for name in formats]
    trial = replace(job, examples=job.examples[: job.batch], held_out=[])
    return min(variants, key=lambda variant: run_once(variant, trial).seconds) if len(variants) > 1 else variants[0]


def contest(
    title: str, job: Job, contenders: Mapping[str, Contender], rounds: int, before: Callable[[], None] = lambda: None
) -> dict[str, list[Outcome]]:
    """Run and print the contest, calling `before` ahead of each run. Speeds are compared with the first contender's."""
    contenders = {
        name: each if each.module == "ours" else in_fastest_format(each, job) for name, each in contenders.items()
    }
    target, tokens = find_target(job.device), sum(len(example["input_ids"]) for example in job.examples)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in contenders}
    shares: dict[str, list[float]] = {name: [] for name in contenders}
    ceilings = []

    def ceiling() -> float:
        ceilings.append(run_task(matmul_ceiling, device=target.device, dtype=target.fast_dtype))
        return float(ceilings[-1])

    for done in range(rounds):
        for name, contender in contenders.items():
            if done < (contender.rounds or rounds):
                before()
                earlier = ceiling() if contender.module == "ours" else 0  # on both sides, as a machine's speed drifts
                outcomes[name].append(outcome := run_once(contender, job))
                if outcome.flop:
                    shares[name].append(outcome.flop / outcome.seconds / statistics.mean([earlier, ceiling()]))
                print(f"  round {done + 1}, {name}: {outcome} {ceilings[-2:]}", file=sys.stderr, flush=True)

    def median(name: str, key: str) -> float | None:
        values = [getattr(outcome, key) for outcome in outcomes[name]]
        return None if None in values else float(statistics.median(values))

    top, first = statistics.median(ceilings), median(next(iter(contenders)), "seconds") or 0
    print(f"{title}: {tokens:,} tokens on {target.name}; ceiling {top / 1e9:,.0f} GFLOP/s in {target.fast_dtype}")
    for name, runs in outcomes.items():
        seconds, slowest, fastest = (pick([run.seconds for run in runs]) for pick in (statistics.median, max, min))
        label = ", ".join(filter(None, [name, contenders[name].options.get("format")]))
        line = f"  {label:<48}{tokens / seconds:9.1f} tokens/s ({tokens / slowest:.1f} to {tokens / fastest:.1f})"
        line += f"  x{first / seconds:.2f}  {max(run.peak_gib for run in runs):.2f} GiB"
        if shares[name]:
            waiting = statistics.median((run.reading_s or 0) / run.seconds for run in runs)
            line += f"  {statistics.median(shares[name]):.0%} of the ceiling  {waiting:.0%} waiting"
        if loss := median(name, "held_out_loss"):
            line += f"  held-out loss {loss:.4f}"
        print(line, *dict.fromkeys(note for run in runs for note in run.notes), sep="\n    ", flush=True)
    return outcomes


def compare(outcomes: Mapping[str, list[Outcome]], name: str, rivals: str) -> None:
    """Print how many times as fast one contender is as the fastest of those whose names start with `rivals`."""
    seconds = {each: statistics.median(run.seconds for run in runs) for each, runs in outcomes.items()}
    rival = min((each for each in seconds if each.startswith(rivals)), key=lambda each: seconds[each])
    print(f"  {name} is {seconds[rival] / seconds[name]:.2f} times as fast as {rival}", flush=True)
