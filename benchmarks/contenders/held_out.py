"""The held-out loss of a stock model. Like `job.py`, it imports nothing of Trickletune's."""

from typing import Any

import torch

from benchmarks.contenders.job import UNLEARNED, Job


@torch.no_grad()
def held_out_loss(model: Any, job: Job) -> float:
    total = supervised = 0.0
    for example in job.held_out:
        ids, labels = (torch.tensor(example[key], device=model.device) for key in ("input_ids", "labels"))
        logits = model.eval()(input_ids=ids[None]).logits[0, :-1].float()
        total += float(torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum"))
        supervised += int((labels[1:] != UNLEARNED).sum())
    return total / supervised
