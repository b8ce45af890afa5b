"""Exports a run to a folder or to Ollama, for the page, the command and Python alike."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from trickletune.engine.export.destination import passing_export
from trickletune.engine.export.exporting import export
from trickletune.engine.export.request import OLLAMA_QUANT, Exported, OnStatus, Request, plain_name
from trickletune.engine.places import exports_folder
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_before_use


def export_run(request: Request, on_status: OnStatus = lambda status: None) -> Exported:
    """Check the files that an export reads, repairing what can be repaired, and then export."""
    repairs = check_before_use(Run(request.run), result=request.step is None, exporting=True)
    exported = export(request, on_status)
    return replace(exported, notes=[*repairs, *exported.notes])


def add_run_to_ollama(
    run: Run,
    name: str,
    format: str | None,
    out: Path | None,
    quant: str | None,
    step: int | None,
    on_status: OnStatus = lambda status: None,
) -> Exported:
    """Export a run in the form that suits Ollama, and add it there. Without `out`, the export is then deleted."""
    # Ollama's client takes a fifth of a second to import, which other commands should not wait for.
    from trickletune.engine.export.for_ollama import export_for_ollama, format_for_ollama

    _ = run.settings  # refuses a folder that is not a run
    format = format or ("gguf" if quant else format_for_ollama(run))
    quant = quant or (OLLAMA_QUANT if format == "gguf" else None)
    with nullcontext(out) if out else passing_export(exports_folder(), plain_name(name)) as folder:
        request = Request(run=run.folder, format=format, out=folder, quant=quant, step=step)
        return export_for_ollama(request, name, export_run, on_status)
