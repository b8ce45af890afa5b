"""Shows the queue on the Train tab, with the buttons that reorder and pause it, and says when a run will start."""

from contextlib import suppress
from typing import Any

import gradio as gr
from trickletune.engine.api import queueing
from trickletune.engine.errors import UserError
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.project import project_of
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import QueueFile, read_queue, stored_queue
from trickletune.ui import markup
from trickletune.ui.clickable import clickable
from trickletune.ui.events import clear_when_tab_opens, on_any
from trickletune.ui.frame import Frame
from trickletune.ui.visit import address_of

_HEADINGS = ("Run", "Place", "Project", "State", "Data", "Model")
_GOING = (
    "These train one after another, even with the app closed. Pausing the run that is training pauses the queue too. "
    "Stopping it starts the next."
)
_PAUSED = "The queue is paused, so no further run starts."


class QueuePanel:
    """The queue of every project's runs. It takes up no room while no run waits."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._table = clickable("queue")
        self._answer = gr.HTML(elem_id="queue-answer")
        clear_when_tab_opens(self._answer)

    def connect(self, tab: gr.Tab) -> Any:
        """Connect the handlers, and return the event after which a run may have left the queue, or been deleted."""
        quiet: dict[str, Any] = {"show_progress": "hidden"}
        clicked = self._table.click(_act, None, self._answer, trigger_mode="multiple", **quiet)
        triggers = [tab.select, self._frame.runs_changed.change, clicked.then]
        on_any(triggers, _draw, None, self._table, trigger_mode="always_last", **quiet)
        return clicked.then


def _draw() -> str:
    try:
        queue = stored_queue()
    except (UserError, OSError) as error:
        return markup.verdict("bad", str(error), ["The runs that were queued are safe. Open each, and click Resume."])
    if not queue.at("waiting", "paused"):
        return ""
    if queue.paused:
        about = markup.offer(_PAUSED, [markup.Button("Carry on with the queue", "resume")], is_main=True)
    else:
        about = markup.offer(_GOING, [markup.Button("Start no more for now", "pause")])
    rows = [_row(queue, each) for each in queueing.queued_runs(queue)]
    return markup.heading("The queue") + about + markup.listing(_HEADINGS, rows)


def _row(queue: QueueFile, queued: queueing.QueuedRun) -> markup.Listed:
    run, place, actions = Run(queued.folder), queued.place, {}
    if place and place > 1:
        actions["earlier"] = "Earlier"
    if place and place < len(queue.at("waiting")):
        actions["later"] = "Later"
    if place or queued.state == "paused":
        actions["remove"] = "Remove"
    cells = [str(place or ""), queued.project, queued.state, queued.data, queued.model]
    address = address_of(project_of(run), "train", run) if queued.project else ""
    return markup.Listed(str(run.folder), queued.name, cells, actions, address)


def _act(clicked: gr.EventData) -> str:
    """Do what a button asks for, and return what there is to say about it."""
    try:
        if clicked.action in ("pause", "resume"):
            (queueing.pause_queue if clicked.action == "pause" else queueing.resume_queue)()
            return ""
        queue = stored_queue()
        folder = next((entry.folder for entry in queue.entries if str(entry.folder) == clicked.key), None)
        if folder is None:
            raise UserError("That run is no longer in the queue.")
        if clicked.action == "remove":
            return markup.verdict("good", queueing.remove_from_queue(folder))
        place = (queue.place_of(folder) or 1) + (-1 if clicked.action == "earlier" else 1)
        queueing.move_in_queue(folder, max(1, min(place, len(queue.at("waiting")))))
    except (UserError, OSError) as error:
        return markup.failure(error)
    return ""


def what_comes_first(running: Run | None) -> str:
    """Say, before the click, when a run that is queued now would start."""
    queue, first = read_queue(), []
    if running:
        with suppress(UserError, OSError):  # its project has been deleted
            first.append(f"{label_of(running).name} of {project_of(running).name}, which is training")
    if waiting := len(queue.at("waiting", "paused")):
        first.append("the run that is queued" if waiting == 1 else f"the {waiting} runs that are queued")
    after = f"after {', and '.join(first)}" if first else "in its turn"
    if queue.paused:
        return f"It will train {after}, but only once you carry on with the queue, which is paused."
    return f"It will start by itself {after}, even with the app closed."


def queued_status(place: int) -> str:
    """Return the verdict at the top of the Train tab for a run that waits in that place."""
    return markup.verdict(
        "info",
        "Queued: it is next." if place == 1 else f"Queued, in place {place}.",
        ["It keeps its data and settings as they are now. The queue below says what comes first."],
    )
