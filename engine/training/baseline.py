"""Remembers the evaluation before training, so that trying another learning rate does not repeat it.

It can take many times as long as the rest of a start. It is reused only where it would give the same bits again.
"""

import math
from dataclasses import asdict
from typing import NamedTuple

from trickletune.engine.cache import recall, remember
from trickletune.engine.objectives.objective import Totals
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.conditions import conditions_of
from trickletune.engine.streaming.model import StreamedModel

_CACHE = "baselines"
# Every other setting and field of the layout is part of the key, so a new one can only cause an evaluation too many.
_IRRELEVANT_SETTINGS = (
    *("out", "lr", "schedule", "warmup", "weight_decay", "clip", "steps", "epochs", "minutes", "stop_by"),
    *("save_every", "save_minutes", "keep_every", "eval_every", "patience", "search_minutes"),
)
_IRRELEVANT_LAYOUT = ("resident", "head_resident", "no_recompute")


class Evaluation(NamedTuple):
    metrics: Totals
    seconds: float
    """How long it took when it was made, from which the loop plans its later evaluations."""


class Baseline:
    """The place in the cache for the untrained model's held-out metrics."""

    def __init__(self, model: StreamedModel, spec: RunSpec, checksums: object) -> None:
        """`checksums`, which is JSON, identifies the content of the model's files, the examples and their split."""
        self._key: list[object] | None = None
        is_untrained = not (spec.adapter or spec.trained_weights)
        if is_untrained and spec.settings.objective_traits.imitates and (conditions := conditions_of(model.device)):
            settings = {key: value for key, value in spec.settings.to_json().items() if key not in _IRRELEVANT_SETTINGS}
            layout = {key: value for key, value in asdict(model.layout).items() if key not in _IRRELEVANT_LAYOUT}
            self._key = [checksums, repr(asdict(spec) | {"settings": settings}), layout, conditions]

    def read(self) -> Evaluation | None:
        earlier = self._key and recall(_CACHE, self._key)
        return Evaluation(*earlier) if earlier else None

    def write(self, evaluation: Evaluation) -> None:
        if self._key and math.isfinite(evaluation.metrics["loss"]):
            remember(_CACHE, self._key, evaluation)
