"""Keeps the checkpoint and the adapter's strength alike on Try and Export, so that what is tried is exported."""

from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.runs.result import Result
from trickletune.engine.runs.strength import AS_TRAINED, STRENGTH
from trickletune.ui.frame import Frame
from trickletune.ui.visit import Visit

THE_RESULT = 0
"""In a list, this stands for the run's own result."""
_ONLY_THE_RESULT = [("The run's result", THE_RESULT)]
_STRENGTH_STEP = 0.05


class CheckpointChoice:
    """One choice for each page, which several lists and sliders show.

    A list's value is the number of an update, or `THE_RESULT`.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._lists: list[gr.Dropdown] = []
        self._sliders: list[gr.Slider] = []
        self._listed_for = gr.State("")
        self.strength = gr.Number(AS_TRAINED, visible="hidden")
        """The input for handlers. A slider is none, since its box holds any number while the user types."""

    def add_list(self, **options: Any) -> gr.Dropdown:
        """Create a list that shows the choice."""
        steps = gr.Dropdown(
            _ONLY_THE_RESULT, value=THE_RESULT, label="Checkpoint", filterable=False, interactive=True, **options
        )
        self._lists.append(steps)
        return steps

    def add_slider(self, **options: Any) -> gr.Slider:
        """Create a slider that shows the strength. It is hidden unless the page's run has an adapter."""
        slider = gr.Slider(
            STRENGTH.low,
            STRENGTH.high,
            AS_TRAINED,
            step=_STRENGTH_STEP,
            label="Strength",
            interactive=True,
            visible=False,
            **{"info": "0 turns the adapter off, and 1 is as trained.", **options},
        )
        self._sliders.append(slider)
        return slider

    def connect(self, steps: gr.Dropdown) -> None:
        """Have a choice in one list copied to the others. The browser does that, so no click can overtake it."""
        for other in self._lists:
            if other is not steps:
                steps.select(None, steps, other, js="step => step")

    def connect_slider(self, slider: gr.Slider) -> None:
        """Have the browser copy a slider's value, brought into range, to `strength` and to the other sliders."""
        copies = [self.strength, *(other for other in self._sliders if other is not slider)]
        in_range = f"value => Math.min(Math.max(value, {STRENGTH.low}), {STRENGTH.high})"
        for copy in copies:
            for moved in (slider.input, slider.release):  # keys fire only the first, and the reset button the second
                moved(None, slider, copy, js=in_range)

    def fill_on(self, trigger: Any) -> Any:
        """Have the lists filled at a trigger, and return the event after which they are up to date."""
        inputs = [self._frame.visit, self._listed_for]
        outputs = [self._listed_for, self.strength, *self._lists, *self._sliders]
        return trigger(
            self._fill, inputs, outputs, show_progress="hidden", trigger_mode="multiple", concurrency_limit=None
        )

    def _fill(self, visit: Visit, listed_for: str) -> Any:
        """List the run's checkpoints and choose its result as trained, unless the run is as when the user chose."""
        view = self._frame.view(visit)
        if not (view and view.ending) or view.version == listed_for:
            return gr.skip()
        choices, version, has_adapter = _ONLY_THE_RESULT, view.version, False
        try:
            has_adapter = not view.run.settings.training_method.trains_base_weights
            if tuned_weights := view.run.tuned_weights:
                result = Result(view.run, tuned_weights)
                others = [step for step in reversed(view.run.checkpoints.steps()) if step != result.step]
                choices = [(f"Try and export {result.description}", THE_RESULT)]
                choices += [(f"Try and export update {step:,}", step) for step in others]
        except (UserError, OSError):  # the run's files cannot be read, which the tabs explain
            version = ""
        lists = [gr.Dropdown(choices, value=THE_RESULT) for _ in self._lists]
        sliders = [gr.update(value=AS_TRAINED, visible=has_adapter) for _ in self._sliders]
        return [version, AS_TRAINED, *lists, *sliders]
