"""A run whose last update is clearly worse on the held-out examples than an earlier one."""

import shutil

import numpy as np
from safetensors.torch import load_file, save_file
from trickletune.engine.data.split import TRAITS, split_by_content
from trickletune.engine.data.store import Details
from trickletune.engine.data.twins import find_families
from trickletune.engine.runs.folder import Run

from tests.support.commands import EXACT, trickletune, write_jsonl
from tests.support.data import exchange


def scaled_copy(model, folder, factors):
    """Copy a model, multiplying some of its tensors by the given factors."""
    shutil.copytree(model, folder)
    weights = load_file(model / "model.safetensors")
    save_file({name: tensor * factors.get(name, 1) for name, tensor in weights.items()}, folder / "model.safetensors")
    return folder


def train_until_it_overfits(model, out, *flags):
    """Teach some letters in one order, and test on them in another. Return the run, and what the command said.

    The better the model learns that order, the worse it does on the held-out rows.
    """
    pairs = [(f"Word {n % 8} {n // 8}?", reply * 3) for n in range(40) for reply in ("uvwxyz", "zyxwvu")]
    traits = np.zeros(len(pairs), TRAITS)
    details = [Details(answer=answer, prompt=question) for question, answer in pairs]
    traits["family"] = find_families(np.arange(len(pairs), dtype=np.uint64), lambda: details)
    sides = split_by_content(traits, 0.5, seed=0, spare_facts=False)
    rows = [
        exchange(*pair) for pair, is_held_out in zip(pairs, sides, strict=True) if is_held_out == (pair[1][0] == "z")
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    data = write_jsonl(out.parent / "noise.jsonl", rows)
    length = ("--steps", 120, "--eval-every", 10, "--holdout", 0.5, "--batch", 8, "--lr", 0.003)
    # A tiny random model's logits are too small for an adapter to make it sure of a wrong answer.
    model = scaled_copy(model, out.parent / model.name, {"model.norm.weight": 3})
    result = trickletune("train", "--model", model, "--data", data, "--out", out, *length, *EXACT, *flags)
    return Run(out), result.stderr
