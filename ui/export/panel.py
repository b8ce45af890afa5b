"""Builds the export panel, with which the user takes the tuned model to other programs."""

import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.export.origin import size_in_words
from trickletune.engine.export.request import OnStatus, Request, plain_name
from trickletune.engine.files import disk_usage
from trickletune.engine.hardware.ollama_server import is_running
from trickletune.engine.places import exports_folder
from trickletune.engine.runs.folder import Run
from trickletune.engine.units import size_text
from trickletune.engine.weights.hub import use_token
from trickletune.engine.weights.names import model_label
from trickletune.ui import markup
from trickletune.ui.events import repeat_property_updates
from trickletune.ui.export.actions import Actions, lm_studio_folder
from trickletune.ui.export.work import BackgroundWork
from trickletune.ui.follower import Follower
from trickletune.ui.run_view import RunView
from trickletune.ui.transfers import OnDemandDownload

_FORMATS = [("GGUF, for Ollama and LM Studio", "gguf"), ("Merged model", "merged"), ("Adapter", "adapter")]
_QUANTS = [("Q8_0 (good)", "q8_0"), ("F16 (exact)", "f16"), ("Q4_0 (small)", "q4_0")]
_FORMAT_HELP = {
    "gguf": "One file that chat programs load.",
    "merged": "The whole model with the tuning in it, for transformers and other tools.",
    "adapter": "The tuning alone, for PEFT to put on top of the base model.",
}
_POLL_S = 0.4
# The progress, and then the report, appear where the buttons were, at the foot of the page, which grows for it.
# The page stays where it is if the user has meanwhile turned to something outside the panel.
_SCROLL_JS = """() => { setTimeout(() => {
    const panel = document.querySelector('#export'), focused = document.activeElement;
    if (focused === document.body || panel.contains(focused)) panel.scrollIntoView({block: 'end'});
}, 800); }"""

Page = dict[Any, Any]


