"""Changes a project's list of data sources, as the Data tab's controls ask."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.projects.goals import GOALS, is_sample
from trickletune.engine.settings import Source
from trickletune.ui import markup

COLUMNS = {
    "prompt_column": "Question",
    "context_column": "Extra context",
    "response_column": "Answer",
    "text_column": "Or text / chat",
}
HEADERS = {"Work it out": None, "Column names": True, "An example": False}

Edited = tuple[list[Source], int]
Edit = Callable[..., Edited]
"""An edit takes the sources, the selected one's index and some widgets' values. It returns new sources and an index."""


def with_goal(sources: list[Source], index: int, goal: str) -> Edited:
    """Switch to the goal's sample, if a sample is what the project has."""
    return ([GOALS[goal].sample], 0) if sources and all(map(is_sample, sources)) else (sources, index)


def adding(make: Callable[..., list[Source]]) -> Edit:
    """Return the edit that adds what `make` returns. That replaces the sample, and any source of the same name."""

    def add(sources: list[Source], index: int, *values: Any) -> Edited:
        new = make(*values)
        # The same name again is a corrected version, not more data.
        replaced = {(source.name, source.config, source.split) for source in new}
        kept = [old for old in sources if not is_sample(old) and (old.name, old.config, old.split) not in replaced]
        for old in sources:
            if old not in kept and not is_sample(old):
                gr.Info(markup.text(f"This replaces the earlier {old.name}. To use both, rename one."))
        return ([*kept, *new], len(kept)) if new else (sources, index)

    return add


def removed(sources: list[Source], index: int) -> Edited:
    """Remove the selected source."""
    return [*sources[:index], *sources[index + 1 :]], 0


def with_share(sources: list[Source], index: int, typed: str) -> Edited:
    """Set the selected source's share from a typed percentage."""
    try:
        return _changed(sources, index, share=float(typed.strip(" %")) / 100 if typed.strip() else None)
    except (ValueError, UserError):
        raise UserError(f"A share is a number from 0.1 to 100, not {typed!r}. Leave it empty to go by size.") from None


def with_columns(whole: bool) -> Edit:
    """Return the edit that applies the column lists to the selected source.

    A source has either a column of whole texts or question and answer columns. `whole` says which kind the user just
    chose, and the other kind is cleared.
    """

    def edit(sources: list[Source], index: int, *names: str) -> Edited:
        chosen = {key: name or None for key, name in zip(COLUMNS, names, strict=True)}
        return _changed(sources, index, **{k: v if (k == "text_column") == whole else None for k, v in chosen.items()})

    return edit


def with_reading(sources: list[Source], index: int, header: str, sheet: str, encoding: str) -> Edited:
    """Set how the selected source's file is read: its header row, sheet and encoding."""
    reading = {"header": HEADERS[header], "sheet": sheet.strip() or None, "encoding": encoding.strip() or None}
    if not sources or all(getattr(sources[index], name) == value for name, value in reading.items()):
        return sources, index
    return _changed(sources, index, **reading, **dict.fromkeys(COLUMNS))  # the columns may be other ones now


def _changed(sources: list[Source], index: int, **changes: Any) -> Edited:
    """Change some fields of the selected source."""
    return [replace(source, **changes) if number == index else source for number, source in enumerate(sources)], index
