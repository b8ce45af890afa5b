"""Builds the Train tab's widgets, and redraws them from the follower's view of the current run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.engine.api.job import export_run
from trickletune.engine.api.recipes import changed_settings
from trickletune.engine.errors import UserError
from trickletune.engine.events import RunStopped, Step
from trickletune.engine.export.request import Request, plain_name
from trickletune.engine.planning.starting_point import starting_notes
from trickletune.engine.runs.event_log import EventLog
from trickletune.engine.runs.folder import past_runs
from trickletune.engine.runs.repair import restore_adapter
from trickletune.engine.settings import Settings
from trickletune.engine.workers.verdicts import estimate
from trickletune.ui import markup
from trickletune.ui.charts import chart
from trickletune.ui.data.goals import FIRST_GOAL, GOALS
from trickletune.ui.events import on_any
from trickletune.ui.follower import Follower
from trickletune.ui.form import Form, Values
from trickletune.ui.methods import METHOD_TEXTS
from trickletune.ui.navigation import next_step, open_tab_js
from trickletune.ui.ollama_offer import OllamaOffer
from trickletune.ui.run_view import RunView
from trickletune.ui.train.curves import detail_charts, loss_chart
from trickletune.ui.train.moved_model import MovedModel
from trickletune.ui.train.past_runs import PastRuns
from trickletune.ui.train.status import run_status
from trickletune.ui.transfers import OnDemandDownload, new_zip_path

_PRESETS = [("Quick test", "quick"), ("Balanced", "balanced"), ("Thorough", "thorough")]
# These settings are visible on the tabs, or named in the verdict, so the list of changed settings leaves them out.
_VISIBLE_SETTINGS = ("model", "method", "data", "sources", "prompt_column", "response_column", "preset", "stop_by")
_ADVANCED = (
    {"epochs": "Epochs", "steps": "Updates", "max_tokens": "Tokens", "minutes": "Minutes"},
    {"batch": "Batch", "holdout": "Held out", "eval_every": "Test interval", "patience": "Patience"},
    {"lr": "Learning rate", "schedule": "Schedule", "warmup": "Warm-up", "weight_decay": "Weight decay"},
    {"alpha": "Alpha", "dropout": "Dropout", "rslora": "rsLoRA", "clip": "Clipping"},
    {"optimizer": "Optimizer", "dtype": "Number format", "seed": "Seed", "chat_format": "Chat format"},
    {"save_minutes": "Save time", "keep_every": "Milestones", "window": "Window"},
    {"from_adapter": "Starting adapter", "replay": "Replay the earlier run's examples"},
)


class TrainTab:
    """Starts a run, and shows the current one with its charts and buttons."""

    def __init__(self, form: Form, follower: Follower) -> None:
        self._form, self._follower = form, follower
        self._status = gr.HTML(elem_id="status")
        self._moved = MovedModel(follower)
        with gr.Row():
            self._pause = gr.Button("Pause", visible=False)
            self._stop = gr.Button("Stop and keep", variant="stop", visible=False)
            self._resume = gr.Button("Resume", variant="primary", visible=False)
            self._download = OnDemandDownload("Download the adapter")
            self._more = gr.Button("Train more", visible=False)
            self._build_on = gr.Button("Teach it conversations next", visible=False)
            self._try = next_step("try it", "try", visible=False)
        self._answer = gr.HTML(elem_id="answer")
        """The outcome of the last click on one of the run's buttons."""
        self._chart = chart("loss-chart")
        with gr.Row():
            self._details = [chart("speed-chart"), chart("peak-chart")]
        self._notes = gr.HTML(elem_id="notes")
        self._plan = gr.HTML(elem_id="plan")
        with gr.Column() as self._setup:
            self._ollama = OllamaOffer("train-ollama")
            with gr.Row():
                preset = gr.Radio(
                    _PRESETS, value="balanced", label="How long?", info="Each is scaled to your data.", scale=2
                )
                form.bind("preset", preset)
                self._controls = [preset, form.add_control("stop_by", "Stop by", placeholder="no limit")]
            with gr.Row():
                self._start = gr.Button("Start training", variant="primary", scale=4)
                self._reset = gr.Button("Reset the settings", scale=1)
        with gr.Accordion("Advanced", open=False):
            with gr.Row():
                self._details += [chart("rate-chart"), chart("norm-chart"), chart("time-chart")]
            for labels in _ADVANCED:
                with gr.Row():
                    self._controls += [form.add_control(name, label) for name, label in labels.items()]
        self._past = PastRuns(form, follower)
        self._shown = gr.Textbox(visible=False)
        """The revision that this page last drew. It is kept in the browser, so a lost reply is simply sent again."""
        self._timer = gr.Timer(1, active=False)

    def connect(self, tab: gr.Tab) -> None:
        """Connect the handlers. Call this after every tab has added its widgets to the form."""
        form, follower = self._form, self._follower
        edits = [control.change for control in self._controls]  # type: ignore[attr-defined]
        reset = self._reset.click(form.initial_values, outputs=form.widgets, show_progress="hidden")
        on_any(
            [tab.select, reset.then, self._ollama.connect([tab.select]), *edits],
            self._describe,
            form.inputs,
            self._plan,
            trigger_mode="always_last",
            show_progress="hidden",
        )
        started = [
            self._start.click(
                _showing_errors(lambda values: follower.start(form.settings(values))), form.inputs, self._plan
            ),
            self._resume.click(_with_checking_notice(follower.resume), outputs=self._answer, show_progress="hidden"),
            self._more.click(_with_checking_notice(follower.train_more), outputs=self._answer, show_progress="hidden"),
            self._moved.connect(self._answer),
        ]
        self._download.connect(self._zip_adapter, self._answer)
        self._stop.click(lambda: follower.request("stop"), queue=False)
        self._pause.click(lambda: follower.request("pause"), queue=False)
        filled = self._build_on.click(self._use_as_base, outputs=form.widgets, show_progress="hidden")
        filled.then(None, js=open_tab_js("data"))
        live = [self._shown, self._timer, self._plan, self._status, self._setup, *self._run_buttons]
        live += [self._chart, *self._details, self._notes, *self._moved.widgets]
        other_run = self._past.connect(tab)
        on_any([self._start.click, *other_run], lambda: "", outputs=self._answer, show_progress="hidden", queue=False)
        triggers: list[Any] = [tab.select, self._timer.tick, *(event.then for event in started), *other_run]
        for trigger in triggers:
            # Off the queue: it is quick, and a queued call that a reload interrupts makes Gradio print a traceback.
            trigger(self._refresh, [self._shown, self._past.overlaid], live, show_progress="hidden", queue=False)

    @property
    def _run_buttons(self) -> list[Any]:
        return [
            self._pause,
            self._resume,
            self._stop,
            self._download.button,
            self._more,
            self._build_on,
            self._try,
        ]

    def _zip_adapter(self) -> Iterator[tuple[str, str]]:
        """Export the run's result as a zip, and yield the status and then the zip's address."""
        yield markup.verdict("info", "Making the zip...") + markup.progress_bar(0, 0), ""
        try:
            if (view := self._follower.snapshot()) is None:
                raise UserError("There is no run to download. Open one under Past runs.")
            out = new_zip_path(f"{plain_name(view.run.folder.name)[:50]}-adapter")
            exported = export_run(Request(run=view.run.folder, format="adapter", out=out))
        except (UserError, OSError) as error:
            yield markup.failure(error), ""
        else:
            yield markup.verdict("good", f"Downloading {out.name}", exported.notes), self._download.address_of(out)

    def _use_as_base(self) -> Any:
        """Fill in the form for a new run on conversations, with this run's model as its base."""
        view = self._follower.snapshot()
        if not (view and view.run.model):
            return gr.skip()
        given = view.run.settings_as_given  # of which only what concerns the computer still applies
        computer = {name: getattr(given, name) for name in ("device", "memory_gib", "processes")}
        return self._form.values(Settings(model=str(view.run.model), sources=[GOALS[FIRST_GOAL].sample], **computer))

    def _describe(self, values: Values) -> str:
        """Say what Start would train, and whether it fits."""
        view = self._follower.snapshot()
        if view and not view.ending:
            return ""
        try:
            plan = estimate(settings := self._form.settings(values), tokenise=False)
        except (UserError, OSError) as error:
            return markup.failure(error)
        if plan.obstacle or not plan.fits:
            return markup.verdict("bad", plan.verdict, ["Change it on the Estimate tab."])
        chosen = f"{plan.settings.model} on {', '.join(source.name for source in plan.settings.all_sources)}"
        chosen += f" ({METHOD_TEXTS[plan.settings.method].label})"
        return markup.verdict(
            "info",
            f"{'Next run' if view else 'Ready to train'}: {chosen}.",
            [plan.verdict, *starting_notes(settings), *_changed_settings_note(settings)],
        )

    def _refresh(self, shown: str, overlaid: list[str] | None) -> dict[Any, Any]:
        """Redraw the status. Redraw the rest only if it has changed since `shown`."""
        view = self._follower.snapshot()
        if view is None:
            empty = {self._status: "", self._notes: "", self._shown: ""} | dict.fromkeys([self._chart, *self._details])
            return empty | self._moved.draw(None) | {button: gr.update(visible=False) for button in self._run_buttons}
        page: dict[Any, Any] = {self._status: run_status(view), self._timer: gr.Timer(active=not view.ending)}
        if shown != (state := f"{view.revision}/{overlaid}"):
            others = {
                run.folder.name: _steps(run.events_file, run.events_file.stat().st_size)
                for run in past_runs()
                if run.folder.name in (overlaid or [])
            }
            page |= dict(zip(self._details, detail_charts(view), strict=True)) | self._buttons(view)
            page |= {self._chart: loss_chart(view, others), self._notes: "".join(map(markup.hint, view.notes[-12:]))}
            page |= self._moved.draw(view)
            page |= {self._shown: state} | ({} if view.ending else {self._plan: ""})
        return page

    def _buttons(self, view: RunView) -> dict[Any, Any]:
        """Show the buttons that apply to the run as it is now."""
        has_ended = view.ending is not None
        is_working = not has_ended and not view.stopping
        resume_comes_next = view.can_resume and not isinstance(view.ending, RunStopped)
        has_adapter = False
        with suppress(UserError, OSError):  # the run's files are damaged, which Try and Export will explain
            if has_ended:
                restore_adapter(view.run)
                has_adapter = view.run.adapter is not None
        return {
            self._setup: gr.Column(visible=has_ended),
            self._pause: gr.Button(visible=is_working),
            self._stop: gr.Button("Stop and keep" if view.steps else "Cancel", visible=is_working),
            self._resume: gr.Button(visible=view.can_resume, variant="primary" if resume_comes_next else "secondary"),
            self._download.button: gr.Button(visible=has_adapter),
            self._more: gr.Button(visible=view.is_finished),
            self._build_on: gr.Button(visible=view.is_finished and bool(view.run.model)),
            self._try: gr.Button(
                visible=has_ended and bool(view.run.tuned_weights),
                variant="secondary" if resume_comes_next else "primary",
            ),
        }


def _changed_settings_note(settings: Settings) -> list[str]:
    """Name the choices that differ from the defaults, since they are remembered and most are out of sight."""
    named = [
        f"{name.replace('_', '-')} {str(value)[:60]}"
        for name, value in changed_settings(settings).items()
        if name not in _VISIBLE_SETTINGS
    ]
    return [f"You have set: {', '.join(named)}."] if named else []


def _showing_errors(action: Callable[..., None]) -> Callable[..., str]:
    """Make a handler that does the action and returns any refusal as HTML."""

    def handle(*values: Any) -> str:
        try:
            action(*values)
        except (UserError, OSError) as error:
            return markup.failure(error)
        return ""

    return handle


def _with_checking_notice(action: Callable[[], None]) -> Callable[[], Iterator[str]]:
    """Make a handler for an action that begins by verifying checksums, which takes a while for a large model."""

    def handle() -> Iterator[str]:
        yield markup.verdict("info", "Checking the run's files...") + markup.progress_bar(0, 0)
        yield _showing_errors(action)()

    return handle


@lru_cache(maxsize=8)
def _steps(events: Path, size: int) -> list[Step]:
    """Return a past run's updates. The log's size is an argument so that a log that has grown is read again."""
    return EventLog(events).of(Step)
