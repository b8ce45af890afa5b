"""Builds the chat's options, and reads them into `Choices`."""

from typing import Any

import gradio as gr
from trickletune.engine.generation.options import Sampling
from trickletune.engine.inference.turns import ChatOptions
from trickletune.ui.checkpoint_choice import CheckpointChoice
from trickletune.ui.events import Page
from trickletune.ui.trying.chat import Choices

_DEFAULT = ChatOptions()


class Controls:
    """One checkbox in view, and the rest in a section that starts closed."""

    def __init__(self, checkpoint: CheckpointChoice) -> None:
        self._checkpoint = checkpoint
        self._both = gr.Checkbox(False, label="Show the original model's reply too", container=False)
        with gr.Accordion("Chat options", open=False, elem_id="chat-options"):
            with gr.Row():
                self._step = checkpoint.add_list(info="Export and Use it on a file use it too.")
                self._strength = checkpoint.add_slider(
                    info="0 turns the adapter off, and 1 is as trained. Export and Use it on a file use it too."
                )
            with gr.Row():
                self._temperature = gr.Slider(
                    0, 2, 0, step=0.05, label="Temperature", info="0 takes the likeliest words. Higher is more varied."
                )
                self._top_p = gr.Slider(
                    0.05, 1, 1, step=0.05, label="Top-p", info="Lower leaves out unlikely words, above temperature 0."
                )
                self._longest = gr.Slider(
                    16, 4096, _DEFAULT.max_new_tokens, step=16, label="Longest reply", info="In tokens: parts of words."
                )
            self._system = gr.Textbox(
                "", label="System prompt", info="Instructions that the model reads before the chat.", max_lines=8
            )
            self._remembers = gr.Checkbox(
                True, label="Remember earlier messages", info="A model that sorts into categories does better without."
            )
        self.own = [self._both, self._temperature, self._top_p, self._longest, self._system, self._remembers]
        """The widgets that `show` sets. The checkpoint and the strength are shared with Export."""
        self.inputs = {*self.own, self._step, checkpoint.strength}

    def connect(self) -> None:
        self._checkpoint.connect(self._step)
        self._checkpoint.connect_slider(self._strength)

    def read(self, values: dict[Any, Any]) -> Choices:
        """Return the choices in a handler's inputs."""
        options = ChatOptions(
            system=values[self._system] or "",
            step=values[self._step] or None,
            strength=values[self._checkpoint.strength],
            max_new_tokens=int(values[self._longest] or _DEFAULT.max_new_tokens),
            sampling=Sampling(temperature=values[self._temperature] or 0, top_p=values[self._top_p]),
        )
        return Choices(options, values[self._both], values[self._remembers])

    def show(self, choices: Choices) -> Page:
        options = choices.options
        return {
            self._both: choices.both,
            self._temperature: options.sampling.temperature or 0,
            self._top_p: options.sampling.top_p or 1,
            self._longest: options.max_new_tokens,
            self._system: options.system or "",
            self._remembers: choices.remembers,
        }
