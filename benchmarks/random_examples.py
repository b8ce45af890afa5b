"""Random examples, for the models with random weights that `engine.check.trial_model` writes."""

import numpy as np

from benchmarks.contenders.job import Example


def random_examples(count: int, length: int) -> list[Example]:
    rows = np.random.default_rng(0).integers(1000, size=(count, length)).tolist()
    return [{"input_ids": row, "labels": row} for row in rows]
