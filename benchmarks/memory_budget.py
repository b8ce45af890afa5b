"""Peak memory against a budget, by GNU time: python -m benchmarks.memory_budget FILE.jsonl

For LoRA and QLoRA, each with an empty cache so that conversion counts: three ordinary updates; then one update of the
file's four longest rows, with an evaluation before and after it and a save.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from trickletune.engine.events import Step
from trickletune.engine.planning.estimate import count_tokens
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings

from benchmarks.gnu_time import peak_gib

BUDGET_GIB = 1.5
SETTINGS = Settings(model="HuggingFaceTB/SmolLM2-1.7B-Instruct", device="cpu", memory_gib=BUDGET_GIB, batch=4)


def longest_rows(data: Path, into: Path) -> Settings:
    """The five longest rows, with a seed that holds out the fifth."""
    rows = data.read_text(encoding="utf-8").splitlines(keepends=True)
    lengths = count_tokens(replace(SETTINGS, data=str(data)))[1].lengths
    if len(rows) != len(lengths):
        raise SystemExit("Every line of the file must be one usable example.")
    into.write_text("".join(rows[index] for index in np.argsort(-lengths)[:5]), encoding="utf-8")
    settings = replace(SETTINGS, data=str(into), holdout=0.2, steps=1, save_every=1)
    store = count_tokens(settings)[1]
    return replace(settings, seed=next(seed for seed in count() if store.split(0.2, seed)[1].tolist() == [4]))


def measure(label: str, settings: Settings) -> None:
    with tempfile.TemporaryDirectory(dir=".") as home:
        run = Run(Path(home) / "run")
        chosen = {name: value for name, value in settings.to_json().items() if value not in (None, ())}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items() if not isinstance(value, bool)]
        peak, _ = peak_gib(["train", *flags, f"--out={run.folder}"], {"TRICKLETUNE_HOME": str(Path(home).resolve())})
        steps = run.event_log.of(Step)
        tokens, seconds = sum(step.tokens for step in steps), sum(step.seconds for step in steps)
    print(
        f"{settings.method:<6}{label:<20}{peak:.2f} GiB, {peak / BUDGET_GIB:.0%} of the budget; "
        f"{tokens:,} tokens at {tokens / seconds:.1f} a second",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "three updates": replace(SETTINGS, data=str(data), holdout=0, steps=3),
            "four longest rows": longest_rows(data, Path(folder) / "longest.jsonl"),
        }
        for label, settings in cases.items():
            for method in ("lora", "qlora"):
                measure(label, replace(settings, method=method))


if __name__ == "__main__":
    main()
