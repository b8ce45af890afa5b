"""Builds the Try tab, which shows what has changed by putting the base model and the tuned one side by side."""

import contextlib
import traceback
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import gradio as gr
from trickletune.engine.app_files import read_cache_file
from trickletune.engine.data.examples import Message
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.files import write_json
from trickletune.engine.inference.tasks import Comparison, compare, converse
from trickletune.engine.runs.examples import examples_to_show
from trickletune.engine.runs.fingerprint import require_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_before_use, restore_examples
from trickletune.engine.runs.result import result_of
from trickletune.engine.tasks import stream_task
from trickletune.engine.units import duration_text
from trickletune.ui import markup
from trickletune.ui.checkpoint_choice import CheckpointChoice
from trickletune.ui.events import repeat_property_updates
from trickletune.ui.export.panel import ExportPanel
from trickletune.ui.follower import Follower
from trickletune.ui.navigation import go_to

_REPLY_TOKENS = 256

Turn = list[str]
"""A question, the base model's answer and the tuned model's."""


class TryTab:
    """Shows both models' answers to held-out prompts, a chat with both, and the export panel."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._work = object()
        """A token for the generation in progress, which ends when the token is replaced."""
        self._started: set[str] = set()
        """Comparisons that were started. One that was skipped does not start again."""
        with gr.Row(elem_classes="in-view"):
            self._status = gr.HTML(elem_id="try-status")
            self._skip = gr.Button("Skip", visible=False, scale=0, min_width=90)
        self._back = go_to(gr.Button("Go to the Train tab", variant="primary", visible=False), "train")
        with gr.Column(visible=False) as self._body:
            self._checkpoint = CheckpointChoice(follower)
            self._held_out = gr.HTML(elem_id="held-out")
            self._chat = gr.HTML(elem_id="chat")
            with gr.Row(equal_height=True):
                self._prompt = gr.Textbox(
                    "", label="Ask both", placeholder="Ask both models something", container=False, scale=6
                )
                self._send = gr.Button("Send", variant="primary", min_width=90)
                self._clear = gr.Button("New chat", min_width=90)
        self._export = ExportPanel(follower, self._checkpoint.step)
        self._turns = gr.State([])
        self._chat_model = gr.State(None)
        """Identifies the tuned model that the chat so far was held with."""

    def connect(self, tab: gr.Tab) -> None:
        shared = [self._status, self._skip]
        options: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": None}
        opened = [*shared, self._back, self._body, self._held_out]
        chat = [self._chat, self._turns, self._prompt]
        step = self._checkpoint.step
        each_time: dict[str, Any] = options | {"trigger_mode": "multiple"}
        for entered in (self._checkpoint.connect(tab).then, step.select):
            cleared = entered(
                self._clear_stale_chat, [step, self._chat_model], [self._chat_model, *chat[:2]], **each_time
            )
            # This streams, so as a listener of the tab it would hold up the export panel's listener.
            cleared.then(self._open, step, opened, **each_time)
        sent = [self._send.click, self._prompt.submit]  # during a reply, the question waits in its box
        gr.on(sent, self._ask, [step, *chat[1:]], [*shared, *chat], trigger_mode="always_last", **options)
        self._skip.click(self._cancel, outputs=shared, queue=False)
        self._clear.click(lambda: (*self._cancel(), "", []), outputs=[*shared, *chat[:2]], queue=False)
        self._export.connect(tab)

    def _cancel(self) -> tuple[str, gr.Button]:
        """End the generation in progress, and return the cleared status and Skip button."""
        self._work = object()
        return "", gr.Button(visible=False)

    def _idle(self, status: str = "") -> dict[Any, Any]:
        """Return the outputs for when nothing is being generated."""
        return {self._status: status, self._skip: gr.Button(visible=False)}

    def _tuned_weights(self, step: int) -> tuple[Path, Path]:
        """Return the run's folder, and that of the chosen checkpoint or result. Neither is verified yet."""
        view = self._follower.snapshot()
        if view and not view.ending:
            raise UserError(
                "Training is using the memory. Come back when it has finished, or stop it on the Train tab."
            )
        if view is None or (tuned_weights := view.run.tuned_weights) is None:
            raise UserError("There is nothing to try yet. Train a model first, or open a past run on the Train tab.")
        return view.run.folder, view.run.checkpoints.folder(step) if step else tuned_weights

    def _clear_stale_chat(self, step: int, chat_model: str | None) -> Any:
        """Clear the chat if the tuned model is another one, so that one model's replies never pass for another's."""
        try:
            run, tuned_weights = self._tuned_weights(step)
            current = f"{run}/{_version(tuned_weights)}"
        except (UserError, OSError):
            return gr.skip()
        return gr.skip() if current == chat_model else (current, "", [])

    def _generate(
        self, doing: str, task: Generator[Comparison | None, None, None]
    ) -> Iterator[tuple[dict[Any, Any], Comparison | None]]:
        """Yield the status and what the task has published. The last status is empty. Skip raises `Stopped`."""
        work = self._work = object()
        try:
            with contextlib.closing(task) as stream:
                for published in stream:
                    if self._work is not work or self._follower.is_training:  # a new run needs the device
                        raise Stopped
                    left = published.seconds_left if published else 0
                    words = f"{doing} At most {duration_text(left)} more." if left else "Opening the model..."
                    status = markup.verdict("info", words) + markup.progress_bar(0, 0)
                    yield {self._status: status, self._skip: gr.Button(visible=True)}, published
        except RuntimeError as fault:
            traceback.print_exception(fault)
            raise UserError(
                "The model ended unexpectedly, perhaps for lack of memory. Close other programs, and ask again."
            ) from fault
        yield self._idle(), None

    @repeat_property_updates
    def _open(self, step: int) -> Iterator[dict[Any, Any]]:
        """Show both models' answers to a few of the run's prompts, from `answers.json` or else by generating them."""
        try:
            run, _ = self._tuned_weights(step)
        except UserError as error:
            empty = {self._body: gr.Column(visible=False), self._back: gr.Button(visible=True)}
            yield empty | {self._status: markup.verdict("info", str(error))}
            return
        shown = {self._body: gr.Column(visible=True)}
        yield shown | {self._status: "", self._held_out: "", self._back: gr.Button(visible=False)}
        key = ""
        try:
            require_model(Run(run))
            tuned_weights, notes = _verified(Run(run), step)
            if note := restore_examples(Run(run)):  # only these prompts need the tokens
                notes.append(note)
            _, are_held_out = examples_to_show(Run(run), TokenStore(Run(run).data_folder))
            which = "it never saw in training" if are_held_out else "it was taught"
            path, key = run / "answers.json", _version(tuned_weights)
            known = read_cache_file(path, dict[str, list[Turn]]) or {}
            if key not in known and key not in self._started:
                self._started.add(key)
                rows: list[Turn] = []
                doing = f"Answering questions that {which}."
                for status, published in self._generate(doing, stream_task(compare, run, tuned_weights)):
                    rows = published.rows if published else rows
                    yield status | {self._held_out: _side_by_side(rows)}
                    if not status[self._status]:
                        known[key] = rows
                        write_json(path, known)
            if key in known:
                headline = markup.verdict("good", f"Before and after: how it starts to answer what {which}.", notes)
                yield {self._status: headline, self._held_out: _side_by_side(known[key])}
        except Stopped:
            yield self._idle()
        except (UserError, OSError) as error:
            self._started.discard(key)
            yield self._idle(markup.failure(error))

    @repeat_property_updates
    def _ask(self, step: int, turns: list[Turn], prompt: str) -> Iterator[dict[Any, Any]]:
        """Stream both models' replies. Each model sees its own earlier replies, and not the other's."""

        def history(side: int) -> list[Message]:
            """Return the conversation as one model saw it. `side` is that model's index in a turn."""
            exchanges = [(("user", turn[0]), ("assistant", turn[side])) for turn in turns if turn[side]]
            pairs = [*(pair for exchange in exchanges for pair in exchange), ("user", prompt)]
            return [{"role": role, "content": content} for role, content in pairs]

        if not prompt.strip():  # after a reply, this is the second half of a double click
            yield self._idle("" if turns else markup.verdict("info", "Type something to ask first."))
            return
        try:
            run, _ = self._tuned_weights(step)
            turn = [prompt, "", ""]
            yield {self._prompt: "", self._chat: _side_by_side([*turns, turn])}
            tuned_weights, _ = _verified(Run(run), step)
            replies = stream_task(converse, run, tuned_weights, history(1), history(2), _REPLY_TOKENS)
            for status, published in self._generate("Replying.", replies):
                turn = published.rows[0] if published else turn
                yield status | {self._chat: _side_by_side([*turns, turn]), self._turns: [*turns, turn]}
        except Stopped:
            yield self._idle()
        except (UserError, OSError) as error:
            restored = {self._prompt: prompt, self._chat: _side_by_side(turns), self._turns: turns}
            yield restored | self._idle(markup.failure(error))


def _verified(run: Run, step: int) -> tuple[Path, list[str]]:
    """Return the folder that chat and export would use for this choice, and a note on each repair that it needed."""
    notes = check_before_use(run, result=not step)
    return result_of(run, step or None).tuned_weights, notes


def _version(tuned_weights: Path) -> str:
    """Return a key that changes whenever the folder is written anew."""
    return f"{tuned_weights.name}/{tuned_weights.stat().st_mtime_ns}"


def _side_by_side(turns: list[Turn]) -> str:
    """Draw each question above the two models' answers."""
    return "".join(
        f'<div class="pair"><div class="bubble asked">{markup.text(question[-1500:])}</div>'
        f'<div class="bubble base"><small>Before (base model)</small>{markup.text(base)}</div>'
        f'<div class="bubble learned"><small>After (tuned)</small>{markup.text(tuned)}</div></div>'
        for question, base, tuned in turns
    )
