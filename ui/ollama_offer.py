"""Offers to unload Ollama's model when it holds memory that training would use."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.ollama_server import ollama_in_the_way, unload_ollama
from trickletune.engine.hardware.target import find_target
from trickletune.ui import markup
from trickletune.ui.events import on_any, repeat_property_updates


class OllamaOffer:
    """A notice and its button, both out of sight unless Ollama is in the way."""

    def __init__(self, elem_id: str) -> None:
        self._notice = gr.HTML(elem_id=elem_id, visible=False)
        self._unload = gr.Button("Unload Ollama's model", visible=False)

    def connect(self, triggers: Sequence[Any]) -> Any:
        """Look at each of these triggers, and return the event after which more memory may be free."""
        shown = [self._notice, self._unload]
        on_any(triggers, self._look, outputs=shown, show_progress="hidden", concurrency_limit=None)
        return self._unload.click(self._free, outputs=shown, show_progress="hidden").then

    def _show(self, notice: str, can_unload: bool = False) -> dict[Any, Any]:
        return {self._notice: gr.HTML(notice, visible=bool(notice)), self._unload: gr.Button(visible=can_unload)}

    def _look(self) -> dict[Any, Any]:
        with suppress(UserError, OSError):  # the tab's own verdict shows the same error
            if found := ollama_in_the_way(find_target()):
                return self._show(markup.verdict("info", found.problem, [found.remedy]), can_unload=True)
        return self._show("")

    @repeat_property_updates
    def _free(self) -> Iterator[dict[Any, Any]]:
        yield self._show(markup.verdict("info", "Asking Ollama to unload its model...") + markup.progress_bar(0, 0))
        try:
            unload_ollama()
        except Exception as error:
            yield self._show(markup.failure(error), can_unload=True)
        else:
            yield self._show(markup.verdict("good", "Ollama has given its memory back."))
