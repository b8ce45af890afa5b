"""Holds what every tab shares, so that a new tab needs only this to take part."""

import gradio as gr
from trickletune.ui.follower import Follower
from trickletune.ui.form import Form
from trickletune.ui.run_view import RunView
from trickletune.ui.visit import Visit


class Frame:
    """The form, the follower, and each page's own state. Create it inside the page's `gr.Blocks`."""

    def __init__(self) -> None:
        self.form, self.follower = Form(), Follower()
        self.visit = gr.State(Visit())
        """A handler that takes this as an input gets its own page's `Visit`."""
        self.address = gr.Textbox(visible=False)
        """The page's address. It is empty until the browser has the project's choices, and travels with those."""
        self.runs_changed = gr.State("")
        """Its `change` event fires when a run starts, ends, appears or goes, or when the page turns to another run."""
        self.changed_elsewhere = gr.State(0)
        """Its `change` event fires when another page or a command has changed the project's choices."""

    def view(self, visit: Visit) -> RunView | None:
        """Return a snapshot of the run that a page means."""
        return self.follower.snapshot(visit.run)
