"""Builds the Try tab, which shows what has changed by putting the base model and the tuned one side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.ui import markup
from trickletune.ui.checkpoint_choice import CheckpointChoice
from trickletune.ui.events import Page
from trickletune.ui.frame import Frame
from trickletune.ui.navigation import ACTION, go_to, next_step, verdict_row
from trickletune.ui.trying import views
from trickletune.ui.trying.generations import Generations
from trickletune.ui.trying.trial import Trial
from trickletune.ui.visit import Visit

_REDRAW_S = 1  # each drawing takes processor time from the model
# The handlers only start work or draw it, which is quick. They run one at a time, so no drawing overtakes a later one.
_IN_ORDER: dict[str, Any] = {"show_progress": "hidden", "concurrency_id": "try", "concurrency_limit": 1}


@dataclass
class _Shown:
    """What one page's Try tab shows. The trials themselves are not in a `gr.State`, which copies its content."""

    key: tuple[str, int] | None = None
    """The version of the run and the chosen checkpoint, or None if nothing can be tried."""
    problem: str = views.NOTHING_TO_TRY
    """The verdict for when nothing can be tried."""


class TryTab:
    """Shows both models' answers to held-out prompts, and a chat with both."""

    def __init__(self, frame: Frame, checkpoint: CheckpointChoice) -> None:
        self._frame, self._checkpoint = frame, checkpoint
        self._generations = Generations(lambda: frame.follower.is_training)
        self._trials: dict[tuple[str, int] | None, Trial] = {}
        with verdict_row():
            self._status = gr.HTML(elem_id="try-status")
            self._skip = gr.Button("Skip", visible=False, **ACTION)
            self._compare = gr.Button("Compare them", visible=False, **ACTION)
            self._back = go_to(gr.Button("Go to the Train tab", variant="primary", visible=False, **ACTION), "train")
            self._next = next_step("export it", "export", visible=False)
        with gr.Column(visible=False) as self._body:
            with gr.Row(equal_height=True, elem_classes="snug"):
                self._prompt = gr.Textbox(
                    "", label="Ask both", placeholder="Ask both models something", container=False, scale=4
                )
                self._send = gr.Button("Send")
                self._clear = gr.Button("New chat")
                self._step = checkpoint.add_list(container=False, scale=3)
            self._chat = gr.HTML(elem_id="chat")
            self._held_out = gr.HTML(elem_id="held-out")
        self._timer = gr.Timer(_REDRAW_S, active=False)
        self._shown = gr.State(_Shown())

    def connect(self, tab: gr.Tab) -> None:
        buttons = [self._skip, self._compare, self._back, self._next, self._send]
        drawn = [self._status, self._body, self._prompt, self._chat, self._held_out, self._timer, *buttons]
        chosen, typed = [self._frame.visit, self._step, self._shown], [self._shown, self._prompt]
        each_time: dict[str, Any] = _IN_ORDER | {"trigger_mode": "multiple"}
        self._checkpoint.connect(self._step)
        self._checkpoint.fill_on(tab.select).then(self._open, chosen, drawn, **each_time)
        self._checkpoint.fill_on(self._frame.runs_changed.change).then(self._reopen, chosen, drawn, **each_time)
        self._step.select(self._open, chosen, drawn, **each_time)
        self._timer.tick(self._redraw, typed, drawn, **_IN_ORDER)
        gr.on([self._send.click, self._prompt.submit], self._ask, typed, drawn, trigger_mode="always_last", **_IN_ORDER)
        actions = {self._skip: Trial.skip, self._compare: Trial.compare, self._clear: Trial.clear_chat}
        for button, action in actions.items():
            button.click(partial(self._act, action), self._shown, drawn, **_IN_ORDER)

    def _open(self, visit: Visit, step: int, shown: _Shown) -> Page:
        """Turn to the chosen checkpoint of the page's run, and start its comparison unless that was skipped."""
        earlier = self._trials.get(shown.key)
        shown.key, shown.problem = None, views.NOTHING_TO_TRY
        try:
            view = self._frame.view(visit)
            if view and view.ending and view.run.tuned_weights:
                shown.key = view.version, step
                trial = self._trials.setdefault(shown.key, Trial(self._generations, view.run, step or None))
                trial.notice = ""
                if not trial.is_skipped:
                    trial.compare()
        except (UserError, OSError) as error:
            shown.problem = markup.failure(error)
        if earlier and earlier is not self._trials.get(shown.key):
            earlier.put_aside()
        return self._draw(shown)

    def _reopen(self, visit: Visit, step: int, shown: _Shown) -> Any:
        """Catch up with a run that has started or ended. Behind another tab, no model is opened for that."""
        return self._open(visit, step, shown) if visit.tab == "try" else gr.skip()

    def _act(self, action: Callable[[Trial], None], shown: _Shown) -> Page:
        if trial := self._trials.get(shown.key):
            action(trial)
        return self._draw(shown)

    def _ask(self, shown: _Shown, question: str) -> Page:
        trial = self._trials.get(shown.key)
        if trial is None or self._frame.follower.is_training:  # the question stays in its box
            return self._draw(shown)
        if question.strip():
            trial.ask(question)
            return self._draw(shown) | {self._prompt: ""}
        if not trial.chat:  # otherwise this is the second half of a double click
            trial.notice = markup.verdict("info", "Type something to ask first.")
        return self._draw(shown)

    def _redraw(self, shown: _Shown, typed: str) -> Page:
        """Draw the work's progress. A question that has failed goes back into its box, if that is empty."""
        trial = self._trials.get(shown.key)
        question = trial.take_back_question() if trial and not typed else None
        return self._draw(shown) | ({self._prompt: question} if question else {})

    def _draw(self, shown: _Shown) -> Page:
        trial, training = self._trials.get(shown.key), self._frame.follower.run_in_progress()
        is_working = bool(trial and trial.pending)  # asked first, so that the last drawing is of the finished work
        if training:
            status = views.training_verdict(training)
        else:
            status = views.trial_verdict(trial, self._generations.first()) if trial else shown.problem
        is_compared = bool(trial and trial.comparison and trial.comparison.is_complete)
        return {
            self._status: status,
            self._skip: gr.Button(visible=is_working and not training),
            self._compare: gr.Button(visible=bool(trial) and not (is_working or is_compared or training)),
            self._back: gr.Button(visible=not trial),
            self._next: gr.Button(visible=bool(trial)),
            self._body: gr.Column(visible=bool(trial)),
            self._send: gr.Button(interactive=not training),
            self._chat: views.chat_html(trial) if trial else "",
            self._held_out: views.comparison_html(trial) if trial else "",
            self._timer: gr.Timer(_REDRAW_S, active=is_working),
        }
