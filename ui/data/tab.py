"""Builds the Data tab. Every change takes the same three steps: edit the sources, preview one, and count them all."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import gradio as gr
from trickletune.engine.data.sources import files_of
from trickletune.engine.errors import UserError, explain_os_error
from trickletune.engine.settings import Source
from trickletune.ui import markup
from trickletune.ui.charts import chart
from trickletune.ui.data.adding import DataInput, build_data_inputs
from trickletune.ui.data.bubbles import example_html
from trickletune.ui.data.counting import Count, Counter
from trickletune.ui.data.goals import FIRST_GOAL, GOALS, is_sample
from trickletune.ui.form import Form, Values

_PREVIEW_EXAMPLES = 3
_PREVIEW_ROWS = 200
_COLUMNS = {
    "prompt_column": "Question",
    "context_column": "Extra context",
    "response_column": "Answer",
    "text_column": "Or text / chat",
}
_NO_COLUMN = ("(none)", "")
_HEADERS = {"Work it out": None, "Column names": True, "An example": False}

Edit = Callable[..., tuple[list[Source], int]]
"""An edit takes the sources, the selected one's index and some widgets' values. It returns new sources and an index."""


class DataTab:
    """Holds the list of data sources, and shows how the selected one is understood."""

    def __init__(self, form: Form) -> None:
        self._form, self._counter = form, Counter()
        self._sources = gr.State([GOALS[FIRST_GOAL].sample])
        self._index = gr.State(0)
        form.bind("sources", self._sources)
        self._goal = gr.Radio(
            list(GOALS), value=FIRST_GOAL, label="What do you want to teach?", info=GOALS[FIRST_GOAL].expectation
        )
        self._problem = gr.HTML(elem_id="data-problem")
        self._verdict = gr.HTML(elem_id="data")
        self._use_limit = gr.Button(visible=False)
        self._limit = gr.State(None)
        with gr.Row():
            with gr.Column(scale=4):
                self._data_inputs = build_data_inputs()
                self._chart = chart("length-chart")
                self._details = gr.HTML(elem_id="data-details")
            with gr.Column(scale=6):
                self._build_source_panel()

    def _build_source_panel(self) -> None:
        """Create the selected source's controls: its share, its columns, its preview and how its file is read."""
        with gr.Row(equal_height=True):
            self._shown = gr.Dropdown([], label="Showing", filterable=False, interactive=True, scale=4)
            self._share = gr.Textbox(
                "", label="Share, %", placeholder="by size", max_lines=1, min_width=100, visible=False
            )
            self._remove = gr.Button("Remove", min_width=90, scale=0, visible=False)
        with gr.Row():
            self._columns = [
                gr.Dropdown([_NO_COLUMN], label=label, filterable=False, interactive=True, min_width=110)
                for label in _COLUMNS.values()
            ]
        self._preview = gr.HTML(elem_id="preview", max_height=380)
        with gr.Accordion("Advanced", open=False):
            self._system = self._form.add_control("system_prompt", "System prompt", placeholder="none")
            with gr.Row():
                self._header = gr.Dropdown(
                    list(_HEADERS), label="A table's first row", info="Set it if the guess is wrong.", filterable=False
                )
                self._sheet = gr.Textbox("", label="Sheet", info="For a workbook with several.", max_lines=1)
                self._encoding = gr.Textbox(
                    "", label="Encoding", info="If letters look wrong: cp1250, say.", max_lines=1
                )

    def connect(self, tab: gr.Tab) -> None:
        """Connect the handlers. Call this after every tab has added its widgets to the form."""
        form = self._form
        for data_input in self._data_inputs:
            edited = self._edit_on(data_input.trigger, _adding(data_input), data_input.inputs)
            if data_input.clears is not None:
                edited.then(lambda: None, outputs=data_input.clears, show_progress="hidden")
        self._edit_on(self._goal.input, _with_goal, [self._goal])
        self._goal.input(_goal_settings, self._goal, [self._goal, form["rank"]], show_progress="hidden")
        self._edit_on(self._remove.click, _removed, [self._goal])
        self._edit_on(self._shown.select, lambda sources, _, index: (sources, index), [self._shown])
        self._edit_on(self._share.blur, _with_share, [self._share])
        self._edit_on(self._share.submit, _with_share, [self._share])
        for dropdown in self._columns:
            self._edit_on(dropdown.select, _with_columns(whole=dropdown is self._columns[-1]), self._columns)
        for trigger in (self._header.select, self._sheet.blur, self._encoding.blur):
            self._edit_on(trigger, _with_reading, [self._header, self._sheet, self._encoding])
        for trigger in (tab.select, self._system.blur):  # type: ignore[attr-defined]
            self._refresh_on(trigger)
        self._refresh_on(self._use_limit.click(str, self._limit, form["seq_len"]).then)

    def _edit_on(self, trigger: Any, edit: Edit, inputs: list[Any]) -> Any:
        """Apply an edit to the sources whenever `trigger` fires, and refresh. A refused edit changes nothing."""

        def apply(sources: list[Source], index: int, *values: Any) -> tuple[list[Source], int, str]:
            try:
                return *edit(sources, min(index, len(sources) - 1), *values), ""
            except (UserError, OSError) as error:
                return sources, index, markup.failure(error)

        state = [self._sources, self._index]
        edited = trigger(apply, [*state, *inputs], [*state, self._problem], show_progress="hidden")
        self._refresh_on(edited.then)
        return edited

    def _refresh_on(self, trigger: Any) -> None:
        """Preview the selected source whenever `trigger` fires, and then count every source."""
        panel = [self._shown, self._share, self._remove, *self._columns, self._header, self._sheet, self._encoding]
        shown = trigger(
            self._show,
            [self._sources, self._index, self._system],
            [*panel, self._preview],
            show_progress="minimal",
            show_progress_on=self._preview,
        )
        counts = [self._verdict, self._details, self._chart, self._use_limit, self._limit]
        shown.then(
            self._count,
            self._form.inputs,
            counts,
            show_progress="hidden",
            concurrency_limit=None,
            trigger_mode="multiple",
        )

    def _show(self, sources: list[Source], index: int, system_prompt: str) -> list[Any]:
        """Return the selected source's controls, filled in, and a preview of its first examples."""
        index = min(index, len(sources) - 1)  # reusing a past run's settings may have shortened the list
        source = sources[index]
        column_names: dict[str, str] = {}
        chosen: list[str | None] = [None] * len(_COLUMNS)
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
            gr.Dropdown(choices=labels, value=index),
            gr.Textbox(f"{source.share * 100:g}" if source.share else "", visible=len(sources) > 1),
            gr.Button(visible=not is_sample(source)),
            *(
                gr.Dropdown(choices=choices, value=column_names.get(name or "", ""), visible=has_choice)
                for name in chosen
            ),
            next(label for label, header in _HEADERS.items() if header is source.header),
            source.sheet or "",
            source.encoding or "",
            preview,
        ]

    def _count(self, values: Values) -> Iterator[Any]:
        """Stream the progress and the result of counting all the data."""
        try:
            counts = self._counter.count(self._form.settings(values))
        except UserError as error:
            counts = iter([Count(markup.failure(error))])
        for count in counts:
            if count is None:
                yield gr.skip()
                return
            button = gr.Button(f"Raise the length limit to {count.better_limit}", visible=bool(count.better_limit))
            yield count.verdict, count.details, count.chart, button, count.better_limit


