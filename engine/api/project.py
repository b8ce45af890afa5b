"""Gives a notebook or a script the same projects that the page shows. docs/projects.md has an example."""

import builtins
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trickletune.engine.api.following import train_in_worker
from trickletune.engine.api.job import TrainedRun, TrainingJob, new_run
from trickletune.engine.data.adapting import Tools
from trickletune.engine.data.examples import Message
from trickletune.engine.planning.plan import Plan
from trickletune.engine.projects import project as stored
from trickletune.engine.projects.copying import copy_project
from trickletune.engine.projects.corrections import (
    Correction,
    Reply,
    corrections_of,
    keep_example,
    keep_preference,
    remove_correction,
)
from trickletune.engine.projects.deleting import delete_project
from trickletune.engine.projects.goals import FIRST_GOAL, goal_named
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.packing import Packed, pack_project
from trickletune.engine.projects.progress import State
from trickletune.engine.projects.registry import all_projects, create_project, project_named, rename_project
from trickletune.engine.projects.summaries import Comparison, compare_runs, summarise
from trickletune.engine.projects.unpacking import unpack_project
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings

_log = logging.getLogger("trickletune")


class ProjectRun(TrainedRun):
    """A run of a project, which also has a name and a state."""

    def __repr__(self) -> str:
        return f"<Run {self.name!r} in {self.folder}>"

    @property
    def name(self) -> str:
        return label_of(self).name

    @property
    def state(self) -> State:
        return summarise(self).state

    def rename(self, name: str) -> None:
        stored.project_of(self).rename_run(self, name)


@dataclass(frozen=True, repr=False)
class Project:
    """A name, a goal, data, a model and their runs. Get one from `create`, `open`, `list` or `unpack`."""

    _stored: stored.Project

    def __post_init__(self) -> None:
        if not isinstance(self._stored, stored.Project):
            raise TypeError("Use Project.open(name) for a project that exists, and Project.create(name) for a new one.")

    def __repr__(self) -> str:
        return f"<Project {self.name!r}>" if self._stored.file.exists() else "<Project, deleted>"

    @classmethod
    def create(cls, name: str, goal: str = FIRST_GOAL, **settings: Any) -> "Project":
        """Make a project. It starts from its goal's settings, and the keywords replace those."""
        chosen = Settings.from_json(stored.with_changes(goal_named(goal).settings, settings))
        return cls(create_project(name, goal, chosen))

    @classmethod
    def open(cls, name: str) -> "Project":
        """Return the project of that name, whatever its case."""
        return cls(project_named(name))

    @classmethod
    def list(cls) -> builtins.list["Project"]:
        """Return every project, starting with the one that was used last."""
        return [cls(project) for project in all_projects()]

    @classmethod
    def unpack(cls, file: str | os.PathLike[str], name: str | None = None) -> "Project":
        """Make a new project from a packed one. What it still needs is logged as warnings."""
        unpacked = unpack_project(Path(file), name)
        for note in unpacked.notes:
            _log.warning(note)
        return cls(unpacked.project)

    @property
    def name(self) -> str:
        return self._stored.name

    @property
    def goal(self) -> str:
        return self._stored.goal

    @property
    def settings(self) -> Settings:
        """The choices for its next run, with all of its data in `sources`."""
        return self._stored.settings

    @property
    def runs(self) -> builtins.list[ProjectRun]:
        """Its runs, starting with the one that was active last."""
        return [ProjectRun(run.folder) for run in self._stored.runs]

    def run(self, name: str) -> ProjectRun:
        """Return its run of that name."""
        return ProjectRun(self._stored.run_named(name).folder)

    def change(self, **settings: Any) -> None:
        """Change some of the choices for its next runs."""
        with stored.projects_locked():
            self._stored.choose(Settings.from_json(stored.with_changes(self.settings, settings)))

    def plan(self, **settings: Any) -> Plan:
        """Say whether its next run fits. The keywords replace its choices for this call only."""
        return TrainingJob(Settings.from_json(self._stored.choices_with(settings))).plan()

    def train(self, name: str | None = None, **settings: Any) -> ProjectRun:
        """Train a new run to its end, and return it. The keywords replace the project's choices for this run only."""
        with new_run(Settings.from_json(self._stored.choices_with(settings)), project=self._stored, name=name) as run:
            train_in_worker(run)
        return ProjectRun(run.folder)

    def compare(self, first: str | Run, second: str | Run) -> Comparison:
        """Set two runs side by side. Each is a run, or the name of one of this project's."""
        return compare_runs(*(self.run(run) if isinstance(run, str) else run for run in (first, second)))

    @property
    def corrections(self) -> builtins.list[Correction]:
        """The replies that its next runs learn in place of the data's, starting with the oldest."""
        return corrections_of(self._stored)

    def correct(
        self, prompt: str | Sequence[Message], reply: Reply, rejected: Reply | None = None, tools: Tools | None = None
    ) -> None:
        """Keep the right reply to a prompt or a conversation. With a `rejected` reply, this is a preference."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if rejected is None:
            keep_example(self._stored, messages, reply, tools)
        else:
            keep_preference(self._stored, messages, reply, rejected, tools)

    def remove_correction(self, correction: Correction) -> None:
        """Remove one of its `corrections`. If that has gone already, nothing changes."""
        with stored.projects_locked():
            if correction in (corrections := self.corrections):
                remove_correction(self._stored, 1 + corrections.index(correction))

    def rename(self, name: str) -> None:
        rename_project(self._stored, name)

    def copy(self, name: str | None = None) -> "Project":
        """Make a project with the same goal and choices, and no runs."""
        return Project(copy_project(self._stored, name))

    def delete(self) -> None:
        """Delete it, with its runs in the app's folders and the added data that only it uses."""
        delete_project(self._stored)

    def pack(self, out: str | os.PathLike[str] = ".") -> Packed:
        """Write it, its data and its runs to the new file `out` or, if that is a folder, into it."""
        return pack_project(self._stored, Path(out))