class ExportPanel:
    """The choices of format, name and place, and the buttons that export the current run."""

    def __init__(self, follower: Follower, step: gr.Dropdown) -> None:
        """`step` is the Try tab's list of checkpoints."""
        self._follower, self._step, self._work, self._actions = follower, step, BackgroundWork(), Actions()
        self._exported_version = ""
        """The version of the run from which the last export was made."""
        self._has_ollama = False
        with gr.Accordion("Export it", open=True, visible=False, elem_id="export") as self._section:
            with gr.Row():
                self._format = gr.Radio(_FORMATS, value="gguf", label="Export as", scale=5)
                self._quant = gr.Radio(_QUANTS, value="q8_0", label="Precision", scale=4)
            with gr.Row():
                self._name = gr.Textbox("", label="Name", max_length=200)
                self._parent = gr.Textbox("", label="Save in", placeholder="the app's own folder", max_length=1000)
            self._plan = gr.HTML(elem_id="export-plan")
            with gr.Row():
                self._status = gr.HTML(elem_id="export-status")
                self._cancel = gr.Button("Cancel the export", visible=False, scale=0, min_width=210)
            with gr.Row():
                self._ollama = gr.Button("Add to Ollama", variant="primary", visible=False)
                self._studio = gr.Button("Add to LM Studio", visible=False)
                self._save = gr.Button("Export")
            self._download = OnDemandDownload("Download it as a zip")
            with gr.Accordion("Upload this export to Hugging Face", open=False, visible=False) as self._sharing:
                with gr.Row():
                    self._repository = gr.Textbox("", label="Name on Hugging Face", placeholder="the same name")
                    self._token = gr.Textbox("", label="Token with write access", type="password")
                self._published = gr.HTML(elem_id="published")
                self._private = gr.Checkbox(True, label="Private", info="Untick it to let anyone see all of it.")
                self._upload = gr.Button("Upload")
        self._shown_run = gr.State("")

    def connect(self, tab: gr.Tab) -> None:
        choices = [self._format, self._quant, self._name, self._step, self._parent]
        buttons = [self._ollama, self._studio, self._save, self._cancel, self._upload]
        live = [self._plan, self._quant, self._status, self._download.button, self._sharing, self._published, *buttons]
        options: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": None}
        filled = [self._section, self._format, self._name, self._shown_run]
        tab.select(self._open, self._shown_run, filled, **options).then(self._watch, choices, live, **options)
        changes = [choice.change for choice in choices]  # type: ignore[attr-defined]
        gr.on(changes, self._page, choices, live, trigger_mode="always_last", **options)
        for button, action, parent in (
            (self._save, self._actions.save, None),
            (self._ollama, self._actions.add_to_ollama, None),
            (self._studio, self._actions.save, lm_studio_folder()),
        ):
            button.click(None, js=_SCROLL_JS)
            button.click(partial(self._start, action, parent), choices, live, **options).then(None, js=_SCROLL_JS)
        sharing = [self._repository, self._token, self._private]
        self._upload.click(self._start_upload, [*sharing, *choices], live, **options)
        self._download.connect(self._zip, self._status)
        self._cancel.click(self._work.cancel, queue=False)

    def _exportable(self) -> RunView | None:
        """Return the current run's view if the run has ended and has saved something."""
        view = self._follower.snapshot()
        if not (view and view.ending):
            return None
        try:
            _ = view.run.settings  # the Train and Try tabs explain a run whose files cannot be read
            return view if view.run.adapter or view.run.checkpoints.steps() else None
        except (UserError, OSError):
            return None

    def _run(self) -> Run:
        if not (view := self._exportable()):
            raise UserError("There is nothing to export yet. Let a run finish, or stop it on the Train tab.")
        return view.run

    def _open(self, shown_run: str) -> Page:
        """Show the panel if there is something to export, and fill it in afresh if the run has changed."""
        if not (view := self._exportable()):
            return {self._section: gr.Accordion(visible=False)}
        self._has_ollama = is_running()
        page: Page = {self._section: gr.Accordion(visible=True)}
        if shown_run != view.version:
            formats = _FORMATS[:-1] if view.run.settings.training_method.trains_base_weights else _FORMATS
            page[self._format] = gr.Radio(formats, value="gguf")
            page |= {self._name: _unused_name(view.run), self._shown_run: view.version}
        return page

    def _forget_stale_export(self) -> None:
        """Forget the last export if it is of another run, or if its run has trained since."""
        view = self._follower.snapshot()
        if not self._work.is_busy and (version := view.version if view else "") != self._exported_version:
            self._actions.last, self._work.html, self._exported_version = None, "", version

    def _zip(self) -> Iterator[tuple[str, str]]:
        """Zip the last export, and yield the status and then the zip's address."""
        yield markup.verdict("info", "Making the zip...") + markup.progress_bar(0, 0), ""
        try:
            self._forget_stale_export()
            yield self._work.html, self._download.address_of(self._actions.zip_last())
        except (UserError, OSError) as error:
            yield markup.failure(error), ""

    def _request(self, format: str, quant: str, name: str, step: int | None, parent: str) -> Request:
        """Turn the widgets' values into an export request."""
        folder = Path(os.path.expanduser(parent.strip()))  # noqa: PTH111 (pathlib raises for an unknown ~user)
        if not parent.strip():
            folder = exports_folder()
        elif not folder.is_absolute() or not folder.is_dir():
            raise UserError(f"There is no folder {parent.strip()}. Give a folder's full path, or leave Save in empty.")
        quant_if_any = quant if format == "gguf" else None
        out = folder / plain_name(name)
        return Request(run=self._run().folder, format=format, out=out, quant=quant_if_any, step=step or None)

    def _start(self, action: Callable[[Request, OnStatus], str], parent: Path | None, *choices: Any) -> Iterator[Page]:
        """Start an export and show its progress. `parent` overrides the folder that the user chose."""

        def work(on_status: OnStatus) -> str:
            request = self._request(*choices)
            return action(replace(request, out=parent / request.out.name) if parent else request, on_status)

        self._forget_stale_export()
        self._work.start(work)
        yield from self._watch(*choices)

    def _start_upload(self, name: str, token: str, private: bool, *choices: Any) -> Iterator[Page]:
        if token.strip():
            use_token(token)
        self._forget_stale_export()
        self._work.start(partial(self._actions.upload, name, private))
        yield from self._watch(*choices)

    @repeat_property_updates
    def _watch(self, *choices: Any) -> Iterator[Page]:
        """Keep redrawing the status until the work in progress, if there is any, has ended."""
        yield self._page(*choices)
        while self._work.is_busy:
            yield {self._status: self._work.html}
            time.sleep(_POLL_S)
        yield self._page(*choices)

    def _page(self, format: str, quant: str, name: str, step: int | None, parent: str) -> Page:
        """Draw what the choices would export, and the buttons that apply."""
        self._forget_stale_export()
        busy, is_gguf, last = self._work.is_busy, format == "gguf", self._actions.last
        if last and last[0].step != (step or None):  # it is of another checkpoint than the one that is being tried
            last = None
        has_ollama = is_gguf and not busy and self._has_ollama
        can_zip, published = bool(last and last[0].format == "adapter" and not busy), ""
        try:
            request = self._request(format, quant, name, step, parent)
            published = _what_is_published(self._run()) if last else ""
            size, free = size_in_words(self._run(), format, quant), size_text(disk_usage(request.out)[1])
            plan = markup.hint(f"{_FORMAT_HELP[format]} It takes {size}, in {request.out}, where {free} is free.")
            if is_gguf and not (has_ollama or busy):
                plan += markup.hint("Ollama is not running. Start it and open this tab again, to add the model there.")
        except (UserError, OSError) as error:
            plan = markup.failure(error)
        return {
            self._plan: plan,
            self._quant: gr.Radio(visible=is_gguf),
            self._status: self._work.html,
            self._download.button: gr.Button(visible=can_zip),
            self._published: published,
            self._sharing: gr.Accordion(visible=bool(last)),
            self._ollama: gr.Button(visible=has_ollama),
            self._studio: gr.Button(visible=is_gguf and not busy and lm_studio_folder().parent.is_dir()),
            self._save: gr.Button(visible=not busy, variant="secondary" if has_ollama else "primary"),
            self._cancel: gr.Button(visible=busy),
            self._upload: gr.Button(visible=not busy),
        }


def _what_is_published(run: Run) -> str:
    """Show the user's own words that an upload would carry, in its card and its chat template."""
    summary = Summary.open(run.data_folder)
    system, tools = summary.system_prompt(run.settings), (summary.shared or {}).get("tools")
    quoted = [system] if system else []
    quoted += [f"Tool: {json.dumps(tool['function'], ensure_ascii=False)}" for tool in tools or []]
    if not quoted:
        return markup.hint(
            "The upload holds no system prompt and none of your examples, but the model may repeat those."
        )
    return markup.verdict("info", "The upload shows this system prompt to whoever can see it:", quoted)


def _unused_name(run: Run) -> str:
    """Suggest a name, made of the data's and the model's, that no earlier export has."""
    sources = run.settings.all_sources
    stem = plain_name(
        f"{Path(sources[0].name).stem[:20] if sources else 'tuned'}-{model_label(run.settings.model)[:30]}"
    )
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if not (exports_folder() / name).exists())
