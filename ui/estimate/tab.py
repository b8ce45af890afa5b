"""Builds the Estimate tab, which says whether a model will fit and how long it will take to train."""

from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.target import count_gpus, find_target
from trickletune.engine.planning.estimate import planner_for
from trickletune.engine.planning.outlook import outlook
from trickletune.engine.planning.planner import Plan, Planner
from trickletune.engine.runs.folder import past_runs
from trickletune.engine.weights.hub import downloaded_models, is_on_disk, use_token
from trickletune.engine.workers.verdicts import checked_plan
from trickletune.ui import markup
from trickletune.ui.estimate.computers import THIS_COMPUTER
from trickletune.ui.estimate.measuring import Measuring
from trickletune.ui.estimate.panel import Estimator, model_choices
from trickletune.ui.estimate.sharing import Sharing
from trickletune.ui.form import Form, Values
from trickletune.ui.navigation import go_to

_ADVANCED = (
    {"seq_len": "Length limit", "rank": "Rank", "targets": "Layers", "train_tokens": "Teach special tokens"},
    {"elevator_blocks": "Elevator's size", "sweeps": "Sweeps", "device": "Device", "processes": "Processes"},
)


class EstimateTab(Estimator):
    """The estimator for the app's own form, with a recommended model, a real measurement and settings files."""

    def __init__(self, form: Form) -> None:
        super().__init__(form, local=True, model_help="Or type any Hugging Face id, or a folder, and press Enter.")
        with gr.Row(equal_height=True):
            self._recommendation = gr.HTML(elem_id="recommendation")
            self._use_recommended = gr.Button("Choose that model", size="sm", scale=0, visible=False)
            self._use = gr.Button("Use this plan", size="sm", scale=0)
        self._recommended = gr.State(None)
        self._all_gpus = gr.Checkbox(
            label="Use all GPUs",
            info="Each takes a share of the work, so it is faster. It does not add up their memory.",
            visible=False,
        )
        self.build_results()
        self._measuring, self._sharing = Measuring(form), Sharing(form)
        with gr.Accordion("Advanced", open=False):
            self._token = gr.Textbox(
                "",
                label="Hugging Face access token",
                info="For gated models. It is kept in memory until the app closes, and never written anywhere.",
                type="password",
            )
            for labels in _ADVANCED:
                with gr.Row():
                    self.controls += [form.add_control(name, label) for name, label in labels.items()]

    def connect(self, tab: gr.Tab) -> None:
        """Connect the handlers. Call this after every tab has added its widgets to the form."""
        self._token.input(use_token, self._token, trigger_mode="always_last", show_progress="hidden")
        typed = [self._token.input, self._token.change]
        self.connect_estimate([tab.select, *typed, self._measuring.connect(), self._sharing.connect()])
        listed = [self.model, self._recommendation, self._use_recommended, self._recommended]
        tab.select(_list_models, outputs=listed, show_progress="hidden")
        processes = self.form["processes"]
        gr.on([tab.select, processes.change], _all_gpus_checkbox, processes, self._all_gpus, show_progress="hidden")  # type: ignore[attr-defined]
        self._all_gpus.input(_process_count, self._all_gpus, processes, show_progress="hidden")
        self._use_recommended.click(lambda name: name, self._recommended, self.model, show_progress="hidden")
        go_to(self._use, "train")
        self._use.click(lambda: THIS_COMPUTER, outputs=self.computer.choice, show_progress="hidden")

    @property
    def inputs(self) -> set[Any]:
        return super().inputs | {self._token}

    def planner(self, values: Values) -> tuple[Planner, list[str]]:
        """Return a planner that guesses the examples' lengths, since tokenising would be too slow for each edit."""
        if values[self._token]:  # the token box's own handler may run after this one
            use_token(values[self._token])
        return planner_for(self.form.settings(values), tokenise=False, target=self.computer.target(values))

    def plan(self, planner: Planner, values: Values) -> Plan:
        return super().plan(planner, values) if self.computer.target(values) else checked_plan(planner)

    def is_on_disk(self, model: str) -> bool:
        return is_on_disk(model)


def _list_models() -> tuple[Any, ...]:
    """Refill the list of models, and recommend the largest that this computer trains comfortably."""
    try:
        target = find_target()
        best, on_disk = outlook(target).recommended if target.rates else None, downloaded_models()
    except (UserError, OSError):  # the estimate shows the same error
        best, on_disk = None, []
    advice = markup.hint(f"Recommended for this computer: {best}, the largest that trains comfortably." if best else "")
    choices = model_choices(on_disk, best, (str(run.model) for run in past_runs() if run.model))
    return gr.Dropdown(choices=choices), advice, gr.Button(visible=bool(best)), best


def _process_count(all_gpus: bool) -> str:
    return str(max(1, count_gpus())) if all_gpus else "1"


def _all_gpus_checkbox(processes: str) -> gr.Checkbox:
    """Show "Use all GPUs" if there are several, ticked if each has a process."""
    count = count_gpus()
    return gr.Checkbox(processes.strip() == str(count), visible=count > 1)
