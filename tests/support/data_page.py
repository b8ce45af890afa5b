"""The Data tab without a browser."""

import gradio as gr
from trickletune.engine.projects.registry import create_project
from trickletune.engine.settings import Settings
from trickletune.ui.data import replacing, shares, typed
from trickletune.ui.data.editing import EditState
from trickletune.ui.data.tab import DataTab
from trickletune.ui.frame import Frame
from trickletune.ui.visit import Visit

TABLE = "Question,Answer\nWho is Bo?,A cat.\nWho is Mo?,A dog.\n"


class Page:
    """A project's page, whose browser takes in the result of each edit unless it is told to lag."""

    def __init__(self, *sources):
        self.project = create_project("Test", settings=Settings(model="any", sources=sources))
        self.visit, self.state, self.versions = Visit(), EditState(), typed.Versions()
        self.visit.arrive({"project": self.project.id})
        with gr.Blocks():
            frame = Frame()
            self.tab = DataTab(frame)
            for name in ("model", "system_prompt"):
                frame.form.add_control(name, name)
        self.list = self.tab._sources
        self.form, self.browser = frame.form, frame.form.values(self.project.settings)

    @property
    def values(self):
        """What a handler that takes the form would be given now."""
        return (
            dict.fromkeys(self.list.inputs, 0)
            | self.browser
            | dict(zip(self.list.inputs, (self.state, self.visit), strict=False))
        )

    def edit(self, edit, *values, index=None, lags=False):
        """Make an edit, and return all that the page is told."""
        self.state.index = self.state.index if index is None else index
        *_, held, revision = (self.values[widget] for widget in self.list.inputs)
        outputs = self.list.apply(self.visit, self.state, held, revision, edit, *values)
        self.browser |= {} if lags else outputs
        return " ".join(str(value) for widget, value in outputs.items() if isinstance(widget, gr.HTML))

    def add(self, *sources):
        return self.edit(replacing.added, list(sources))

    def undo(self):
        return self.edit(lambda sources, _: replacing.undone(sources, self.state.undo))

    def type(self, *rows):
        return self.edit(typed.with_typed_rows, self.state, self.versions, self.state.keystrokes + 1, list(rows))

    @property
    def stored(self):
        return list(self.project.settings.sources)

    @property
    def shares(self):
        return [shares.percentage(source.share) for source in self.stored]
