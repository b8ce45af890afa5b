"""Builds the Estimate tab, on which the user chooses a model, and sees if it fits and how long their data takes."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.target import count_gpus, find_target
from trickletune.engine.planning.estimate import planner_for
from trickletune.engine.planning.outlook import job_seconds, outlook
from trickletune.engine.planning.planner import Plan, Planner
from trickletune.engine.runs.folder import past_runs
from trickletune.engine.units import duration_text
from trickletune.engine.weights.hub import downloaded_models, is_on_disk
from trickletune.engine.workers.verdicts import checked_plan
from trickletune.ui import markup
from trickletune.ui.estimate.measuring import Measuring
from trickletune.ui.estimate.panel import Estimator, model_choices
from trickletune.ui.events import on_any
from trickletune.ui.form import Values
from trickletune.ui.frame import Frame
from trickletune.ui.navigation import ACTION, verdict_row


class EstimateTab(Estimator):
    """The estimator for the project's own data, with a recommended model and a real measurement."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame.form)
        self._visit = frame.visit
        self.controls.append(frame.visit)
        with verdict_row():
            self.build_verdict()
            self.next = gr.Button("Next: train", variant="primary", **ACTION)
            """The Train tab connects this, since it must first turn to the next run's plan."""
        self.build_remedies()
        self.build_choices(local=True, model_help="Or type any Hugging Face id, or a folder, and press Enter.")
        with gr.Row(equal_height=True):
            self._recommendation = gr.HTML(elem_id="recommendation")
            self._use_recommended = gr.Button("Choose that model", size="sm", scale=0, visible=False)
        self._recommended = gr.State(None)
        self._all_gpus = gr.Checkbox(
            label="Use all GPUs",
            info="Each takes a share of the work, so it is faster. It does not add up their memory.",
            visible=False,
        )
        self.build_details()
        self._measuring = Measuring(frame.form)

    def connect(self, tab: gr.Tab, replanned: list[Any]) -> None:
        """Connect the handlers. After each event in `replanned`, the same choices may need a new plan."""
        self.connect_estimate([*replanned, self._measuring.connect(), *self.form.changes])
        listed = [self.model, self._recommendation, self._use_recommended, self._recommended]
        on_any(replanned, self._list_models, self.inputs, listed, trigger_mode="always_last", show_progress="hidden")
        processes = self.form["processes"]
        gr.on([tab.select, processes.change], _all_gpus_checkbox, processes, self._all_gpus, show_progress="hidden")  # type: ignore[attr-defined]
        self._all_gpus.input(_process_count, self._all_gpus, processes, show_progress="hidden")
        self._use_recommended.click(lambda name: name, self._recommended, self.model, show_progress="hidden")

    def planner(self, values: Values) -> tuple[Planner, list[str]]:
        """Return a planner that guesses the examples' lengths, since tokenising would be too slow for each edit."""
        settings = self.form.settings(values)
        planner, guesses = planner_for(settings, tokenise=False)
        if not settings.all_sources:
            guesses.append("Add your data on the Data tab, to see how long it takes.")
        return planner, [
            *guesses,
            *([f"That is for another computer: {settings.computer}."] if settings.computer else []),
        ]

    def plan(self, planner: Planner) -> Plan:
        return checked_plan(planner)

    def is_in_view(self, values: Values) -> bool:
        return bool(values[self._visit].tab == "estimate")

    def is_on_disk(self, model: str) -> bool:
        return is_on_disk(model)

    def _list_models(self, values: Values) -> Any:
        """Refill the list of models, and recommend the largest that this computer trains comfortably."""
        if not self.is_in_view(values):
            return gr.skip()
        try:
            target = find_target()
            best, on_disk = outlook(target).recommended if target.rates else None, downloaded_models()
            trained = [str(run.model) for run in past_runs() if run.model]
        except (UserError, OSError):  # the estimate shows the same error
            best, on_disk, trained = None, [], []
        advice = ""
        if best:
            advice = f"Recommended for this computer: {best}, the largest that trains comfortably."
            with suppress(UserError, OSError):
                with_best = replace(self.form.settings(values), model=best, computer=None, from_adapter=None)
                if (plan := planner_for(with_best, tokenise=False)[0].plan()).seconds:
                    advice += f" With your data, about {duration_text(job_seconds(plan))}."
        choices = model_choices(on_disk, best, trained)
        return gr.Dropdown(choices=choices), markup.hint(advice), gr.Button(visible=bool(best)), best


def _process_count(all_gpus: bool) -> str:
    return str(max(1, count_gpus())) if all_gpus else "1"


def _all_gpus_checkbox(processes: str) -> gr.Checkbox:
    """Show "Use all GPUs" if there are several, ticked if each has a process."""
    count = count_gpus()
    return gr.Checkbox(processes.strip() == str(count), visible=count > 1)
