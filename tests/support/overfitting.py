"""A run whose last update is clearly worse on the held-out examples than an earlier one."""

import random

from trickletune.engine.runs.folder import Run

from tests.support.commands import EXACT, trickletune, write_jsonl
from tests.support.data import exchange


def train_until_it_overfits(model, out, *flags):
    """Teach random replies, which can only be memorised. Return the run, and what the command said."""
    chance = random.Random(0)
    rows = [
        exchange(" ".join(chance.choices("abcdefghij", k=8)), " ".join(chance.choices("klmnopqr", k=12)))
        for _ in range(40)
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    data = write_jsonl(out.parent / "noise.jsonl", rows)
    length = ("--steps", 120, "--eval-every", 10, "--holdout", 0.5, "--batch", 8, "--lr", 0.01)
    result = trickletune("train", "--model", model, "--data", data, "--out", out, *length, *EXACT, *flags)
    return Run(out), result.stderr
