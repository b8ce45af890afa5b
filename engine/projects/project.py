"""Reads and changes a project, which is one small file in the app's own folder. docs/projects.md has its format.

A project holds no large thing. Its data is named by its settings, and its runs name it in their labels. So nothing
moves when a project is made, renamed or copied.
"""

import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ConfigDict
from trickletune.engine.app_files import DamagedFile, read_app_file
from trickletune.engine.errors import UserError
from trickletune.engine.files import absolute, write_json
from trickletune.engine.places import own_folder
from trickletune.engine.projects.goals import FIRST_GOAL, GOALS, goal_named, with_installed_sample
from trickletune.engine.projects.labels import FIRST_PROJECT, Label, clean_name, label_of, write_label
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.settings import Settings
from trickletune.engine.weights.finding import recorded_name

PROJECT_VERSION = 1
_Owner = TypeVar("_Owner")


class Bookmark(BaseModel):
    """Where the user was in a project."""

    step: str = "data"
    run: str | None = None
    """The folder of the run that was shown."""
    is_planning: bool = True
    """Whether the Train tab showed the next run's plan rather than that run."""


class ProjectFile(BaseModel):
    """The content of a project's file."""

    model_config = ConfigDict(extra="allow")

    format_version: Literal[1] = 1
    name: str
    goal: str = FIRST_GOAL
    settings: dict[str, Any]
    """The choices for its next run."""
    outside_runs: list[str] = []
    """The folders of its runs that lie outside the app's folders, where listing those would not find them."""
    bookmark: Bookmark = Bookmark()


def projects_folder() -> Path:
    return own_folder() / "projects"


def project_ids() -> list[str]:
    """Return the id of every project that has a file."""
    return sorted(path.stem for path in projects_folder().glob("[!.]*.json"))


@contextmanager
def projects_locked() -> Iterator[None]:
    """Let one thread or process at a time change the projects, so that no change undoes another."""
    (own_folder() / "locks").mkdir(parents=True, exist_ok=True)
    with FileLock(own_folder() / "locks" / "projects", is_singleton=True):  # only devices' locks end in .lock
        yield


