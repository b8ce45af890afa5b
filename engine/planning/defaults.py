"""Fill in the settings that the user left open, scaled to the model and the amount of data."""

import math
from dataclasses import replace

from engine.planning.shapes import ModelShape
from engine.settings import Settings

_USUAL_BATCH = 8
_ENOUGH_UPDATES = 60  # fewer than this changes little
_MOST_EPOCHS = 8
_MOST_HELD_OUT = 100
_FEWEST_TO_HOLD_OUT = 10
_SMALL_MODEL = 600_000_000


def with_defaults(settings: Settings, shape: ModelShape, examples: int | None) -> Settings:
    """Settings with batch, alpha and lr chosen; and holdout and epochs too when the number of examples is known."""
    batch, holdout, epochs = settings.batch, settings.holdout, settings.epochs
    if examples is not None:
        if holdout is None:
            holdout = min(0.1, _MOST_HELD_OUT / examples) if examples >= _FEWEST_TO_HOLD_OUT else 0.0
        training = max(1, round(examples * (1 - holdout)))
        batch = batch or min(_USUAL_BATCH, 2 ** int(math.log2(max(1, training // 16))))
        if epochs is None and settings.steps is None:
            epochs = min(_MOST_EPOCHS, math.ceil(_ENOUGH_UPDATES / math.ceil(training / batch)))
    usual_lr = 5e-4 if shape.matrix_weights < _SMALL_MODEL else 2e-4
    return replace(
        settings,
        batch=batch or _USUAL_BATCH,
        holdout=holdout,
        epochs=epochs,
        alpha=settings.alpha or 2 * settings.rank,
        lr=usual_lr if settings.lr is None else settings.lr,
    )
