"""Shows what the next run would train, for how long, and the button that starts it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gradio as gr
from trickletune.engine.api.queueing import idle_target
from trickletune.engine.errors import UserError
from trickletune.engine.planning.estimate import planner_for
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.starting_point import starting_notes
from trickletune.engine.projects.project import projects_locked
from trickletune.engine.projects.summaries import data_label
from trickletune.engine.settings import Settings
from trickletune.engine.weights.names import model_label
from trickletune.engine.workers.verdicts import checked_plan
from trickletune.ui import markup
from trickletune.ui.advanced.changes import changed_by_user, changes_text
from trickletune.ui.data.objective import way_text
from trickletune.ui.events import clear_when_tab_opens, on_any
from trickletune.ui.form import Values
from trickletune.ui.frame import Frame
from trickletune.ui.methods import METHOD_TEXTS
from trickletune.ui.navigation import ACTION, go_to, verdict_row
from trickletune.ui.news import ASK_TO_NOTIFY_JS
from trickletune.ui.ollama_offer import OllamaOffer
from trickletune.ui.remembering import save_choices
from trickletune.ui.train.arithmetic import FasterArithmetic
from trickletune.ui.train.presets import PRESETS, has_own_length, timed_choices
from trickletune.ui.train.queue import what_comes_first
from trickletune.ui.train.search import SearchChoice
from trickletune.ui.visit import Visit

_START, _QUEUE = "Start training", "Add to queue"
_CHANGE_IT = "Change it on the Estimate tab."
_PRESET_HELP = "Each is scaled to your data."
_PRESET_IS_REPLACED = "A length that you set under Advanced replaces these."


class NextRun:
    """The Train tab as it is before a run starts."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        with gr.Column(elem_id="next-run") as self.section:
            with verdict_row():
                self._plan = gr.HTML(markup.verdict("info", "Working it out..."), elem_id="plan")
                self._start = gr.Button(_START, variant="primary", **ACTION)
                self._add_data = go_to(gr.Button("Add data", variant="primary", visible=False, **ACTION), "data")
            self._refusal = gr.HTML(elem_id="refusal")
            clear_when_tab_opens(self._refusal)
            self._ollama = OllamaOffer("train-ollama")
            with gr.Row():
                choices = [(label, name) for name, label in PRESETS.items()]
                self._preset = gr.Radio(choices, value="balanced", label="How long?", info=_PRESET_HELP, scale=3)
                frame.form.bind("preset", self._preset)
                frame.form.add_control("stop_by", "Stop by", placeholder="no limit")
            with gr.Row():
                self._search = SearchChoice(frame.form)
                self._arithmetic = FasterArithmetic(frame.form)
                frame.form.add_control("keep_usable", "Keep the computer usable")

    def connect(self, tab: gr.Tab, replanned: list[Any]) -> Any:
        """Connect the handlers, and return the event after which a run may have started."""
        frame = self._frame
        inputs = frame.form.inputs | {frame.visit}
        on_any(
            [self._ollama.connect([tab.select]), frame.runs_changed.change, *replanned, *frame.form.changes],
            self._describe,
            inputs,
            [self._plan, self._preset, self._start, self._add_data, self._arithmetic.box],
            trigger_mode="always_last",
            show_progress="minimal",
            show_progress_on=self._plan,
        )
        self._arithmetic.connect()
        self._search.connect()
        gr.on(frame.form.changes, None, outputs=self._refusal, js="() => ''")
        self._start.click(None, js=ASK_TO_NOTIFY_JS)
        return self._start.click(self._begin, inputs, self._refusal, show_progress="hidden").then

    def _begin(self, values: Values) -> Iterator[str]:
        """Start or queue a run with the page's choices, in the page's project, and end by yielding any refusal."""
        frame, visit = self._frame, values[self._frame.visit]
        if not visit.is_planning:  # the second half of a double click
            yield ""
            return
        try:
            with projects_locked():
                settings = frame.form.settings(values)
                save_choices(visit, settings)  # now, or a late save would turn the tab back to the plan
            if visit.is_out_of_date:
                raise UserError("This project has just been changed elsewhere. Check the plan, and click Start again.")
            if frame.follower.must_queue:
                yield markup.waiting("Making the run's own copy of your examples")
            visit.show_run(frame.follower.start(visit.require_project(), settings))
        except Exception as error:
            yield markup.failure(error)
        else:
            yield ""

    def _describe(self, values: Values) -> Any:
        """Say what Start would train and whether it fits, and time each preset."""
        if values[self._frame.visit].tab != "train":
            return gr.skip()
        must_queue = self._frame.follower.must_queue
        page: dict[Any, Any] = {
            self._start: gr.Button(_QUEUE if must_queue else _START, visible=True),
            self._add_data: gr.Button(visible=False),
            self._preset: gr.Radio([(label, name) for name, label in PRESETS.items()], info=_PRESET_HELP),
        }
        try:
            chosen = self._frame.form.settings(values)
            if not chosen.all_sources:
                page |= {self._start: gr.Button(visible=False), self._add_data: gr.Button(visible=True)}
                return page | {self._plan: markup.verdict("info", "This project has no data to learn from yet.")}
            target = idle_target(chosen) if must_queue else None
            planner, _ = planner_for(replace(chosen, computer=None), tokenise=False, target=target)
            plan = checked_plan(planner)
            page[self._plan] = self._verdict(values[self._frame.visit], chosen, plan, must_queue)
            page[self._arithmetic.box] = self._arithmetic.shown(planner, plan)
        except (UserError, OSError) as error:
            page[self._arithmetic.box] = self._arithmetic.shown_without_a_plan(values)
            return page | {self._plan: markup.failure(error)}

        def plan_with(preset: str) -> Plan:
            return replace(planner, settings=replace(planner.settings, preset=preset)).plan()

        if has_own_length(chosen):
            page[self._preset] = gr.Radio([(label, name) for name, label in PRESETS.items()], info=_PRESET_IS_REPLACED)
        else:
            page[self._preset] = gr.Radio(timed_choices(PRESETS, plan_with), info=_PRESET_HELP)
        return page

    def _verdict(self, visit: Visit, chosen: Settings, plan: Plan, must_queue: bool) -> str:
        """Say what the run would train on this computer, or what stands in its way."""
        project = visit.require_project()
        method = METHOD_TEXTS[plan.settings.method].label
        what = f"{model_label(chosen.model)} on {data_label(chosen.all_sources)} ({method})"
        elsewhere = (
            [f"It trains on this computer. The Estimate tab's figures are for {chosen.computer}."]
            if chosen.computer
            else []
        )
        if plan.obstacle or not plan.fits:
            if plan.obstacle_is_in_rewards:
                return markup.verdict("bad", plan.verdict, ["Rewards are chosen on the Data tab, under How it learns."])
            is_set_here = plan.fits and chosen.search_minutes  # and then the verdict says what to change
            return markup.verdict("bad", plan.verdict, elsewhere + ([] if is_set_here else [_CHANGE_IT]))
        details = [plan.verdict, *elsewhere, *filter(None, [way_text(chosen)]), *starting_notes(chosen)]
        if changes := changed_by_user(chosen, project.goal):
            details.append(f"You have changed: {changes_text(changes)}.")
        if must_queue:
            first = what_comes_first(self._frame.follower.run_in_progress())
            return markup.verdict("info", f"Ready to queue: {what}.", [first, *details])
        return markup.verdict("info", f"Ready to train: {what}.", details)
