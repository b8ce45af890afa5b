"""Writes an export into a temporary folder and reads it back. This may import torch, so it is a task."""

import shutil
from pathlib import Path

from trickletune.engine.errors import UserError, is_out_of_memory
from trickletune.engine.export.adapter import write_adapter, zip_folder
from trickletune.engine.export.card import write_card
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.prompting import check_tokenizer, write_tokenizer
from trickletune.engine.export.request import ADAPTER_IN_GGUF, Findings, Status
from trickletune.engine.export.small_files import add_stop_token, make_greedy
from trickletune.engine.hardware import heap
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.process import hide_package
from trickletune.engine.hardware.target import Target, find_target
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.planning.adapters import WEIGHTS_FILE
from trickletune.engine.runs.fingerprint import (
    check_model,
    earlier_model_folder,
    model_folder,
    require_model,
    require_unchanged,
)
from trickletune.engine.tasks import Publish
from trickletune.engine.weights.finding import fetch_tokenizer
from trickletune.engine.weights.licences import find_licence
from trickletune.engine.weights.source import open_source


def write_export(
    publish: Publish[Status], origin: Origin, format: str, quant: str, name: str, folder: Path, whole: bool = False
) -> Findings:
    """Write the export, publishing its status, and return what reading it back found.

    `whole` says that the user needs a whole model, so that an adapter is not recommended in its place.
    """
    meter = Meter(publish)
    licence = find_licence(origin.model_folder, origin.hub_id)
    if format == "zip":
        (unpacked := folder / "unpacked").mkdir()
        findings = _write_adapter(origin, unpacked, meter, copies=2)
        write_card(origin, "adapter", licence, findings, unpacked)
        zip_folder(unpacked, folder / f"{name}.zip")
        shutil.rmtree(unpacked)
        return findings
    try:
        if format == "adapter":
            findings = _write_adapter(origin, folder, meter, copies=1)
        else:
            findings = _write_model(origin, format, quant, name, folder, meter, whole)
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError("The memory ran out. The run is safe. Close other programs, and export again.") from error
        raise
    write_card(origin, format, licence, findings, folder)
    return findings


def _write_adapter(origin: Origin, folder: Path, meter: Meter, copies: int) -> Findings:
    """Write the adapter with its tokenizer. If the base model is gone or changed, it is rescued without one."""
    run = origin.run
    meter.begin_writing(folder, copies * (origin.tuned_weights / WEIGHTS_FILE).stat().st_size)
    try:
        require_model(run)
        if source := earlier_model_folder(run):
            require_unchanged(run, source)
        source = source or fetch_tokenizer(run.settings.model)
    except UserError as error:
        findings = write_adapter(origin, None, folder)
        findings.notes.append(f"It lacks the tokenizer and the chat template that it needs. {error} Then export again.")
        return findings
    hide_package("torch")  # transformers would import it, which takes seconds and is not needed here
    findings, prompter = write_adapter(origin, open_source(source).small_files, folder), Prompter.of_run(run, source)
    write_tokenizer(prompter, folder)
    if source.is_file():
        findings.notes.append(
            "It was trained on a GGUF's weights. On the original model it will answer a little otherwise."
        )
    return findings.joined(check_tokenizer(prompter, folder))


def _write_model(
    origin: Origin, format: str, quant: str, name: str, folder: Path, meter: Meter, whole: bool
) -> Findings:
    run, settings = origin.run, origin.run.settings
    meter.begin("Opening the model")
    source = model_folder(run, meter)
    target = _target_for(settings.device) if format == "gguf" and quant != "f16" else None
    with importing_torch(target.device, target.budget(settings.memory_gib)) if target else importing_torch():
        from trickletune.engine.export.gguf.architecture import Architecture
        from trickletune.engine.export.gguf.lora import write_lora
        from trickletune.engine.export.gguf.writing import GgufModel
        from trickletune.engine.export.measuring import QualityCheck
        from trickletune.engine.export.merged import write_merged
        from trickletune.engine.export.tuned import TunedModel
        from trickletune.engine.weights.meta_model import MetaModel
        from trickletune.engine.weights.nf4 import cached_nf4

    prompter, meta_model = Prompter.of_run(run, source), MetaModel(source)
    # These two refuse what llama.cpp could not run, before any long work.
    gguf = GgufModel(meta_model, prompter, origin.needs) if format == "gguf" else None
    architecture = Architecture(meta_model) if format == ADAPTER_IN_GGUF else None
    meter.begin("Checking the model's files")
    check_model(run, source, meter)
    trained_on = meta_model.source
    if settings.training_method.quantises_base:
        meter.begin("Opening the 4-bit weights that were trained on")
        trained_on = cached_nf4(source, settings.quantize_head, meter)
    heap.reuse_freed(True)  # the pieces are small and alike, so the heap stays small
    model = TunedModel(meta_model, trained_on, origin.tuned_weights, origin.strength)
    if architecture:
        return write_lora(model, architecture, prompter, origin, folder / f"{name}-lora.gguf", meter)
    if gguf:
        findings = gguf.write(model, quant, path := folder / f"{name}-{quant}.gguf", name, meter)
        if target:
            offers_adapter = not whole and gguf.takes_adapter(model)
            adapter_size = (origin.tuned_weights / WEIGHTS_FILE).stat().st_size if offers_adapter else None
            check = QualityCheck(origin, source, lambda other: gguf.file(model, other, name), adapter_size, meter)
            findings = check.run(path, quant, target).joined(findings)
    else:
        findings = write_merged(model, folder, meter)
        write_tokenizer(prompter, folder)
        add_stop_token(folder, prompter.format.stop_id)
        if origin.needs.is_greedy:
            make_greedy(folder)
        findings = findings.joined(check_tokenizer(prompter, folder))
    if settings.training_method.quantises_base:
        findings.notes.append("The adapter is added to the 4-bit weights that it was trained on, widened again.")
    return findings


def _target_for(device: str) -> Target:
    """Return the device on which to measure: the run's own, unless that was another computer's."""
    try:
        return find_target(device)
    except UserError:
        return find_target()
