"""Asks for the model's new folder on the Train tab, when a run's model is no longer where it was."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.runs.fingerprint import missing_model_folder
from trickletune.ui import markup
from trickletune.ui.frame import Frame
from trickletune.ui.run_view import RunView
from trickletune.ui.visit import Visit


class MovedModel:
    """A box for the model's new folder, which is hidden while the model is where the run expects it."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        with gr.Column(visible=False) as self._section:
            self._problem = gr.HTML(elem_id="moved-model")
            with gr.Row(equal_height=True):
                self._folder = gr.Textbox(
                    "", label="The model's new folder", placeholder="Its full path", container=False, scale=5
                )
                self._use = gr.Button("Use this folder", variant="primary")
        self.widgets = [self._section, self._problem]

    def connect(self, answer: gr.HTML) -> Any:
        """Have the outcome shown in `answer`, and return the event after which the run must be redrawn."""
        triggers = [self._use.click, self._folder.submit]
        return gr.on(triggers, self._relocate, [self._frame.visit, self._folder], answer, show_progress="hidden")

    def draw(self, view: RunView) -> dict[Any, Any]:
        """Show the box if the run has ended and its model is missing, and hide it otherwise."""
        missing = None
        if view.ending:
            with suppress(UserError, OSError):  # the run's own files are unreadable, which is another matter
                missing = missing_model_folder(view.run)
        remedy = "The run is safe. Connect the model's drive, or type the folder that the model has been moved to."
        problem = markup.verdict("bad", f"The run's model is no longer in {missing}", [remedy]) if missing else ""
        return {self._section: gr.Column(visible=bool(missing)), self._problem: problem}

    def _relocate(self, visit: Visit, typed: str) -> Iterator[str]:
        """Verify the typed folder against the model's recorded checksums, and point the run at it."""
        folder = Path(os.path.expanduser(typed.strip().strip('"')))  # noqa: PTH111 (pathlib raises for an unknown ~user)
        if not folder.is_absolute():
            yield markup.verdict("bad", "Type the full path of the folder that holds the model's config.json.")
            return
        yield markup.waiting("Checking that it is the same model")
        try:
            self._frame.follower.relocate_model(visit.require_run(), folder)
        except Exception as error:
            yield markup.failure(error)
        else:
            yield markup.verdict("good", f"It is the same model. The run now finds it in {folder}")
