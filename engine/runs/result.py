"""A run's `model` folder: the base's files, with the weights that the run has changed. Imports torch."""

import json
from pathlib import Path

from engine.data.markers import record_format
from engine.data.prepare import Summary
from engine.files import require_space, whole_folder
from engine.runs.folder import MODEL_STAMP, Run
from engine.tasks import Progress
from engine.weights.licences import CARD_FILE, find_licence
from engine.weights.mapping import DTYPES, read_pieces
from engine.weights.saving import PIECE_WEIGHTS, copied, copy_small_files, narrowed, write_weights
from engine.weights.skeleton import Skeleton
from engine.weights.store import read_tuned


def write_model(run: Run, source: Path, checkpoint: Path, on_progress: Progress) -> None:
    """In the base's own number format, so it is no larger."""
    skeleton, seed = Skeleton(source), f"{run.settings.seed}/{run.settings.skip_updates}/{checkpoint.name}"
    skeleton.overlay(read_tuned(checkpoint))
    tensors = {key: copied(span) for key, span in skeleton.files.items()}
    for name, key in skeleton.keys.items():
        span, dtype = skeleton.stored[name], tensors[key].dtype
        if DTYPES[span.dtype] == dtype:
            tensors[key] = copied(span)
        else:  # a tied pair draws the same lots
            lots = f"{seed}/{min(name, skeleton.twins.get(name, name))}"
            tensors[key] = narrowed(read_pieces(span.flat(), PIECE_WEIGHTS), span.shape, dtype, lots)
    total, done = sum(tensor.nbytes for tensor in tensors.values()), 0

    def on_written(size: int) -> None:
        nonlocal done
        on_progress(done := done + size, total)

    require_space(run.folder, total, "The trained model")
    with whole_folder(run.folder / "model") as draft:
        write_weights(draft, tensors, on_written)
        copy_small_files(source, draft)
        (draft / MODEL_STAMP).write_text(checkpoint.name, encoding="utf-8")
        summary = Summary.open(run.data_folder)
        record_format(draft, summary.template, summary.stop_id)
        header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in find_licence(source).items())
        card = f"---\n{header}library_name: transformers\n---\n\nIts base model's terms apply to this model too.\n"
        (draft / CARD_FILE).write_text(card, encoding="utf-8", newline="\n")
