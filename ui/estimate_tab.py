"""Estimate: will this model fit?"""

import gradio as gr

from engine.errors import UserError
from engine.planning.catalogue import trainable_models
from engine.planning.estimate import estimate
from engine.weights.hub import use_token
from ui import markup
from ui.charts import Figure, chart, memory_figure
from ui.form import Form, Values

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough that a first run takes minutes on any computer


class EstimateTab:
    def __init__(self, form: Form) -> None:
        self._form = form
        with gr.Row():
            model = gr.Dropdown(
                [name for name, _ in trainable_models()],
                value=FIRST_MODEL,
                label="Model",
                info="Smallest first. You can also type any Hugging Face id, or a folder, and press Enter.",
                allow_custom_value=True,
                scale=3,
            )
            method = gr.Radio(
                [("LoRA", "lora"), ("QLoRA", "qlora")],
                value="lora",
                label="Method",
                info="QLoRA needs less memory, and is a little less exact.",
                scale=2,
            )
            self._knobs = [model, method, form.knob("memory_gib", "Memory limit")]
        form.bind("model", model)
        form.bind("method", method)
        self._verdict = gr.HTML(markup.verdict("info", "Working it out..."), elem_id="estimate")
        self._chart = chart("memory-chart")
        with gr.Accordion("Advanced", open=False):
            self._token = gr.Textbox(
                label="Hugging Face access token",
                info="For gated models. It is kept in memory until the app closes, and never written anywhere.",
                type="password",
            )
            labels = {"seq_len": "Length limit", "rank": "Rank", "targets": "Layers", "device": "Device"}
            with gr.Row():
                self._knobs += [form.knob(name, label) for name, label in labels.items()]

    def connect(self, tab: gr.Tab) -> None:
        """Call once every tab has added its choices to the form."""
        signed_in = self._token.change(use_token, self._token, trigger_mode="always_last", show_progress="hidden")
        signed_in.then(self._estimate, self._form.inputs, [self._verdict, self._chart], show_progress="hidden")
        gr.on(
            [tab.select, *(knob.change for knob in self._knobs)],  # type: ignore[attr-defined]
            self._estimate,
            self._form.inputs,
            [self._verdict, self._chart],
            trigger_mode="always_last",
            show_progress="minimal",
            show_progress_on=self._verdict,
        )

    def _estimate(self, values: Values) -> tuple[str, Figure | None]:
        try:
            plan = estimate(self._form.settings(values), tokenise=False)
        except (UserError, OSError) as error:
            return markup.failure(error), None
        verdict = markup.verdict("good" if plan.fits else "bad", plan.verdict, plan.notes)
        return verdict, memory_figure(plan.parts, plan.budget_gib)
