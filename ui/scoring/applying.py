"""Builds the Try tab's section in which a run answers or labels each row of a file."""

import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.engine.api.applying import apply_run
from trickletune.engine.errors import UserError
from trickletune.engine.export.request import plain_name
from trickletune.engine.inference.applying.applied import Applied
from trickletune.engine.inference.applying.table import ChooseColumn
from trickletune.engine.inference.applying.writing import suffix_for
from trickletune.engine.inference.progress import OnWorking
from trickletune.engine.places import exports_folder
from trickletune.ui import markup
from trickletune.ui.checkpoint_choice import CheckpointChoice
from trickletune.ui.events import Page
from trickletune.ui.frame import Frame
from trickletune.ui.job import ANSWERS_ARE_KEPT, Job
from trickletune.ui.navigation import ACTION, verdict_row
from trickletune.ui.transfers import OnDemandDownload, new_zip_path, uploaded_file
from trickletune.ui.visit import Visit

_HELP = "It answers each row of a CSV, Excel or JSON Lines file, and gives you the file back with the answers added."
_ANOTHER_COLUMN = "If it read the wrong column, choose the right one, and answer the file again."
_LABELS_NAMED = 12


class ApplyPanel:
    """Each run has at most one file in work, so a page that is reloaded finds it again."""

    def __init__(self, frame: Frame, checkpoint: CheckpointChoice) -> None:
        self._frame, self._checkpoint = frame, checkpoint
        self._jobs: dict[Path, Job[Applied]] = {}
        with gr.Accordion("Use it on a file", open=False, visible=False, elem_id="apply") as self._section:
            with verdict_row():
                self._status = gr.HTML(markup.hint(_HELP), elem_id="apply-status")
                self._cancel = gr.Button("Cancel", visible=False, **ACTION)
                self._start = gr.Button("Answer the file", variant="primary", **ACTION)
                self._download = OnDemandDownload("Download", variant="primary", **ACTION)
            self._refusal = gr.HTML(elem_id="apply-refusal")
            self._column = gr.Dropdown([], label="The column of questions", filterable=False, visible=False)
            self._file = gr.File(show_label=False, height=130, elem_id="apply-file")
            self._step = checkpoint.add_list(info="The strength is the one under Chat options.")
        self._timer = gr.Timer(1, active=False)

    def connect(self, tab: gr.Tab) -> None:
        visit = self._frame.visit
        self._checkpoint.connect(self._step)
        drawn = [
            self._section,
            self._status,
            self._cancel,
            self._start,
            self._download.button,
            self._column,
            self._timer,
        ]
        in_order: dict[str, Any] = {"show_progress": "hidden", "concurrency_id": "apply", "concurrency_limit": 1}
        chosen = [visit, self._file, self._column, self._step, self._checkpoint.strength]
        started = self._start.click(self._begin, chosen, self._refusal, **in_order)
        cancelled = self._cancel.click(self._stop, visit, **in_order)
        self._file.upload(self._take_new_file, visit, [*drawn, self._refusal], **in_order)
        for trigger in (tab.select, self._frame.runs_changed.change, started.then, cancelled.then, self._timer.tick):
            trigger(self._draw, visit, drawn, trigger_mode="always_last", **in_order)
        self._download.connect(self._fetch, self._refusal, visit)

    def _job(self, visit: Visit) -> "Job[Applied] | None":
        return self._jobs.get(visit.run.folder) if visit.run else None

    def _begin(self, visit: Visit, upload: str | None, column: str | None, step: int, strength: float) -> str:
        try:
            if not upload:
                raise UserError("Drop a file in the box below first.")
            run, data = visit.require_run(), uploaded_file(upload)
        except (UserError, OSError) as error:
            return markup.failure(error)

        def work(show: OnWorking) -> Applied:
            choices: dict[str, Any] = {"prompt_column": column or None, "step": step or None, "strength": strength}
            return apply_run(run, data, _new_output(data), in_background=True, on_working=show, **choices)

        if not ((job := self._job(visit)) and job.is_busy):
            purpose = f"It is working through {data.name}. You can close this page, but not the app."
            self._jobs[run.folder] = Job(work, ANSWERS_ARE_KEPT, purpose)
        return ""

    def _take_new_file(self, visit: Visit) -> Page:
        """Clear any complaint about the last file, and its columns. Its answers can still be downloaded."""
        if visit.run and (job := self._job(visit)) and job.error:
            del self._jobs[visit.run.folder]
        return self._draw(visit) | {self._column: gr.Dropdown([], value=None, visible=False), self._refusal: ""}

    def _stop(self, visit: Visit) -> None:
        if job := self._job(visit):
            job.cancel()

    def _draw(self, visit: Visit) -> Page:
        view, job = self._frame.view(visit), self._job(visit)
        is_busy = bool(job and job.is_busy)
        applied = job.outcome if job and not is_busy else None
        page: Page = {
            self._section: gr.update(visible=bool(view and view.ending and view.steps)),
            self._status: _report(applied) if applied else job.html if job else markup.hint(_HELP),
            self._cancel: gr.Button(visible=is_busy),
            self._start: gr.Button(visible=not is_busy, variant="secondary" if applied else "primary"),
            self._download.button: gr.Button(visible=bool(applied)),
            self._timer: gr.Timer(1, active=is_busy),
        }
        if is_busy:  # as after a reload
            page[self._section] = gr.update(visible=True, open=True)
        if job and isinstance(job.error, ChooseColumn):
            page[self._column] = gr.Dropdown(job.error.columns, visible=True, info="")
        elif applied:
            page[self._column] = gr.Dropdown(applied.columns, visible=len(applied.columns) > 1, info=_ANOTHER_COLUMN)
        return page

    def _fetch(self, visit: Visit) -> Iterator[tuple[str, str]]:
        """Copy the answered file to where the browser can fetch it, and yield any refusal and its address."""
        try:
            if not ((job := self._job(visit)) and job.outcome):
                raise UserError("No file has been answered yet. Click Answer the file.")
            copy = new_zip_path("answers", visit.require_project()).with_name(job.outcome.path.name)
            yield "", OnDemandDownload.address_of(shutil.copyfile(job.outcome.path, copy))
        except (UserError, OSError) as error:
            yield markup.failure(error), ""


def _new_output(data: Path) -> Path:
    """Return a free name among the exports, which outlive the app."""
    exports_folder().mkdir(parents=True, exist_ok=True)
    names = (f"{plain_name(data.stem[:60])}-answered{f'-{n}' if n > 1 else ''}{suffix_for(data)}" for n in count(1))
    return next(path for path in map(exports_folder().joinpath, names) if not path.exists())


def _report(applied: Applied) -> str:
    counts = ", ".join(f"{label}: {rows:,}" for label, rows in list(applied.counts.items())[:_LABELS_NAMED])
    details = filter(None, [counts, *applied.notes, f"It is saved as {applied.path}"])
    rows = [
        (question, answer if confidence is None else f"{answer} ({confidence:.0%} sure)")
        for question, answer, confidence in applied.first_rows
    ]
    tone: markup.Tone = "good" if applied.answered == applied.rows else "info"
    return markup.verdict(tone, applied.sentence, details) + markup.table(("The first rows", "Answer"), rows)
