"""The box "Faster arithmetic", which shows and sets whether the number format under Advanced comes to int8."""

from dataclasses import replace

import gradio as gr
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.workload import int8_copy_bytes
from trickletune.engine.units import size_text
from trickletune.ui.form import Form, Values

_ABOUT = "Multiplies in 8-bit whole numbers, once a check on your examples shows that it learns the same."
_LEAST_NOTABLE_GAIN = 1.05


class FasterArithmetic:
    """The box holds no choice of its own. A click sets the number format, and the next plan says what to show."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self.box = gr.Checkbox(False, label="Faster arithmetic", info=_ABOUT, elem_id="faster-arithmetic")

    def connect(self) -> None:
        self.box.input(None, self.box, self._form["dtype"], js="ticked => ticked ? 'int8' : 'auto'")

    def shown(self, planner: Planner, plan: Plan) -> gr.Checkbox:
        """Return the box for this plan, with what it would gain and cost, or with why it cannot be ticked."""
        if plan.settings.training_method.trains_base_weights:
            return gr.Checkbox(False, interactive=False, info="It needs the method LoRA or QLoRA.")
        if plan.settings.objective_traits.generates:
            return gr.Checkbox(False, interactive=False, info="Learning from rewards does not have it.")
        if not planner.target.traits.has_integer_products:
            return gr.Checkbox(False, interactive=False, info=f"{planner.target.name} does not have it.")
        cost = f"It needs {size_text(int8_copy_bytes(planner.shape))} of disk space for a copy of the model."
        info = " ".join(filter(None, [_ABOUT, _gain_text(planner), cost]))
        return gr.Checkbox(plan.settings.dtype == "int8", interactive=True, info=info)

    def shown_without_a_plan(self, values: Values) -> gr.Checkbox:
        """Return the box when the settings are refused. It may be the cause, so it can always be unticked."""
        return gr.Checkbox(values[self._form["dtype"]] == "int8", interactive=True, info=_ABOUT)


def _gain_text(planner: Planner) -> str:
    if not (planner.target.rates and planner.target.rates.int8_gain):
        return ""
    exact, integer = (
        replace(planner, settings=replace(planner.settings, dtype=dtype)).plan().tokens_per_s
        for dtype in ("auto", "int8")
    )
    if not (exact and integer):
        return ""
    gain = integer / exact
    return f"About {gain:.1f} times as fast here." if gain >= _LEAST_NOTABLE_GAIN else "It is no faster here."
