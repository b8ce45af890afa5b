"""Keeps the lists of checkpoints on the Try and Export tabs alike, so that what is tried is what is exported."""

from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.runs.result import Result
from trickletune.ui.frame import Frame
from trickletune.ui.visit import Visit

THE_RESULT = 0
"""In a list, this stands for the run's own result."""
_ONLY_THE_RESULT = [("The run's result", THE_RESULT)]


class CheckpointChoice:
    """One choice for each page, which several lists show. Its value is the number of an update, or `THE_RESULT`."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._lists: list[gr.Dropdown] = []
        self._listed_for = gr.State("")

    def add_list(self, **options: Any) -> gr.Dropdown:
        """Create a list that shows the choice."""
        steps = gr.Dropdown(
            _ONLY_THE_RESULT, value=THE_RESULT, label="Checkpoint", filterable=False, interactive=True, **options
        )
        self._lists.append(steps)
        return steps

    def connect(self, steps: gr.Dropdown) -> None:
        """Have a choice in one list copied to the others. The browser does that, so no click can overtake it."""
        for other in self._lists:
            if other is not steps:
                steps.select(None, steps, other, js="step => step")

    def fill_on(self, trigger: Any) -> Any:
        """Have the lists filled at a trigger, and return the event after which they are up to date."""
        inputs, outputs = [self._frame.visit, self._listed_for], [self._listed_for, *self._lists]
        return trigger(
            self._fill, inputs, outputs, show_progress="hidden", trigger_mode="multiple", concurrency_limit=None
        )

    def _fill(self, visit: Visit, listed_for: str) -> Any:
        """List the run's checkpoints and choose its result, unless the run is as it was when the user last chose."""
        view = self._frame.view(visit)
        if not (view and view.ending) or view.version == listed_for:
            return gr.skip()
        choices, version = _ONLY_THE_RESULT, view.version
        try:
            if tuned_weights := view.run.tuned_weights:
                result = Result(view.run, tuned_weights)
                others = [step for step in reversed(view.run.checkpoints.steps()) if step != result.step]
                choices = [(f"Try and export {result.description}", THE_RESULT)]
                choices += [(f"Try and export update {step:,}", step) for step in others]
        except (UserError, OSError):  # the run's files cannot be read, which the tabs explain
            version = ""
        return [version, *(gr.Dropdown(choices, value=THE_RESULT) for _ in self._lists)]
