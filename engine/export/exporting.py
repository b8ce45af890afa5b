"""Exporting, from the caller's side, which looks after the destination so that a killed task leaves nothing."""

import os
from pathlib import Path

from engine.errors import UserError
from engine.export.destination import drafting
from engine.export.origin import Origin
from engine.export.request import Exported, OnStatus, Request, Status, plain_name
from engine.runs.folder import Run
from engine.tasks import TaskKilled, watch_task


def export(request: Request, on_status: OnStatus = lambda status: None) -> Exported:
    origin = Origin.choose(Run(request.run), request.step)
    if request.format == "adapter" and (settings := origin.run.settings).trains_own_weights:
        raise UserError(
            f"The method {settings.method} trains the model's own weights, so this run has no adapter. "
            "Export it as merged, which is the whole model, or as gguf."
        )
    out = Path(os.path.realpath(os.path.expanduser(request.out)))  # noqa: PTH111 (pathlib raises for an unknown ~user)
    for inner in ("adapter", "checkpoints", "data", "model", "store"):
        if out.is_relative_to(origin.run.folder / inner):
            raise UserError(f"{out} is among the run's own files, which training replaces. Choose another folder.")
    with drafting(out, request.is_zip) as draft:
        arguments = {
            "run": str(origin.run.folder),
            "tuning": str(origin.tuning),
            "format": "zip" if request.is_zip else request.format,
            "quant": request.quant or "f16",
            "name": plain_name(out.name),
            "folder": str(draft),
        }
        try:
            findings = watch_task(
                "engine.export.task:write",
                lambda told: on_status(Status(**told or {"message": "Starting"})),
                **arguments,
            )
        except TaskKilled as fault:
            raise UserError(
                "The export ended unexpectedly, perhaps for lack of memory. Nothing was written, and the run is safe. "
                "Close other programs, and export again."
            ) from fault
        size = sum(path.stat().st_size for path in draft.iterdir())
    return Exported(**findings, path=out, size=size)
