"""Builds the sections below an estimate, which are computed only while they are open."""

from collections.abc import Callable
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.planning.planner import Planner
from trickletune.ui import markup
from trickletune.ui.charts import chart

_NEEDS = "This needs a plan that can fit, and the Hardware tab's speed test."


class Section:
    """An accordion with a table or, if `is_chart`, a chart. `draw` makes that from a planner, or returns None."""

    def __init__(self, title: str, elem_id: str, draw: Callable[[Planner], Any], is_chart: bool) -> None:
        self._draw = draw
        with gr.Accordion(title, open=False) as self._accordion:
            self._view = chart(elem_id) if is_chart else gr.HTML(elem_id=elem_id)
            self._note = gr.HTML()
        self.is_open = gr.State(False)
        self.outputs = [self._view, self._note]

    def connect(self) -> Any:
        """Track whether the section is open, and return the event after which it has been opened."""
        self._accordion.collapse(lambda: False, outputs=self.is_open, show_progress="hidden")
        return self._accordion.expand(lambda: True, outputs=self.is_open, show_progress="hidden").then

    def drawn(self, planner: Planner | None) -> dict[Any, Any]:
        """Return the section's content. Without a planner, the estimate above it says what is wrong."""
        try:
            content = self._draw(planner) if planner else None
        except (UserError, OSError) as error:
            return {self._view: None, self._note: markup.failure(error)}
        return {self._view: content, self._note: "" if content else markup.hint(_NEEDS)}
