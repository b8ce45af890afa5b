"""Builds the table of all the shown source's examples, with search, paging and a way to leave one out."""

from dataclasses import dataclass
from typing import Any

import gradio as gr
from trickletune.engine.data.adapting import tools_as_text
from trickletune.engine.data.examples import Example
from trickletune.engine.data.preview import Entry, browse
from trickletune.engine.objective_traits import OBJECTIVES, Reads
from trickletune.engine.settings import Source
from trickletune.ui import markup
from trickletune.ui.clickable import clickable
from trickletune.ui.data import corrections, edits
from trickletune.ui.data.editing import EditState, SourceList
from trickletune.ui.visit import Visit

_MAX_CHARACTERS = 240


@dataclass
class Place:
    """Where one page is in the table. It lives in a `gr.State`, and handlers change it in place."""

    is_open: bool = False
    page: int = 0
    listing: object = None
    """The source and the search that the page number counts in."""


class ExampleTable:
    """An accordion that reads nothing while it is closed."""

    def __init__(self, sources: SourceList) -> None:
        self._sources = sources
        with gr.Accordion("All examples", open=False, visible=False) as self.section:
            self._query = gr.Textbox(
                "",
                label="Search the examples",
                placeholder="Search the examples",
                max_lines=1,
                container=False,
                elem_id="example-search",
            )
            self._pages = clickable("example-pages")
            self._table = clickable("all-examples", markup.waiting("Reading the examples"))
        self.place = gr.State(Place())
        self.outdated = gr.State(0)
        """A handler gives this a new value to have the table drawn again."""

    def connect(self, system_prompt: Any, objective: Any) -> None:
        def note_opening(is_open: bool) -> Any:
            return lambda place: setattr(place, "is_open", is_open)

        def turn(place: Place, clicked: gr.EventData) -> None:
            place.page = max(0, int(clicked.key))

        def draw(
            place: Place, state: EditState, visit: Visit, held: str, revision: int, query: str, prompt: str, way: str
        ) -> tuple[str, str]:
            sources, index = state.current(visit, held, revision)
            reads = OBJECTIVES[way].reads
            return (
                draw_page(place, sources, index, query.strip(), prompt.strip() or None, reads) if sources else ("", "")
            )

        quiet: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "always_last"}
        opened = self.section.expand(note_opening(True), self.place, **quiet)
        self.section.collapse(note_opening(False), self.place, **quiet)
        turned = self._pages.click(turn, self.place, **quiet)
        for trigger in (opened.then, turned.then, self._query.change, self.outdated.change):
            trigger(
                draw,
                [self.place, *self._sources.inputs, self._query, system_prompt, objective],
                [self._pages, self._table],
                trigger_mode="always_last",
                concurrency_id="browse",
                show_progress="minimal",
                show_progress_on=self._pages,
            )
        self._sources.edit_on(self._table.click, corrections.after_click, sent=["action", "key"])


def draw_page(
    place: Place, sources: list[Source], index: int, query: str, prompt: str | None, reads: Reads = "examples"
) -> tuple[str, str]:
    """Return the line that turns the pages, and the table of the current one."""
    source = sources[index]
    if place.listing != (listing := (index, source.name, query)):
        place.listing, place.page = listing, 0
    try:
        found = browse(source, prompt, query, place.page, reads)
        if place.page and not found.entries:  # an edit has shortened the list
            place.page, found = 0, browse(source, prompt, query, reads=reads)
    except Exception as error:
        return "", markup.failure(error)
    if not found.entries:
        return markup.offer(f"No example of {source.name} has those words."), ""
    buttons = [markup.Button("Next page", "turn", str(place.page + 1))] if found.has_more else []
    buttons += [markup.Button("Previous page", "turn", str(place.page - 1))] if place.page else []
    span = f"{found.first:,} to {found.first + len(found.entries) - 1:,}"
    line = f"{source.name}: {'matches' if query else 'examples'} {span}{'' if found.has_more else ', the last'}."
    rows = [_row(index, source, entry) for entry in found.entries]
    return markup.offer(line, buttons), markup.listing(["Row", "It is given", "It learns"], rows)


def _row(index: int, source: Source, entry: Entry) -> markup.Listed:
    """Describe one example, or say why its row is not one."""
    name = f"{entry.number:,}" if entry.file in ("", source.name) else f"{entry.number:,} of {entry.file}"
    given, learned = _sides(entry.example) if entry.example else ("", "")
    if entry.is_left_out:
        mark, actions = "left out", {"put-back": "Put back"}
    elif not entry.example or (entry.problem and not entry.is_held_out):
        mark, actions, learned = "skipped", {}, f"Nothing: {entry.problem}."
    elif source.corrections:
        mark, actions = "", {corrections.REMOVE: "Remove"}
    else:
        mark, actions = "tested on" if entry.is_held_out else "", {"leave-out": "Leave this out"}
    learned = _shortened(learned)
    if entry.example and entry.rejected and (source.corrections or "rejected" in entry.example):
        learned += f" (preferred to: {_shortened(entry.rejected)})"
    elif entry.example and entry.example.get("label") is False and not entry.problem:
        learned = f"To avoid: {learned}"
    return markup.Listed(edits.key_for(index, source, entry.id), name, [_shortened(given), learned], actions, mark=mark)


def _sides(example: Example) -> tuple[str, str]:
    """Return what the model is given in an example, and what the model learns to say."""
    if "text" in example:
        return "", example["text"]
    turns = [turn for turn in tools_as_text(example["messages"], None) if turn["role"] != "system"]
    learned = [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    given = " / ".join(turn["content"] for turn in turns if turn not in learned)
    return given, " / ".join(turn["content"] for turn in learned)


def _shortened(words: str) -> str:
    return words if len(words) <= _MAX_CHARACTERS else f"{words[:_MAX_CHARACTERS]}..."
