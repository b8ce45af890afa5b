"""Writes an export into a draft folder and reads it back. Imports torch, so it is a task."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.data.markers import record_format
from engine.data.prepare import Summary
from engine.errors import UserError, is_out_of_memory
from engine.export.adapter import write_adapter, zip_up
from engine.export.card import write_card
from engine.export.meter import Meter
from engine.export.origin import Origin
from engine.export.request import Findings, misread
from engine.hardware import heap
from engine.hardware.process import prepare_for_torch
from engine.planning.adapters import WEIGHTS_FILE
from engine.runs.fingerprint import check_model, model_folder
from engine.runs.folder import Run
from engine.runs.prompts import Prompter
from engine.weights.licences import find_licence


def write(run: str, tuning: str, format: str, quant: str, name: str, folder: str) -> dict[str, Any]:
    """Publishes its `Status`, and returns its `Findings`."""
    origin, draft, meter = Origin(Run(Path(run)), Path(tuning)), Path(folder), Meter()
    licence = find_licence(origin.model_folder, origin.hub_id)
    if format in ("adapter", "zip"):
        meter.begin_writing(draft, (origin.tuning / WEIGHTS_FILE).stat().st_size * (1 + (format == "zip")))
        findings = write_adapter(origin, licence, draft)
        if format == "zip":
            zip_up(draft, f"{name}.zip")
    else:
        try:
            findings = _write_model(origin, format, quant, name, draft, meter)
        except Exception as error:
            if is_out_of_memory(error):
                raise UserError(
                    "The memory ran out. The run is safe. Close other programs, and export again."
                ) from error
            raise
        write_card(origin, format, licence, draft)
    return asdict(findings)


def _write_model(origin: Origin, format: str, quant: str, name: str, draft: Path, meter: Meter) -> Findings:
    run, settings = origin.run, origin.run.settings
    meter.begin("Opening the model")
    source = model_folder(run, meter)
    prepare_for_torch()
    from engine.export.gguf.writing import GgufModel
    from engine.export.merged import write_merged
    from engine.export.tuned import TunedModel
    from engine.weights.nf4 import cached_nf4
    from engine.weights.skeleton import Skeleton

    prompter, skeleton = Prompter(run, source), Skeleton(source)
    gguf = GgufModel(skeleton, prompter) if format == "gguf" else None  # which refuses before any long work
    meter.begin("Checking the model's files")
    check_model(run, source, meter)
    trained = source
    if settings.method == "qlora":
        meter.begin("Opening the 4-bit weights that were trained on")
        trained = cached_nf4(source, settings.quantize_head, meter)
    heap.reuse_freed(True)  # the pieces are small and alike, so the heap stays small
    model = TunedModel(skeleton, trained, origin.tuning)
    if gguf:
        findings = gguf.write(model, quant, draft, name, meter)
    else:
        findings = write_merged(model, draft, meter)
        summary = Summary.open(run.data_folder)
        record_format(draft, summary.template, summary.stop_id)
        question = [{"role": "user", "content": "Where were you on 25 May,  1999?"}]
        if Prompter(run, draft).ids(question) != prompter.ids(question):
            raise misread("the tokenizer")
        findings.checks.append("Its tokenizer gives a prompt the tokens that training gave it.")
    if settings.method == "qlora":
        findings.notes.append("The adapter is added to the 4-bit weights that it was trained on, widened again.")
    return findings
