"""The mean loss on a run's held-out samples, by the engine and by stock transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore
from trickletune.engine.objectives.accumulation import summed_loss
from trickletune.engine.objectives.objective import one_by_one
from trickletune.engine.objectives.sft import Sft
from trickletune.engine.runs.folder import Run
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.model import StreamedModel


def engine_loss(model: StreamedModel, samples: Sequence[Sample]) -> float:
    objective = Sft()
    sums = summed_loss(Backbone(model), objective, one_by_one(samples), {}, model.context())
    return sums["loss"] / sum(sample.supervised for sample in samples)


def held_out(run: Run) -> Sequence[Sample]:
    store = TokenStore(run.data_folder)
    return store.read(store.split(run.settings.holdout or 0, run.settings.seed)[1])


@torch.no_grad()
def stock_loss(model: Any, samples: Sequence[Sample]) -> float:
    model, total = model.eval(), 0.0
    for sample in samples:
        ids, loss_mask = torch.from_numpy(sample.ids).long(), torch.from_numpy(sample.loss_mask)[1:]
        logits = model(input_ids=ids[None], logits_to_keep=loss_mask.nonzero()[:, 0]).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, ids[1:][loss_mask], reduction="sum"))
    return total / sum(sample.supervised for sample in samples)
