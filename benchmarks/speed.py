"""Trickletune against TRL, Soup and a plain loop: python -m benchmarks.speed FOLDER [CASE...]

FOLDER holds gsm8k_train.jsonl and alpaca_instructions.json. Soup is installed into an environment of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from trickletune.assets import ASSETS
from trickletune.engine.check.trial_model import write_random_model
from trickletune.engine.files import sync
from trickletune.engine.hardware.target import find_target
from trickletune.engine.places import home
from trickletune.engine.planning.catalogue import catalogue
from trickletune.engine.planning.estimate import count_tokens
from trickletune.engine.settings import Settings
from trickletune.engine.weights.finding import fetch_model

from benchmarks.contenders.job import UNLEARNED, Example, Job
from benchmarks.contest import Contender, compare, contest, ours
from benchmarks.random_examples import random_examples

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GSM8K, ALPACA = "gsm8k_train.jsonl", "alpaca_instructions.json"
SOUP = ("torch==2.13.0", "soup-cli[train]==0.77.0")
_SYSTEM_PROMPT_CHARACTERS = 1290  # of the bundled prose, which makes 300 tokens


def trl(micro_batch: int, checkpointing: bool, rounds: int | None = None) -> Contender:
    return Contender("peers", {"micro_batch": micro_batch, "checkpointing": checkpointing}, rounds=rounds)


def soup_python() -> str:
    folder = home() / "soup"
    python = str(folder / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    for package in SOUP:
        subprocess.run([python, "-m", "pip", "install", "-q", package], check=True, stdout=sys.stderr)
    return python


@dataclass(frozen=True)
class Cases:
    data: Path
    device: str
    rounds: int

    def _job(self, model: str, file: str, batch: int, updates: int | None, system_prompt: str | None = None) -> Job:
        """Return a job of so many updates on the file's first rows, or else on all of it with a tenth held out."""
        settings = Settings(model=model, data=str(self.data / file), system_prompt=system_prompt, seq_len=2048)
        store = count_tokens(settings)[1]
        training, held_out = (np.arange(batch * updates), np.arange(0)) if updates else store.split(0.1, 0)

        def examples(indices: list[int]) -> list[Example]:
            samples = store.read(indices)
            return [
                {"input_ids": s.ids.tolist(), "labels": np.where(s.loss_mask, s.ids, UNLEARNED).tolist()}
                for s in samples
            ]

        return Job(
            model=str(fetch_model(model)),
            examples=examples(list(training)),
            held_out=examples(list(held_out)),
            batch=batch,
            device=self.device,
        )

    def small(self) -> None:
        python = soup_python()
        contenders = {
            "TRL, 1 at a time": trl(1, False),
            "TRL, 2 at a time": trl(2, False, rounds=1),
            "TRL, 8 at a time, checkpointing": trl(8, True, rounds=1),
            "Soup, 1 at a time": Contender("peers", {"soup": True, "micro_batch": 1}, python),
            "Soup, 8 at a time": Contender("peers", {"soup": True, "micro_batch": 8}, python, rounds=1),
            "Plain loop": Contender("plain"),
            "Trickletune, 1.4 GiB": ours(memory_gib=1.4),
            "Trickletune, 1.4 GiB, int8": ours(memory_gib=1.4, dtype="int8"),
        }
        outcomes = contest("SmolLM2-135M, GSM8K", self._job(SMALL, GSM8K, 8, 4), contenders, self.rounds)
        for name, rivals in product(list(contenders)[-2:], ("TRL", "Soup", "Plain")):
            compare(outcomes, name, rivals)

    def large(self) -> None:
        contenders = {
            "TRL, 1 at a time, checkpointing": trl(1, True),
            "TRL, 4 at a time, checkpointing": trl(4, True, rounds=1),
            "Trickletune, 1.5 GiB": ours(memory_gib=1.5),
            "Trickletune in int8, 1.5 GiB": ours(memory_gib=1.5, dtype="int8"),
            "Trickletune, 6 GiB": replace(ours(memory_gib=6), rounds=1),
        }
        outcomes = contest("SmolLM2-1.7B, GSM8K", self._job(LARGE, GSM8K, 4, 1), contenders, self.rounds)
        compare(outcomes, "Trickletune, 1.5 GiB", "TRL")
        for rivals in ("TRL", "Trickletune, 1.5 GiB"):
            compare(outcomes, "Trickletune in int8, 1.5 GiB", rivals)

    def busy(self) -> None:
        usual = ours(memory_gib=1.4)
        contenders = {
            "Quiet, one thread": replace(usual, one_thread=True),
            "Beside a busy core": replace(usual, beside_a_busy_core=True),
            "The same, keeping it usable": replace(ours(memory_gib=1.4, keep_usable=True), beside_a_busy_core=True),
            "The same, with a fixed plan": replace(
                ours(memory_gib=1.4, window="static"), beside_a_busy_core=True, rounds=1
            ),
        }
        contest("SmolLM2-135M, GSM8K", self._job(SMALL, GSM8K, 4, 2), contenders, self.rounds)

    def prefix(self) -> None:
        prompt = (ASSETS / "samples" / "lighthouse.txt").read_text(encoding="utf-8")[:_SYSTEM_PROMPT_CHARACTERS]
        job = self._job(SMALL, ALPACA, 16, 1, prompt)
        contenders = {"Not shared": ours(window="static", layout={"share_prefixes": False}), "Shared": ours()}
        contest("SmolLM2-135M, Alpaca with a long system prompt", job, contenders, self.rounds)

    def disk(self) -> None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            model = str(Path(folder).resolve())
            config = catalogue()["Qwen/Qwen2.5-14B"].config
            write_random_model(Path(model), config)

            def evict() -> None:
                sync(weights := Path(model) / "model.safetensors")
                with weights.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

            contenders = {
                "No read-ahead": ours(memory_gib=4, layout={"prefetch": 0}),
                "Read-ahead, mapped": replace(ours(memory_gib=4, layout={"direct": False}), rounds=1),
                "Read-ahead": ours(memory_gib=4),
            }
            job = Job(model=model, examples=random_examples(1, 128), batch=1, device=self.device)
            contest("A random 14B model, from a cold disk", job, contenders, self.rounds, evict)

    def quality(self) -> None:
        contenders = {"TRL, 1 at a time": trl(1, False), "Trickletune": ours()}
        contest("SmolLM2-135M, an epoch of Alpaca", self._job(SMALL, ALPACA, 8, None), contenders, rounds=1)

    def int8_quality(self) -> None:
        for model in (SMALL, MEDIUM):
            contenders, job = {"Exact": ours(), "int8": ours(dtype="int8")}, self._job(model, ALPACA, 8, None)
            (exact,), (integer,) = contest(f"{model}, an epoch of Alpaca", job, contenders, rounds=1).values()
            assert exact.base_loss and exact.held_out_loss and integer.held_out_loss
            share = (exact.base_loss - integer.held_out_loss) / (exact.base_loss - exact.held_out_loss)
            print(f"  From a held-out loss of {exact.base_loss:.4f}, int8 keeps {share:.1%} of the gain", flush=True)


def main() -> None:
    names = [name for name in vars(Cases) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases = Cases(arguments.data.resolve(), find_target(arguments.device).device, arguments.rounds)
    for name in arguments.cases:
        getattr(cases, name)()


if __name__ == "__main__":
    main()
