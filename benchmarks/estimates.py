"""Estimates against real runs and published ones: python -m benchmarks.estimates FOLDER

FOLDER holds gpu_peaks.csv, gsm8k_train.jsonl, alpaca_instructions.json and tiny_shakespeare.txt. Each real run is
estimated from the speed test alone, just before it. Its first update, which warms the libraries up, is not timed.
"""

import argparse
import csv
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from trickletune.engine.api.job import TrainingJob
from trickletune.engine.events import Step
from trickletune.engine.hardware.target import find_target, speed_tested
from trickletune.engine.planning.catalogue import public_shape
from trickletune.engine.planning.stock import Stack, stock_plan
from trickletune.engine.settings import Settings
from trickletune.engine.workers.verdicts import estimate

_GSM8K, _ALPACA, _TEXT = "gsm8k_train.jsonl", "alpaca_instructions.json", "tiny_shakespeare.txt"
_SMALLEST = 0.01  # stands for the smallest budget that is said to fit
# Size, method, data, length limit, batch, timed updates, and a budget or a fixed window.
_RUNS: list[tuple[str, str, str, int, int, int, dict[str, Any]]] = [
    ("135M", "lora", _TEXT, 256, 3, 3, {"window": 10}),
    ("135M", "qlora", _TEXT, 1024, 1, 2, {"window": 0}),
    ("360M", "lora", _TEXT, 512, 1, 2, {"window": 4}),
    ("360M", "lora", _TEXT, 128, 2, 2, {"window": 32, "dtype": "int8"}),
    ("1.7B", "lora", _TEXT, 128, 1, 2, {"window": 2}),
    ("1.7B", "qlora", _TEXT, 96, 2, 1, {"window": 12}),
    ("135M", "lora", _TEXT, 768, 1, 2, {"memory_gib": _SMALLEST}),
    ("135M", "qlora", _GSM8K, 256, 6, 2, {"memory_gib": 1.1}),
    ("360M", "lora", _ALPACA, 96, 6, 2, {"memory_gib": 1.3}),
    ("360M", "qlora", _TEXT, 256, 1, 2, {"memory_gib": _SMALLEST}),
    ("1.7B", "lora", _TEXT, 192, 1, 1, {"memory_gib": 1.7}),
    ("1.7B", "lora", _GSM8K, 256, 1, 1, {"memory_gib": 1.25, "dtype": "int8"}),
]


def summary(name: str, errors: list[float]) -> None:
    sizes = list(map(abs, errors))
    print(f"{name}: off by {statistics.mean(sizes):.1%} on average and {max(sizes):.1%} at worst, over {len(sizes)}")


def published(path: Path) -> None:
    errors = []
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        stack = Stack(
            method=row["method"],
            seq_len=int(row["seq_len"]),
            micro_batch=int(row["micro_batch"]),
            rank=int(row["lora_rank"]),
            targets=row["lora_targets"],
            dtype=row["base_dtype"],
            optimizer="adamw8bit" if "8bit" in row["optimizer"] else "adamw",
            attention=row["attention"],
            double_quant=row["double_quant"] == "True",
            autocast=row["autocast"] == "True",
            checkpointing=row["gradient_checkpointing"] == "True",
        )
        predicted = stock_plan(public_shape(row["model_id"]), stack, None).tensors_gib
        errors.append(predicted / float(row["peak_allocated_gib"]) - 1)
    summary("transformers + PEFT, allocated memory", errors)


def real(data: Path) -> None:
    memory, speed, planning = [], [], []
    for size, method, file, length, batch, steps, more in _RUNS:
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        settings = Settings(
            model=model,
            data=str(data / file),
            method=method,
            seq_len=length,
            batch=batch,
            steps=1 + steps,
            holdout=0,
            device="cpu",
            **more,
        )
        speed_tested(find_target("cpu"))  # which also forgets what earlier runs taught about speed
        if settings.memory_gib == _SMALLEST:
            settings = replace(settings, **estimate(settings).remedies[0])
        estimate(settings)  # tokenises
        started = time.perf_counter()
        plan = estimate(settings)
        planning.append(time.perf_counter() - started)
        with tempfile.TemporaryDirectory(dir=".") as folder:
            _, *updates = TrainingJob(replace(settings, out=f"{folder}/run")).train().event_log.of(Step)
        peak, pace = updates[-1].peak_gib, sum(each.tokens for each in updates) / sum(each.seconds for each in updates)
        assert plan.tokens_per_s
        memory.append(plan.peak_gib / peak - 1)
        speed.append(plan.tokens_per_s / pace - 1)
        print(
            f"{size:<5}{method:<6}{length:>5} x {batch}  {more!s:<22}{plan.peak_gib:.2f} GiB for {peak:.2f} "
            f"({peak / plan.budget_gib:.0%} of the budget); {plan.tokens_per_s:.1f} tokens/s for {pace:.1f}",
            flush=True,
        )
    summary("Peak memory", memory)
    summary("Speed", speed)
    print(f"An estimate took {max(planning) * 1000:.0f} ms at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    published(data / "gpu_peaks.csv")
    real(data)


if __name__ == "__main__":
    main()
