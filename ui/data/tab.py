"""Builds the Data tab. Every change takes the same three steps: edit the sources, preview one, and count them all."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import gradio as gr
from trickletune.engine.data.sources import files_of
from trickletune.engine.errors import UserError, explain_os_error
from trickletune.engine.projects.goals import FIRST_GOAL, GOALS, is_sample
from trickletune.engine.settings import Source
from trickletune.ui import markup
from trickletune.ui.charts import chart
from trickletune.ui.data import edits
from trickletune.ui.data.adding import build_data_inputs
from trickletune.ui.data.bubbles import example_html
from trickletune.ui.data.counting import Count, Counter
from trickletune.ui.data.edits import COLUMNS, HEADERS, Edit
from trickletune.ui.form import Values
from trickletune.ui.frame import Frame
from trickletune.ui.navigation import ACTION, next_step, verdict_row
from trickletune.ui.visit import Visit

_PREVIEW_EXAMPLES = 3
_PREVIEW_ROWS = 200
_NO_COLUMN = ("(none)", "")
_SETTINGS_THAT_COUNT = ("system_prompt", "chat_format", "seq_len", "holdout")
"""The settings under Advanced that change what this tab says."""


class DataTab:
    """Holds the list of data sources, and shows how the selected one is understood."""

    def __init__(self, frame: Frame) -> None:
        self._form, self._visit = frame.form, frame.visit
        self._sources = gr.Textbox(_as_text([]), visible=False)
        """The browser holds these, since Gradio forgets a `gr.State` an hour after a break in the connection."""
        self._index, self._counter = gr.State(0), gr.State(Counter())
        frame.form.bind_together("sources", [self._sources], _from_text, lambda sources: [_as_text(sources)])
        with verdict_row():
            self._verdict = gr.HTML(elem_id="data")
            self._use_sample = gr.Button("Use a sample instead", visible=False, **ACTION)
            self._next = next_step("choose a model", "estimate", visible=False)
        self._problem = gr.HTML(elem_id="data-problem")
        self._use_limit = gr.Button(visible=False)
        self._limit = gr.State(None)
        self.goal = gr.Radio(
            [(goal.label, name) for name, goal in GOALS.items()],
            value=FIRST_GOAL,
            label="What do you want to teach?",
            info=GOALS[FIRST_GOAL].expectation,
        )
        with gr.Row():
            with gr.Column(scale=4):
                self._data_inputs = build_data_inputs()
                self._details = gr.HTML(elem_id="data-details")
                self._chart = chart("length-chart")
            with gr.Column(scale=6, visible=False) as self._source_panel:
                self._build_source_panel()

    def _build_source_panel(self) -> None:
        """Create the selected source's controls: its share, its columns, its preview and how its file is read."""
        with gr.Row(equal_height=True):
            self._shown = gr.Dropdown([], label="Showing", filterable=False, interactive=True, scale=4)
            self._share = gr.Textbox(
                "", label="Share, %", placeholder="by size", max_lines=1, min_width=100, visible=False
            )
            self._keep_alone = gr.Button("Use only this", min_width=90, scale=0, visible=False)
            self._remove = gr.Button("Remove", min_width=90, scale=0)
        with gr.Row():
            self._columns = [
                gr.Dropdown([_NO_COLUMN], label=label, filterable=False, interactive=True, min_width=110)
                for label in COLUMNS.values()
            ]
        self._preview = gr.HTML(elem_id="preview", max_height=380)
        with gr.Accordion("How this file is read", open=False), gr.Row():
            self._header = gr.Dropdown(
                list(HEADERS), label="A table's first row", info="Set it if the guess is wrong.", filterable=False
            )
            self._sheet = gr.Textbox("", label="Sheet", info="For a workbook with several.", max_lines=1)
            self._encoding = gr.Textbox("", label="Encoding", info="If letters look wrong: cp1250, say.", max_lines=1)

    def connect(self, tab: gr.Tab, refilled: Any) -> None:
        """Connect the handlers, once the form is complete. After `refilled`, the form may hold other data."""
        form, goal = self._form, self.goal
        for data_input in self._data_inputs:
            edited = self._edit_on(data_input.trigger, edits.adding(data_input.make), data_input.inputs)
            if data_input.clears is not None:
                edited.then(lambda: None, outputs=data_input.clears, show_progress="hidden")
        self._edit_on(goal.input, edits.with_goal, [goal])
        goal.input(_choose_goal, [self._visit, goal, form["rank"]], form["rank"], show_progress="hidden")
        goal.change(lambda name: gr.Radio(info=GOALS[name].expectation), goal, goal, show_progress="hidden")
        self._edit_on(self._use_sample.click, lambda sources, index, name: ([GOALS[name].sample], 0), [goal])
        self._edit_on(self._remove.click, edits.removed, [])
        self._edit_on(self._keep_alone.click, lambda sources, index: ([replace(sources[index], share=None)], 0), [])
        self._edit_on(self._shown.select, lambda sources, _, index: (sources, index), [self._shown])
        self._edit_on(self._share.blur, edits.with_share, [self._share])
        self._edit_on(self._share.submit, edits.with_share, [self._share])
        for dropdown in self._columns:
            self._edit_on(dropdown.select, edits.with_columns(whole=dropdown is self._columns[-1]), self._columns)
        for trigger in (self._header.select, self._sheet.blur, self._encoding.blur):
            self._edit_on(trigger, edits.with_reading, [self._header, self._sheet, self._encoding])
        self._refresh_on(tab.select)
        self._refresh_on(refilled)
        for name in _SETTINGS_THAT_COUNT:
            widget: Any = form[name]
            self._refresh_on(widget.blur if isinstance(widget, gr.Textbox) else widget.input)
        self._refresh_on(self._use_limit.click(str, self._limit, form["seq_len"]).then)

    def _edit_on(self, trigger: Any, edit: Edit, inputs: list[Any]) -> Any:
        """Apply an edit to the sources whenever `trigger` fires, and refresh. A refused edit changes nothing."""

        def apply(held: str, index: int, *values: Any) -> tuple[str, int, str]:
            sources = _from_text(held)
            try:
                sources, index = edit(sources, max(0, min(index, len(sources) - 1)), *values)
            except (UserError, OSError) as error:
                return held, index, markup.failure(error)
            return _as_text(sources), index, ""

        state = [self._sources, self._index]
        edited = trigger(apply, [*state, *inputs], [*state, self._problem], show_progress="hidden")
        self._refresh_on(edited.then)
        return edited

    def _refresh_on(self, trigger: Any) -> None:
        """Preview the selected source whenever `trigger` fires, and then count every source."""
        panel = [self._shown, self._share, self._keep_alone, *self._columns, self._header, self._sheet, self._encoding]
        shown = trigger(
            self._show,
            [self._sources, self._index, self._form["system_prompt"]],
            [self._source_panel, self._next, self._use_sample, *panel, self._preview],
            trigger_mode="always_last",
            show_progress="minimal",
            show_progress_on=self._preview,
        )
        counts = [self._verdict, self._details, self._chart, self._use_limit, self._limit]
        shown.then(
            self._count,
            self._form.inputs | {self._counter},
            counts,
            show_progress="hidden",
            concurrency_limit=None,
            trigger_mode="multiple",
        )

    def _show(self, held: str, index: int, system_prompt: str) -> Any:
        """Return the selected source's controls, filled in, and a preview of its first examples."""
        if not (sources := _from_text(held)):
            shown = {self._source_panel: gr.Column(visible=False), self._next: gr.Button(visible=False)}
            return shown | {self._use_sample: gr.Button(visible=True)}
        index = min(index, len(sources) - 1)  # reusing a past run's settings may have shortened the list
        source = sources[index]
        column_names: dict[str, str] = {}
        chosen: list[str | None] = [None] * len(COLUMNS)
        try:
            # Only a Hub data set's first rows are fetched, since the rest may take minutes.
            first = replace(source, max_rows=min(_PREVIEW_ROWS, source.max_rows or 1)) if source.hub else source
            file = files_of(first, preview=True)[0]
            understood = file.detected_columns()
            mapping, column_names = understood.mapping, understood.columns
            chosen = [mapping.prompt, mapping.context, mapping.response, mapping.whole]
            rows = islice(file.rows(system_prompt.strip() or None), _PREVIEW_ROWS)
            preview = "".join(
                islice((example_html(row.example, row.number) for row in rows if row.example), _PREVIEW_EXAMPLES)
            )
        except UserError as error:
            preview = markup.hint(f"Nothing to show yet. {error}")
        except OSError as error:
            preview = markup.hint(explain_os_error(error))
        has_choice = len(column_names) > 1 or (len(column_names) == 1 and not any(chosen))
        labels = [(_label(each), number) for number, each in enumerate(sources)]
        choices = [_NO_COLUMN, *((name, name) for name in column_names.values())]
        return [
            gr.Column(visible=True),
            gr.Button(visible=True),
            gr.Button(visible=False),
            gr.Dropdown(choices=labels, value=index),
            gr.Textbox(f"{source.share * 100:g}" if source.share else "", visible=len(sources) > 1),
            gr.Button(visible=len(sources) > 1),
            *(
                gr.Dropdown(choices=choices, value=column_names.get(name or "", ""), visible=has_choice)
                for name in chosen
            ),
            next(label for label, header in HEADERS.items() if header is source.header),
            source.sheet or "",
            source.encoding or "",
            preview,
        ]

    def _count(self, values: Values) -> Iterator[Any]:
        """Stream the progress and the result of counting all the data."""
        try:
            counts = values[self._counter].count(self._form.settings(values))
        except UserError as error:
            counts = iter([Count(markup.failure(error))])
        for count in counts:
            if count is None:
                yield gr.skip()
                continue
            button = gr.Button(f"Raise the length limit to {count.better_limit}", visible=bool(count.better_limit))
            yield count.verdict, count.details, count.chart, button, count.better_limit


def _as_text(sources: Iterable[Source]) -> str:
    return json.dumps(list(map(asdict, sources)))


def _from_text(held: str) -> list[Source]:
    return [Source(**fields) for fields in json.loads(held)]


def _label(source: Source) -> str:
    """Return a source's name in the list."""
    if is_sample(source):
        return f"{source.name} (a model-written sample; your own data replaces it)"
    return f"{source.name} ({source.share:.0%})" if source.share else source.name


def _choose_goal(visit: Visit, goal: str, rank: str) -> Any:
    """Store the project's goal, and return that goal's LoRA rank, unless the user has chosen a rank of their own."""
    with suppress(UserError, OSError):  # the project has been deleted, which the line at the top says
        project = visit.require_project()
        follows_goal = rank.strip() in ("", str(GOALS[project.goal].rank))
        project.choose(goal=goal)
        if follows_goal:
            return str(GOALS[goal].rank)
    return gr.skip()
