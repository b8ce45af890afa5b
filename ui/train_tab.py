"""Train: start a run, watch it, and take the adapter."""

import tempfile
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import gradio as gr

from engine.errors import UserError
from engine.planning.estimate import estimate
from ui import markup
from ui.charts import chart, loss_figure
from ui.follower import Follower
from ui.form import Form, Values
from ui.run_status import run_status

_ADVANCED = (
    {"epochs": "Epochs", "steps": "Updates", "batch": "Batch", "holdout": "Held out"},
    {"lr": "Learning rate", "schedule": "Schedule", "alpha": "Alpha", "dropout": "Dropout"},
    {"rslora": "rsLoRA", "optimizer": "Optimizer", "dtype": "Number format", "seed": "Seed"},
    {"save_minutes": "Save time", "keep_every": "Milestones", "eval_every": "Test interval", "patience": "Patience"},
)


class TrainTab:
    def __init__(self, form: Form, follower: Follower) -> None:
        self._form, self._follower = form, follower
        self._status = gr.HTML(elem_id="status")
        self._plan = gr.HTML(elem_id="plan")
        with gr.Row():
            self._start = gr.Button("Start training", variant="primary")
            self._pause = gr.Button("Pause", visible=False)
            self._resume = gr.Button("Resume", variant="primary", visible=False)
            self._stop = gr.Button("Stop and keep", variant="stop", visible=False)
            self._download = gr.DownloadButton("Download the adapter", variant="primary", visible=False)
        self._chart = chart("loss-chart")
        self._notes = gr.HTML(elem_id="notes")
        with gr.Accordion("Advanced", open=False):
            self._knobs = []
            for labels in _ADVANCED:
                with gr.Row():
                    self._knobs += [form.knob(name, label) for name, label in labels.items()]
        self._shown = gr.Textbox(visible=False)
        """Which state of which run this page last drew. It lives in the page, so a lost reply is simply repeated."""
        self._timer = gr.Timer(1, active=False)

    def connect(self, tab: gr.Tab) -> None:
        """Call once every tab has added its choices to the form."""
        inputs, edits = self._form.inputs, [knob.change for knob in self._knobs]  # type: ignore[attr-defined]
        gr.on(
            [tab.select, *edits], self._describe, inputs, self._plan, trigger_mode="always_last", show_progress="hidden"
        )
        begun = self._start.click(self._begin, inputs, self._plan, show_progress="minimal", show_progress_on=self._plan)
        resumed = self._resume.click(self._carry_on, outputs=self._plan, show_progress="hidden")
        self._stop.click(lambda: self._follower.request("stop"), queue=False)
        self._pause.click(lambda: self._follower.request("pause"), queue=False)
        buttons = [self._start, self._pause, self._resume, self._stop, self._download]
        live = [self._plan, self._status, *buttons, self._chart, self._notes]
        for trigger in (tab.select, begun.then, resumed.then, self._timer.tick):
            # Off the queue: it is quick, and a queued call that a reload interrupts makes Gradio print a traceback.
            trigger(self._refresh, self._shown, [self._shown, self._timer, *live], show_progress="hidden", queue=False)

    def _describe(self, values: Values) -> str:
        view = self._follower.snapshot()
        if view and not view.ending:
            return ""
        try:
            plan = estimate(self._form.settings(values), tokenise=False)
        except (UserError, OSError) as error:
            return markup.failure(error)
        if not plan.fits:
            return markup.verdict("bad", plan.verdict, ["Change it on the Estimate tab."])
        chosen = f"{plan.settings.model} on {', '.join(source.name for source in plan.settings.all_sources)}"
        return markup.verdict("info", f"{'Next run' if view else 'Ready to train'}: {chosen}.", [plan.verdict])

    def _begin(self, values: Values) -> str:
        try:
            self._follower.start(self._form.settings(values))
        except (UserError, OSError) as error:
            return markup.failure(error)
        return ""

    def _carry_on(self) -> str:
        try:
            self._follower.resume()
        except (UserError, OSError) as error:
            return markup.failure(error)
        return ""

    def _refresh(self, shown: str) -> Any:
        view = self._follower.snapshot()
        if view is None or shown == (state := f"{view.run.folder.name}/{view.changes}"):
            return gr.skip()
        training, held_out = ([(event["step"], event["loss"]) for event in kind] for kind in (view.steps, view.evals))
        ended, adapter = view.ending is not None, view.ending and view.run.adapter
        kind = view.ending and view.ending["kind"]
        resumable = kind == "paused" or (kind in ("stopped", "failed") and bool(view.steps))
        return {
            self._shown: state,
            self._timer: gr.Timer(active=not ended),
            self._status: run_status(view),
            self._start: gr.Button(visible=ended, variant="secondary" if adapter or resumable else "primary"),
            self._pause: gr.Button(visible=not ended and not view.stopping),
            self._resume: gr.Button(visible=resumable, variant="secondary" if kind == "stopped" else "primary"),
            self._stop: gr.Button(visible=not ended and not view.stopping),
            self._download: gr.DownloadButton(
                value=_zipped(adapter, adapter.stat().st_mtime_ns) if adapter else None, visible=bool(adapter)
            ),
            self._chart: loss_figure(training, held_out, view.planned_steps, view.run.folder.name)
            if training or held_out
            else None,
            self._notes: "".join(map(markup.hint, view.notes)),
        } | ({} if ended else {self._plan: ""})


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    """Gradio serves files from the temporary folder, and so need not be allowed into the runs' own."""
    return tempfile.TemporaryDirectory(prefix="trickletune-")


@cache
def _zipped(adapter: Path, modified: int) -> str:
    path = Path(_downloads().name) / f"{adapter.parent.name}-adapter.zip"
    with zipfile.ZipFile(path, "w") as archive:  # stored, since weights hardly compress
        for file in adapter.iterdir():
            archive.write(file, file.name)
    return str(path)
