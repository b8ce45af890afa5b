"""Builds the Train tab, which shows either the next run's plan or one run, above the list of the project's runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gradio as gr
from trickletune.engine.data.preview import preview
from trickletune.engine.errors import UserError, error_text
from trickletune.engine.methods import LORA
from trickletune.engine.objective_traits import DPO
from trickletune.engine.objectives.reward_functions import require_functions
from trickletune.engine.projects.project import project_of
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import settings_to_reuse, starting_point
from trickletune.engine.settings import Settings
from trickletune.ui import markup
from trickletune.ui.events import Page
from trickletune.ui.frame import Frame
from trickletune.ui.navigation import open_tab_js
from trickletune.ui.run_view import RunView
from trickletune.ui.scoring.scorings import Scorings
from trickletune.ui.train.next_run import NextRun
from trickletune.ui.train.queue import QueuePanel
from trickletune.ui.train.run_list import RunList
from trickletune.ui.train.shown_run import ShownRun
from trickletune.ui.visit import Visit


class TrainTab:
    """Turns between the plan and a run, and redraws the run from the follower's view of it."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._scorings = frame, Scorings()
        self._next, self._shown = NextRun(frame), ShownRun(frame, self._scorings)
        self._queue, self._list = QueuePanel(frame), RunList(frame, self._scorings)
        self._drawn = gr.Textbox(visible=False)
        """The revision that this page last drew. It is kept in the browser, so a lost reply is simply sent again."""
        self._timer = gr.Timer(1, active=False)

    def connect(self, tab: gr.Tab, next_button: gr.Button, replanned: list[Any]) -> list[Any]:
        """Connect the handlers, and return the events after which the page may mean another run.

        `next_button` is the one that leads here from the step before. Call this once the form is complete.
        """
        frame, shown = self._frame, self._shown
        quiet: dict[str, Any] = {"show_progress": "hidden"}
        live = [self._drawn, self._timer, self._next.section, shown.section, self._list.table, *shown.widgets]

        def refresh_on(trigger: Any, **options: Any) -> Any:
            # Off the queue: it is quick, and a queued call that a reload interrupts makes Gradio print a traceback.
            return trigger(self._refresh, [frame.visit, self._drawn], live, queue=False, **quiet, **options)

        # The tab opens only once it shows the plan, so that an earlier run's verdict is never taken for the new one's.
        planned = next_button.click(Visit.plan_next_run, frame.visit, queue=False, **quiet)
        refresh_on(planned.then).then(None, js=open_tab_js("train"))
        turned = [
            shown.new_run.click(Visit.plan_next_run, frame.visit, queue=False, **quiet).then,
            self._next.connect(tab, replanned),
            self._queue.connect(tab),
            *self._list.connect(),
        ]
        for button, settings_from, goes_to in (
            (shown.reuse, settings_to_reuse, "train"),
            (shown.build_on, _from_its_result, "train"),
            (shown.refine, _refining_it, "data"),
            (shown.converse, _on_its_model, "data"),
        ):
            filled = button.click(self._filling(settings_from), frame.visit, frame.form.widgets, **quiet)
            filled.success(None, js=open_tab_js(goes_to))
            turned.append(filled.then)
        turned += shown.connect(turned)
        refresh_on(self._timer.tick)
        for trigger in (tab.select, frame.runs_changed.change, *turned):
            refresh_on(trigger, trigger_mode="always_last")
        return turned

    def _filling(self, settings_from: Callable[[Run], Settings]) -> Callable[[Visit], Page]:
        """Return the handler that plans the next run with settings that are made from the shown run."""

        def fill(visit: Visit) -> Page:
            try:
                settings = settings_from(visit.require_run())
                require_functions(settings)  # which the page has no way to give
            except (UserError, OSError) as error:
                raise gr.Error(markup.text(error_text(error)), print_exception=False) from error
            visit.plan_next_run()
            return self._frame.form.values(settings, leaving=["computer"])

        return fill

    def _refresh(self, visit: Visit, drawn: str) -> Page:
        """Show the plan or the run, whose charts and buttons are redrawn only if they have changed since `drawn`."""
        view = self._frame.view(visit)
        if view is None:
            visit.is_planning = True
        view = None if visit.is_planning else view
        if view and self._is_time_to_score(visit, view):
            self._scorings.score_if_new(view)
        job = self._scorings.job_of(view) if view else None
        # This is asked first, so that the last drawing has the finished scorecard.
        is_scoring = bool((job and job.is_busy) or (view and view.is_scored_by_queue))
        card = self._scorings.card_of(view) if view else None
        revision = f"{view.revision}/{card and card.made}/{is_scoring}" if view else ""
        is_live = bool(view and not view.ending) or is_scoring or self._list.has_run_in_progress(visit)
        page: Page = {
            self._next.section: gr.Column(visible=view is None),
            self._shown.section: gr.Column(visible=view is not None),
            self._timer: gr.Timer(active=is_live),
            self._list.table: self._list.draw(visit, view.run if view else None),
            self._drawn: revision,
        }
        return page | self._shown.draw(view, card, whole=drawn != revision) if view else page

    def _is_time_to_score(self, visit: Visit, view: RunView) -> bool:
        """Return whether the memory is free, and the run is in view or has just ended."""
        follower = self._frame.follower
        has_just_ended = bool(follower.last_ending and follower.last_ending[1].folder == view.run.folder)
        return (visit.tab == "train" or has_just_ended) and not (follower.is_training or view.would_be_queued)


def _from_its_result(run: Run) -> Settings:
    """Return a run's own settings, with what it learned as the starting point."""
    return replace(settings_to_reuse(run), **starting_point(run))


def _refining_it(run: Run) -> Settings:
    """Return settings for DPO from a run's result, with those of its project's sources that can hold preferences."""
    given, sources = settings_to_reuse(run), project_of(run).settings.sources
    kept = [source for source in sources if source.corrections or preview(source, reads="pairs").rows]
    fresh = Settings(
        model=given.model,
        method=given.method if run.adapter else LORA.name,
        objective=DPO.name,
        sources=[replace(source, share=None) for source in kept],
        rank=given.rank,
        system_prompt=given.system_prompt,
        **{name: getattr(given, name) for name in ("device", "memory_gib", "processes", "dtype", "quantize_head")},
    )
    return replace(fresh, **starting_point(run))


def _on_its_model(run: Run) -> Settings:
    """Return fresh settings without data, with a run's trained model as the base. Only the computer's carry over."""
    given = run.settings_as_given
    return Settings(**starting_point(run), device=given.device, memory_gib=given.memory_gib, processes=given.processes)
