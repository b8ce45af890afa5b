"""Writes the `model` folder of a run that trains base weights. This module imports torch."""

import json
from pathlib import Path

from trickletune.engine.export.prompting import write_tokenizer
from trickletune.engine.export.small_files import add_stop_token, copy_small_files
from trickletune.engine.files import atomic_folder, require_space
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.runs.folder import MODEL_STAMP, Run
from trickletune.engine.runs.model_files import record_checksums
from trickletune.engine.spec import RunSpec
from trickletune.engine.tasks import Progress
from trickletune.engine.weights.licences import CARD_FILE, find_licence
from trickletune.engine.weights.mapping import DTYPES, read_pieces
from trickletune.engine.weights.meta_model import MetaModel
from trickletune.engine.weights.saving import (
    PIECE_WEIGHTS,
    copied,
    stochastically_rounded,
    write_weights,
)
from trickletune.engine.weights.store import read_tuned


def write_model(run: Run, source: Path, checkpoint: Path, on_progress: Progress) -> None:
    """Write the base model in `source` as a transformers folder, with the checkpoint's tensors in place of its own.

    The fp32 master weights are rounded to the base's number format, so the model is no larger. The rounding is
    stochastic, because rounding to nearest would drop every change of less than half a bf16 step.
    """
    meta_model, seed = MetaModel(source), f"{RunSpec(settings=run.settings).rounding_seed}/{checkpoint.name}"
    meta_model.overlay(read_tuned(checkpoint))
    tensors = {key: copied(span) for key, span in meta_model.files.items()}
    for name, key in meta_model.keys.items():
        span, dtype = meta_model.stored[name], tensors[key].dtype
        if DTYPES[span.dtype] == dtype:
            tensors[key] = copied(span)
        else:  # tied tensors share a seed, so that they are still equal after rounding
            tensor_seed = f"{seed}/{min(name, meta_model.tied.get(name, name))}"
            tensors[key] = stochastically_rounded(
                read_pieces(span.flat(), PIECE_WEIGHTS), span.shape, dtype, tensor_seed
            )
    total, done = sum(tensor.nbytes for tensor in tensors.values()), 0

    def on_written(size: int) -> None:
        nonlocal done
        on_progress(done := done + size, total)

    require_space(run.folder, total, "The trained model")
    with atomic_folder(run.folder / "model") as temporary:
        write_weights(temporary, tensors, on_written)
        record_checksums(temporary)
        copy_small_files(source, temporary)
        (temporary / MODEL_STAMP).write_text(checkpoint.name, encoding="utf-8")
        prompter = Prompter.of_run(run, source)
        if not prompter.continues:  # a model of documents keeps the base's template, for a later run to teach
            write_tokenizer(prompter, temporary)
            add_stop_token(temporary, prompter.format.stop_id)
        header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in find_licence(source).items())
        model_card = (
            f"---\n{header}library_name: transformers\n---\n\nIts base model's terms apply to this model too.\n"
        )
        (temporary / CARD_FILE).write_text(model_card, encoding="utf-8", newline="\n")
