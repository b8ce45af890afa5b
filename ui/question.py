"""Asks the user to confirm or to name something. The buttons and the question always come and go together."""

from collections.abc import Callable
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.ui import markup
from trickletune.ui.events import Page, clear_when_tab_opens

Act = Callable[[str], str]
"""Does what was asked about, given the text in the box, and returns the outcome as HTML."""


class Question:
    """A message and, while that is a question, its buttons and perhaps a box for a name.

    A question that the user walked away from is gone when they come back to its tab.
    """

    def __init__(self, elem_id: str) -> None:
        self._message = gr.HTML(elem_id=elem_id)
        with gr.Row(visible=False, equal_height=True) as self._buttons:
            self._text = gr.Textbox("", label="New name", container=False, max_lines=1, scale=3)
            self._confirm, self._cancel = gr.Button(scale=1), gr.Button("Cancel", scale=1)
        self._act = gr.State(None)
        self.widgets = [self._message, self._buttons, self._text, self._confirm, self._act]
        """The outputs of any handler that returns `tell` or an `ask`."""
        clear_when_tab_opens(self._message, hiding=[self._buttons])

    def connect(self) -> Any:
        """Connect the buttons, and return the event after which the user's answer has been acted on."""
        self._cancel.click(lambda: self.tell(""), outputs=self.widgets, show_progress="hidden")
        triggers = [self._confirm.click, self._text.submit]
        return gr.on(triggers, self._answer, [self._act, self._text], self.widgets, show_progress="hidden").then

    def tell(self, html: str) -> Page:
        """Show a message in place of any question."""
        return {self._message: html, self._buttons: gr.Row(visible=False), self._act: None}

    def ask_to_delete(self, name: str, consequences: Callable[[], list[str]], delete: Callable[[], None]) -> Page:
        """Ask whether to delete something. A yes counts only while the consequences are those that were shown."""
        shown = consequences()
        question = markup.verdict("bad", f"Delete {name}?", shown)

        def act(_: str) -> str:
            if consequences() != shown:
                raise UserError(f"{name} has changed since you were asked, so nothing was deleted. Click Delete again.")
            delete()
            return markup.verdict("good", f"{name} is deleted.")

        return self._ask(question, gr.Textbox(visible=False), gr.Button("Delete it for good", variant="stop"), act)

    def ask_to_rename(self, name: str, act: Act) -> Page:
        question = markup.verdict("info", f"What should {name} be called?")
        return self._ask(question, gr.Textbox(name, visible=True), gr.Button("Rename it", variant="primary"), act)

    def _ask(self, question: str, text: gr.Textbox, confirm: gr.Button, act: Act) -> Page:
        asked = {self._message: question, self._buttons: gr.Row(visible=True), self._act: act}
        return asked | {self._text: text, self._confirm: confirm}

    def _answer(self, act: Act | None, text: str) -> Any:
        """Do what was asked about. After a refusal the question is over, and the message says what to do."""
        if act is None:  # the second half of a double click
            return gr.skip()
        try:
            return self.tell(act(text))
        except (UserError, OSError) as error:
            return self.tell(markup.failure(error))