@dataclass(frozen=True)
class Project:
    """A handle on a project. Each property reads the file anew, since another page or a command may have changed it."""

    id: str

    @property
    def file(self) -> Path:
        return projects_folder() / f"{self.id}.json"

    @property
    def name(self) -> str:
        return self.read().name

    @property
    def goal(self) -> str:
        return self.read().goal

    @property
    def settings(self) -> Settings:
        """The choices for its next run, with all of its data in `sources`."""
        settings = Settings.from_json(self.read().settings)
        return replace(settings, sources=list(map(with_installed_sample, settings.sources)))

    def choices_with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings for one run: the project's choices, with some changed."""
        self.require_intact()
        return with_changes(self.settings, changes)

    @property
    def runs(self) -> list[Run]:
        """Its runs, starting with the one that was active last."""
        by_folder, known = {run.folder: run for run in (*past_runs(), *self.outside_runs)}, project_ids()
        own = [run for run in by_folder.values() if project_of(run, known) == self]
        return newest_first({run: run.events_file for run in own})

    @property
    def outside_runs(self) -> list[Run]:
        """The runs in folders that the user named. A folder that holds another run by now is not among them."""
        runs = map(Run, map(Path, self.read().outside_runs))
        return [run for run in runs if run.events_file.is_file() and label_of(run).project == self.id]

    def read(self) -> ProjectFile:
        """Return the file's content. A damaged file reads as a project without choices, so that its runs still open."""
        try:
            return self._read_intact()
        except DamagedFile:
            return ProjectFile(name=f"Damaged project {self.id}", settings=stored_settings(GOALS[FIRST_GOAL].settings))

    @property
    def damage(self) -> str | None:
        """A message for the user if the file is damaged."""
        try:
            self._read_intact()
        except DamagedFile as damage:
            return f"{self.file} is damaged ({damage.problem}). Its runs are safe. Choose its data and model again."
        return None

    def require_intact(self) -> None:
        """Refuse a damaged project, whose stand-in choices must not be taken for the user's."""
        if damage := self.damage:
            raise UserError(damage)

    def _read_intact(self) -> ProjectFile:
        stored = read_app_file(self.file, ProjectFile, PROJECT_VERSION)
        if stored is None:
            raise UserError("This project has been deleted. Open another on the Projects tab.")
        try:
            goal_named(stored.goal)
            Settings.from_json(stored.settings)
        except UserError as error:
            raise DamagedFile(self.file, str(error)) from error
        return stored

    def write(self, content: ProjectFile) -> None:
        """Replace the file. A damaged one is kept under another name, since a person may still be able to read it."""
        projects_folder().mkdir(parents=True, exist_ok=True)
        if self.file.exists() and self.damage:
            shutil.copyfile(self.file, self.file.with_suffix(f".damaged-{time.time_ns()}"))
        write_json(self.file, content.model_dump())

    @contextmanager
    def editing(self) -> Iterator[ProjectFile]:
        """Yield the file's content, and write it back if the block has changed it."""
        with projects_locked():
            content = self.read()
            before = content.model_copy(deep=True)
            yield content
            if content != before:
                self.write(content)

    def choose(self, settings: Settings | None = None, goal: str | None = None) -> None:
        """Replace the choices for its next run, or its goal, or both. Its runs keep what they were trained with."""
        with self.editing() as content:
            if goal is not None:
                goal_named(goal)
                content.goal = goal
            if settings is not None:
                content.settings = stored_settings(settings)

    def adopt(self, run: Run, name: str | None = None) -> None:
        """Make a new run one of this project's. Unless it is given a name, it gets the next number."""
        with self.editing() as content:
            name = self.next_run_name() if name is None else self.free_run_name(name, run)
            write_label(run, Label(self.id, name))
            if not run.is_in_app_folder and str(run.folder) not in content.outside_runs:
                content.outside_runs.append(str(run.folder))

    def next_run_name(self) -> str:
        """Return "Run N", with a number above that of every run that the project has."""
        names = [label_of(run).name for run in self.runs]
        numbers = [int(found[1]) for name in names if (found := re.fullmatch(r"run (\d{1,9})", name.casefold()))]
        return f"Run {max([len(names), *numbers]) + 1}"

    def rename_run(self, run: Run, name: str) -> None:
        with projects_locked():
            write_label(run, Label(self.id, self.free_run_name(name, run)))

    def run_named(self, name: str) -> Run:
        """Return its run of that name, whatever its case, or refuse with the names that there are."""
        names = {run: label_of(run).name for run in self.runs}
        for run, its_name in names.items():
            if its_name.casefold() == clean_name(name).casefold():
                return run
        others = f"It has these: {'; '.join(names.values())}." if names else "It has no runs yet."
        raise UserError(f"{self.name} has no run called {name}. {others}")

    def free_run_name(self, text: str, owner: Run | None = None) -> str:
        """Return a name for a run, or refuse it if any of the project's runs but `owner` has it."""
        name, others = clean_name(text), (run for run in self.runs if not owner or run.folder != owner.folder)
        if any(label_of(other).name.casefold() == name.casefold() for other in others):
            raise UserError(f"This project already has a run called {name}. Choose another name.")
        return name


def newest_first(files: dict[_Owner, Path]) -> list[_Owner]:
    """Sort things by when each one's file last changed. One that is being deleted is left out."""
    times = {}
    for owner, file in files.items():
        with suppress(FileNotFoundError):
            times[owner] = file.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def project_of(run: Run, known_ids: list[str] | None = None) -> Project:
    """Return the project that a run belongs to. If the one on its label is gone, that is the first project."""
    labelled = label_of(run).project
    return Project(labelled if labelled in (project_ids() if known_ids is None else known_ids) else FIRST_PROJECT)


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay changes over a project's settings. New data replaces all the old, and columns alone apply to the old.

    A new `data` file leaves the corrections, of which the user has no copy.
    """
    values = settings.to_json()
    if changes.get("data") and not changes.get("sources"):
        return {**values, **changes, "sources": [source for source in values["sources"] if source["corrections"]]}
    if changes.keys() & {"data", "sources"}:
        return {**values, "sources": [], **changes}
    columns = {name: changes[name] for name in ("prompt_column", "response_column") if name in changes}
    return {**values, "sources": [source | columns for source in values["sources"]], **changes}


def stored_settings(settings: Settings) -> dict[str, Any]:
    """Return what a project keeps of some settings: full paths, and neither a run's folder nor one day's deadline."""
    model = settings.model
    with suppress(UserError):  # a folder on a drive that is unplugged stays the choice, and the estimate says so
        model = recorded_name(model)
    kept = replace(
        settings,
        model=model,
        sources=[replace(source, path=absolute(source.path)) for source in settings.all_sources],
        from_adapter=absolute(settings.from_adapter),
        data=None,
        prompt_column=None,
        response_column=None,
        out=None,
        stop_by=None,
    )
    defaults = Settings(model="-").to_json()
    changed = {name: value for name, value in kept.to_json().items() if value != defaults[name]}
    return changed | {"model": kept.model, "sources": list(kept.to_json()["sources"])}
