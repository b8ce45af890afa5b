"""Lets the user reopen, compare, reuse, continue or delete a past run on the Train tab."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.runs.resuming import settings_to_reuse, starting_point
from trickletune.ui import markup
from trickletune.ui.follower import Follower
from trickletune.ui.form import Form


class PastRuns:
    """A list of the runs in the app's folders, and the buttons that act on the chosen one."""

    def __init__(self, form: Form, follower: Follower) -> None:
        self._form, self._follower = form, follower
        with gr.Accordion("Past runs", open=False) as self._section:
            with gr.Row():
                self._chosen = gr.Dropdown([], label="Run", filterable=False, interactive=True)
                self.overlaid = gr.Dropdown([], label="Also draw on the chart", multiselect=True, interactive=True)
            with gr.Row():
                self._open, self._reuse = gr.Button("Open"), gr.Button("Reuse its settings")
                self._continue, self._delete = gr.Button("Start from its result"), gr.Button("Delete...")
            self._message = gr.HTML(elem_id="past-runs")
            with gr.Row(visible=False) as self._confirmation:
                self._confirm, self._cancel = gr.Button("Delete it for good", variant="stop"), gr.Button("Keep it")
        self._to_delete = gr.State("")

    def connect(self, tab: gr.Tab) -> list[Any]:
        """Connect the buttons, and return the events after which the current run may have changed."""
        lists, widgets = [self._chosen, self.overlaid], self._form.widgets
        gr.on([tab.select, self._section.expand], _list, lists, lists, show_progress="hidden")

        def on(button: gr.Button, source: Any, act: Callable[[Run], dict[Any, Any]], outputs: list[Any]) -> Any:
            """Have a button call `act` with the run that `source` names, and show any refusal."""

            def handle(name: str | None) -> dict[Any, Any]:
                try:
                    return {self._message: "", self._confirmation: gr.Row(visible=False)} | act(_find(name))
                except (UserError, OSError) as error:
                    return {self._message: markup.failure(error), self._confirmation: gr.Row(visible=False)}

            return button.click(handle, source, [self._message, self._confirmation, *outputs], show_progress="hidden")

        on(self._reuse, self._chosen, self._fill, widgets)
        on(self._continue, self._chosen, lambda run: self._fill(run, continuing=True), widgets)
        on(self._delete, self._chosen, self._ask_to_delete, [self._to_delete])
        self._cancel.click(lambda: ("", gr.Row(visible=False)), outputs=[self._message, self._confirmation])
        deleted = on(self._confirm, self._to_delete, self._remove, []).then(_list, lists, lists, show_progress="hidden")
        return [on(self._open, self._chosen, self._show, []).then, deleted.then, self.overlaid.change]

    def _show(self, run: Run) -> dict[Any, Any]:
        self._follower.open(run)
        return {}

    def _fill(self, run: Run, continuing: bool = False) -> dict[Any, Any]:
        """Put a run's settings in the form, and if `continuing`, its result as the starting point."""
        settings = settings_to_reuse(run)
        if continuing:
            settings = replace(settings, **starting_point(run))
        what = "It will start from what that run learned, with" if continuing else "The next run has"
        replay = ["If you change the data, that run's examples are mixed in, so that it keeps what they taught."]
        headline = f"{what} the same data and settings. Change any, then click Start."
        message = markup.verdict("good", headline, replay if continuing and settings.replay else [])
        return self._form.values(settings) | {self._message: message}

    def _ask_to_delete(self, run: Run) -> dict[Any, Any]:
        """Ask whether to delete a run, unless that would be refused."""
        run.require_no_dependants("Deleting")
        question = markup.verdict(
            "bad", f"Delete {run.folder.name}?", ["What it learned goes too. This cannot be undone."]
        )
        return {self._message: question, self._confirmation: gr.Row(visible=True), self._to_delete: run.folder.name}

    def _remove(self, run: Run) -> dict[Any, Any]:
        self._follower.delete(run)
        return {self._message: markup.verdict("good", f"{run.folder.name} is deleted.")}


def _find(name: str | None) -> Run:
    """Find a run by its name. A name comes from the page, so it is looked up and never joined to a path."""
    for run in past_runs():
        if run.folder.name == name:
            return run
    raise UserError("No run is chosen. Pick one from the list first.")


def _list(chosen: str | None, overlaid: list[str] | None) -> tuple[gr.Dropdown, gr.Dropdown]:
    """Refill both lists of runs, keeping the choices that still exist."""
    names = [run.folder.name for run in past_runs()]
    return (
        gr.Dropdown(choices=names, value=chosen if chosen in names else next(iter(names), None)),
        gr.Dropdown(choices=names, value=[name for name in overlaid or [] if name in names]),
    )
