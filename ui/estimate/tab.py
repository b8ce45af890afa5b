"""Builds the Estimate tab, on which the user chooses a model, and sees if it fits and how long their data takes."""

from typing import Any

import gradio as gr
from trickletune.engine.hardware.target import count_gpus
from trickletune.engine.planning.estimate import planner_for
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.planner import Planner
from trickletune.engine.weights.finding import is_on_disk
from trickletune.engine.workers.verdicts import checked_plan
from trickletune.ui.estimate.gallery import Gallery
from trickletune.ui.estimate.measuring import Measuring
from trickletune.ui.estimate.panel import Estimator
from trickletune.ui.form import Values
from trickletune.ui.frame import Frame
from trickletune.ui.navigation import ACTION, verdict_row


class EstimateTab(Estimator):
    """The estimator for the project's own data, with a gallery of models and a real measurement."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame.form)
        self._visit = frame.visit
        self.controls.append(frame.visit)
        with verdict_row():
            self.build_verdict()
            self.next = gr.Button("Next: train", variant="primary", **ACTION)
            """The Train tab connects this, since it must first turn to the next run's plan."""
        self.build_remedies()
        with gr.Row():
            with gr.Column(scale=3, min_width=540, elem_id="model-choice"):
                self._gallery = Gallery(frame.form)
            with gr.Column(scale=1, min_width=270):
                self.build_method(interactive=True)
                self.build_computer(local=True)
        self.computer.build_details()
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
        self._gallery.connect(replanned, self.inputs, self.is_in_view)
        processes = self.form["processes"]
        gr.on([tab.select, processes.change], _all_gpus_checkbox, processes, self._all_gpus, show_progress="hidden")  # type: ignore[attr-defined]
        self._all_gpus.input(_process_count, self._all_gpus, processes, show_progress="hidden")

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


def _process_count(all_gpus: bool) -> str:
    return str(max(1, count_gpus())) if all_gpus else "1"


def _all_gpus_checkbox(processes: str) -> gr.Checkbox:
    """Show "Use all GPUs" if there are several, ticked if each has a process."""
    count = count_gpus()
    return gr.Checkbox(processes.strip() == str(count), visible=count > 1)
