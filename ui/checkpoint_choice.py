"""The one list of checkpoints on the Try tab. What is tried there is what is exported."""

from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.runs.result import Result
from trickletune.ui.follower import Follower

THE_RESULT = 0
"""In the list, this stands for the run's own result."""


class CheckpointChoice:
    """A list whose value is the number of an update, or `THE_RESULT`."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self.step = gr.Dropdown(
            [("The run's result", THE_RESULT)],
            value=THE_RESULT,
            label="Checkpoint",
            container=False,
            filterable=False,
            interactive=True,
        )
        self._listed_for = gr.State("")

    def connect(self, tab: gr.Tab) -> Any:
        """Have the list filled when the tab opens, and return the event after which it is up to date."""
        outputs = [self.step, self._listed_for]
        return tab.select(self._fill, self._listed_for, outputs, show_progress="hidden", trigger_mode="multiple")

    def _fill(self, listed_for: str) -> Any:
        """List the run's checkpoints and choose its result, unless the run is as it was when the user last chose."""
        view = self._follower.snapshot()
        if not (view and view.ending) or view.version == listed_for:
            return gr.skip()
        choices = [("The run's result", THE_RESULT)]
        try:
            if tuned_weights := view.run.tuned_weights:
                result = Result(view.run, tuned_weights)
                others = [step for step in reversed(view.run.checkpoints.steps()) if step != result.step]
                choices = [(f"Try and export {result.description}", THE_RESULT)]
                choices += [(f"Try and export update {step:,}", step) for step in others]
        except (UserError, OSError):  # the run's files cannot be read, which the tab explains
            return gr.Dropdown(choices, value=THE_RESULT), ""
        return gr.Dropdown(choices, value=THE_RESULT), view.version