def _label(source: Source) -> str:
    """Return a source's name in the list."""
    if is_sample(source):
        return f"{source.name} (a model-written sample; your own data replaces it)"
    return f"{source.name} ({source.share:.0%})" if source.share else source.name


def _goal_settings(name: str) -> tuple[Any, str]:
    """Return a goal's expectation, as the help below the goals, and its LoRA rank."""
    goal = GOALS[name]
    return gr.Radio(info=goal.expectation), str(goal.rank)


def _with_goal(sources: list[Source], index: int, name: str) -> tuple[list[Source], int]:
    """Switch to the goal's sample, unless the user has added data of their own."""
    return ([GOALS[name].sample], 0) if is_sample(sources[0]) else (sources, index)


def _adding(data_input: DataInput) -> Edit:
    """Return the edit that adds an input's sources. They replace the sample, and any source of the same name."""

    def add(sources: list[Source], index: int, *values: Any) -> tuple[list[Source], int]:
        new = data_input.make(*values)
        # The same name again is a corrected version, not more data.
        replaced = {(source.name, source.config, source.split) for source in new}
        kept = [old for old in sources if not is_sample(old) and (old.name, old.config, old.split) not in replaced]
        for old in sources:
            if old not in kept and not is_sample(old):
                gr.Info(markup.text(f"This replaces the earlier {old.name}. To use both, rename one."))
        return ([*kept, *new], len(kept)) if new else (sources, index)

    return add


def _removed(sources: list[Source], index: int, goal: str) -> tuple[list[Source], int]:
    """Remove the selected source. If it was the last, the goal's sample comes back."""
    return [*sources[:index], *sources[index + 1 :]] or [GOALS[goal].sample], 0


def _changed(sources: list[Source], index: int, **changes: Any) -> tuple[list[Source], int]:
    """Change some fields of the selected source."""
    return [replace(source, **changes) if number == index else source for number, source in enumerate(sources)], index


def _with_share(sources: list[Source], index: int, typed: str) -> tuple[list[Source], int]:
    """Set the selected source's share from a typed percentage."""
    try:
        return _changed(sources, index, share=float(typed.strip(" %")) / 100 if typed.strip() else None)
    except (ValueError, UserError):
        raise UserError(f"A share is a number from 0.1 to 100, not {typed!r}. Leave it empty to go by size.") from None


def _with_columns(whole: bool) -> Edit:
    """Return the edit that applies the column lists to the selected source.

    A source has either a column of whole texts or question and answer columns. `whole` says which kind the user just
    chose, and the other kind is cleared.
    """

    def edit(sources: list[Source], index: int, *names: str) -> tuple[list[Source], int]:
        chosen = {key: name or None for key, name in zip(_COLUMNS, names, strict=True)}
        return _changed(sources, index, **{k: v if (k == "text_column") == whole else None for k, v in chosen.items()})

    return edit


def _with_reading(
    sources: list[Source], index: int, header: str, sheet: str, encoding: str
) -> tuple[list[Source], int]:
    """Set how the selected source's file is read: its header row, sheet and encoding."""
    reading = {"header": _HEADERS[header], "sheet": sheet.strip() or None, "encoding": encoding.strip() or None}
    if all(getattr(sources[index], name) == value for name, value in reading.items()):
        return sources, index
    return _changed(sources, index, **reading, **dict.fromkeys(_COLUMNS))  # the columns may be other ones now
