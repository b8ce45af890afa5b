"""Builds the choice of who writes the questions. It starts at the best writer at hand, so nothing has to be typed."""

import json
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.inference.questions.writers import Writer, writer_named
from trickletune.ui.events import Page
from trickletune.ui.form import Values

_ANOTHER_SERVER = "another server"


class WriterChoice:
    """None of these widgets is part of the form, so a key is never saved."""

    def __init__(self) -> None:
        with gr.Accordion("Choose another writer", open=False, elem_id="writer-choice") as self.section:
            self._list = gr.Dropdown([], label="Writer", filterable=False, interactive=True)
            with gr.Row(visible=False) as self._server_row:
                self._address = gr.Textbox(
                    "", label="Server's address", placeholder="http://localhost:8080/v1", max_lines=1
                )
                self._model = gr.Textbox("", label="Its model's name", max_lines=1)
                self._key = gr.Textbox("", label="Its key, if any", placeholder="never stored", type="password")
        self.inputs = {self._list, self._address, self._model, self._key}
        self.widgets: list[Any] = [self._list, self._server_row]
        """The outputs of a handler that returns `draw`."""
        self.changes = [self._list.select, self._address.change, self._model.change, self._key.change]

    def chosen(self, values: Values, at_hand: list[Writer]) -> Writer:
        """Return the writer that the page means. One that is no longer at hand gives way to the best that is."""
        if values[self._list] != _ANOTHER_SERVER:
            return next((writer for writer in at_hand if _key_of(writer) == values[self._list]), at_hand[0])
        address, model = values[self._address].strip(), values[self._model].strip()
        if not (address and model):
            raise UserError("Give the server's address and the name of one of its models, below.")
        return writer_named(None, address, model, values[self._key])

    def draw(self, values: Values, at_hand: list[Writer]) -> Page:
        choices = [(f"The best at hand: {at_hand[0].label}", ""), *((each.label, _key_of(each)) for each in at_hand)]
        choices.append(("An OpenAI-compatible server", _ANOTHER_SERVER))
        is_listed = values[self._list] in (key for _, key in choices)
        return {
            self._list: gr.Dropdown(choices) if is_listed else gr.Dropdown(choices, value=""),
            self._server_row: gr.Row(visible=values[self._list] == _ANOTHER_SERVER),
        }


def _key_of(writer: Writer) -> str:
    return json.dumps([writer.model, writer.server and writer.server.address])
