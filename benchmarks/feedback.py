"""Measures DPO and GRPO: their speed against TRL's trainers, DPO's memory, and what DPO learns from the sample.

python -m benchmarks.feedback dpo|grpo|memory|sample [--rounds N] [--device D]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from trickletune.engine.events import Evaluated, Step
from trickletune.engine.projects.goals import FIRST_MODEL, GOALS
from trickletune.engine.weights.finding import fetch_model

from benchmarks.contenders.job import Job
from benchmarks.contest import Contender, in_fastest_format, run_once
from trickletune import Settings, TrainingJob

_SAMPLE = Path(GOALS["preferences"].sample.path or "")
_LARGE_MODEL, _BUDGET_GIB = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.6
# Replies always differ in length, so that no group is skipped, which would only favour us.
_GRPO = {"objective": "grpo", "reward": "length", "reward_words": 10, "group_size": 8, "reply_tokens": 48}


def _rows() -> list[dict[str, Any]]:
    return [json.loads(line) for line in _SAMPLE.read_text(encoding="utf-8").splitlines()]


def race(job: Job, options: dict[str, Any], micro_batches: tuple[int, ...], rounds: int) -> None:
    """Run each contender in turn, round after round, and print the median seconds."""
    contenders = {"Trickletune": Contender("ours_with_feedback", options)}
    for size in micro_batches:
        peer = Contender("trl_with_feedback", options | {"micro_batch": size})
        contenders[f"TRL, micro-batches of {size}"] = in_fastest_format(peer, job)
    outcomes = [{name: run_once(each, job) for name, each in contenders.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(each[name].seconds for each in outcomes) for name in contenders}
    for name, each in contenders.items():
        print(f"{name} {each.options.get('format', '')}: {seconds[name]:.1f} s, {outcomes[0][name].peak_gib:.2f} GiB")
    ours, *theirs = seconds.values()
    print(f"Trickletune is {min(theirs) / ours:.2f} times as fast as TRL at its fastest")


def train_on_sample(model: str, device: str, **settings: Any) -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        chosen = Settings(
            model=model, data=str(_SAMPLE), objective="dpo", device=device, out=f"{folder}/run", **settings
        )
        log = TrainingJob(chosen).train(progress=False).event_log
        print(f"Peak memory: {max(step.peak_gib for step in log.of(Step)):.2f} GiB")
        for each in log.of(Evaluated):
            print(f"Update {each.step}: accuracy {each.accuracy:.0%} of {each.examples} pairs, loss {each.loss:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("dpo", "grpo", "memory", "sample"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model, device = str(fetch_model(FIRST_MODEL)), arguments.device
    if arguments.what == "dpo":
        race(
            Job(model=model, examples=_rows()[:32], batch=8, device=device),
            {"objective": "dpo"},
            (8, 4),
            arguments.rounds,
        )
    elif arguments.what == "grpo":
        prompts = [{"prompt": row["prompt"]} for row in _rows()[:8]]
        race(Job(model=model, examples=prompts, batch=4, device=device), _GRPO, (32, 8), arguments.rounds)
    elif arguments.what == "memory":
        train_on_sample(_LARGE_MODEL, device, steps=2, holdout=0, memory_gib=_BUDGET_GIB)
    else:
        train_on_sample(FIRST_MODEL, device, eval_every=19)


if __name__ == "__main__":
    main()
