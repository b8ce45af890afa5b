"""Gives a notebook or a script the same queue that the page shows. docs/queue.md has an example."""

import logging
import os
from pathlib import Path
from typing import Any

from trickletune.engine.api import queueing
from trickletune.engine.api.project import Project, ProjectRun
from trickletune.engine.errors import UserError
from trickletune.engine.projects.registry import project_named
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import stored_queue
from trickletune.engine.settings import Settings

_log = logging.getLogger("trickletune")

RunOrFolder = Run | str | os.PathLike[str]


class Queue:
    """The runs that wait to be trained, one after another, by a process that outlives this one.

    Making a `Queue` sets that process going again if the computer has been restarted.
    """

    def __init__(self) -> None:
        queueing.keep_going()

    @property
    def runs(self) -> list[ProjectRun]:
        """The run that the queue is at, and then those that wait, in order."""
        return [ProjectRun(entry.folder) for entry in stored_queue().entries]

    @property
    def is_paused(self) -> bool:
        return stored_queue().paused

    def add(self, start: Settings | Project, name: str | None = None, **settings: Any) -> ProjectRun:
        """Queue a new run with these settings or this project's choices, and return it. The keywords replace some."""
        if isinstance(start, Project):
            project = project_named(start.name)
            values = project.choices_with(settings)
        elif name is not None:
            raise UserError("A name is for a run in a project. Give the project in place of the settings.")
        else:
            project, values = None, start.to_json() | settings
        run = queueing.queue_new_run(Settings.from_json(values), project, name, on_note=_log.warning)
        return ProjectRun(run.folder)

    def add_unfinished(self, run: RunOrFolder) -> ProjectRun:
        """Queue a paused, stopped or interrupted run to be resumed, and return it."""
        queueing.queue_run(queued := ProjectRun(_folder(run)))
        return queued

    def move(self, run: RunOrFolder, place: int) -> None:
        """Give a waiting run another place. The run in place 1 starts next."""
        queueing.move_in_queue(_folder(run), place)

    def remove(self, run: RunOrFolder) -> None:
        """Take a waiting run out. If it has not begun, and is not in a folder that you named, it is deleted."""
        _log.info(queueing.remove_from_queue(_folder(run)))

    def skip(self) -> None:
        """Stop the run that is training, which keeps what it has learned. The next one then starts."""
        queueing.skip_in_queue()

    def pause(self, now: bool = False) -> None:
        """Have no further run start. One that is training goes on, unless it is to pause `now` too."""
        queueing.pause_queue(now)

    def resume(self) -> None:
        """Carry on after a pause."""
        queueing.resume_queue()

    def wait(self) -> None:
        """Return once the queue is empty or paused. An interrupt ends only the wait."""
        queueing.wait_for_queue()


def _folder(run: RunOrFolder) -> Path:
    return run.folder if isinstance(run, Run) else Path(run).resolve()
