"""Writes an export into a temporary folder and reads it back. This may import torch, so it is a task."""

import shutil
from pathlib import Path

from trickletune.engine.errors import UserError, is_out_of_memory
from trickletune.engine.export.adapter import write_adapter, zip_folder
from trickletune.engine.export.card import write_card
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.prompting import check_tokenizer, write_tokenizer
from trickletune.engine.export.request import Findings, Status
from trickletune.engine.export.small_files import add_stop_token
from trickletune.engine.hardware import heap
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.process import hide_package
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.planning.adapters import WEIGHTS_FILE
from trickletune.engine.runs.fingerprint import check_model, earlier_model_folder, model_folder, require_model
from trickletune.engine.tasks import Publish
from trickletune.engine.weights.hub import fetch_tokenizer
from trickletune.engine.weights.licences import find_licence


def write_export(
    publish: Publish[Status], origin: Origin, format: str, quant: str, name: str, folder: Path
) -> Findings:
    """Write the export, publishing its status, and return what reading it back found."""
    meter = Meter(publish)
    licence = find_licence(origin.model_folder, origin.hub_id)
    if format == "zip":
        (unpacked := folder / "unpacked").mkdir()
        findings = _write_adapter(origin, unpacked, meter, copies=2)
        write_card(origin, "adapter", licence, unpacked)
        zip_folder(unpacked, folder / f"{name}.zip")
        shutil.rmtree(unpacked)
        return findings
    try:
        if format == "adapter":
            findings = _write_adapter(origin, folder, meter, copies=1)
        else:
            findings = _write_model(origin, format, quant, name, folder, meter)
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError("The memory ran out. The run is safe. Close other programs, and export again.") from error
        raise
    write_card(origin, format, licence, folder)
    return findings


def _write_adapter(origin: Origin, folder: Path, meter: Meter, copies: int) -> Findings:
    """Write the adapter with its tokenizer. If the base model is gone, the adapter can still be rescued without one."""
    run = origin.run
    meter.begin_writing(folder, copies * (origin.tuned_weights / WEIGHTS_FILE).stat().st_size)
    try:
        require_model(run)
        source = earlier_model_folder(run) or fetch_tokenizer(run.settings.model)
    except UserError as error:
        findings = write_adapter(origin, None, folder)
        findings.notes.append(f"It lacks the tokenizer and the chat template that it needs. {error} Then export again.")
        return findings
    hide_package("torch")  # transformers would import it, which takes seconds and is not needed here
    findings, prompter = write_adapter(origin, source, folder), Prompter(run, source)
    write_tokenizer(prompter, folder)
    return findings.joined(check_tokenizer(prompter, folder))


def _write_model(origin: Origin, format: str, quant: str, name: str, folder: Path, meter: Meter) -> Findings:
    run, settings = origin.run, origin.run.settings
    meter.begin("Opening the model")
    source = model_folder(run, meter)
    with importing_torch():
        from trickletune.engine.export.gguf.writing import GgufModel
        from trickletune.engine.export.merged import write_merged
        from trickletune.engine.export.tuned import TunedModel
        from trickletune.engine.weights.meta_model import MetaModel
        from trickletune.engine.weights.nf4 import cached_nf4

    prompter, meta_model = Prompter(run, source), MetaModel(source)
    gguf = GgufModel(meta_model, prompter) if format == "gguf" else None  # which refuses before any long work
    meter.begin("Checking the model's files")
    check_model(run, source, meter)
    trained_on = meta_model.source
    if settings.training_method.quantises_base:
        meter.begin("Opening the 4-bit weights that were trained on")
        trained_on = cached_nf4(source, settings.quantize_head, meter)
    heap.reuse_freed(True)  # the pieces are small and alike, so the heap stays small
    model = TunedModel(meta_model, trained_on, origin.tuned_weights)
    if gguf:
        findings = gguf.write(model, quant, folder, name, meter)
    else:
        findings = write_merged(model, folder, meter)
        write_tokenizer(prompter, folder)
        add_stop_token(folder, prompter.format.stop_id)
        findings = findings.joined(check_tokenizer(prompter, folder))
    if settings.training_method.quantises_base:
        findings.notes.append("The adapter is added to the 4-bit weights that it was trained on, widened again.")
    return findings
