"""Lists, finds, creates and renames projects, and gathers what belongs to none into the first project."""

import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.places import own_folder
from trickletune.engine.projects.goals import EXAMPLES, FIRST_GOAL, GOALS, goal_named, likely_goal
from trickletune.engine.projects.labels import FIRST_PROJECT, clean_name, unused_name
from trickletune.engine.projects.project import (
    Bookmark,
    Project,
    ProjectFile,
    newest_first,
    project_ids,
    project_of,
    projects_folder,
    projects_locked,
    stored_settings,
)
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.runs.resuming import settings_to_reuse
from trickletune.engine.settings import Settings, read_settings_file


def release_choices_file() -> Path:
    """Return the file in which version 0.1.0 kept the page's choices. It is read to make the first project."""
    return own_folder() / "choices.json"


def dismiss_release_choices() -> None:
    """Keep the release's choices, which stay where they are, from making the first project a second time."""
    _dismissal_file().touch()


def _dismissal_file() -> Path:
    return projects_folder() / "first.deleted"


def _has_release_choices() -> bool:
    return release_choices_file().exists() and not _dismissal_file().exists()


def all_projects() -> list[Project]:
    """Return every project, starting with the one that was changed last."""
    _gather_first_project()
    return _listed_projects()


def _listed_projects() -> list[Project]:
    return newest_first({project: project.file for project in map(Project, project_ids())})


def known_runs() -> list[Run]:
    """Return the runs in the app's folders and those that projects keep elsewhere, as far as they can be listed."""
    runs = []
    with suppress(UserError, OSError):
        runs += past_runs()
    for project in map(Project, project_ids()):
        with suppress(UserError, OSError):
            runs += project.outside_runs
    return runs


def project_named(name: str) -> Project:
    """Return the project with that name, whatever its case, or refuse with the names that there are."""
    names = _names(all_projects())
    for project, its_name in names.items():
        if its_name.casefold() == clean_name(name).casefold():
            return project
    others = f"These exist: {', '.join(names.values())}." if names else "There are none yet."
    raise UserError(f"There is no project called {name}. {others}")


def create_project(name: str, goal: str = FIRST_GOAL, settings: Settings | None = None) -> Project:
    """Make a project. Without settings it has no data, and its goal's defaults. A name that is taken is refused."""
    defaults = goal_named(goal).page_settings
    with projects_locked():
        content = ProjectFile(name=free_name(name), goal=goal, settings=stored_settings(settings or defaults))
        (project := Project(uuid.uuid4().hex[:12])).write(content)
    return project


def create_example(goal: str) -> Project:
    """Make the ready-made project of that goal."""
    settings = replace(GOALS[goal].page_settings, sources=[GOALS[goal].sample])
    with projects_locked():
        return create_project(suggested_name(EXAMPLES[goal].name), goal, settings)


def rename_project(project: Project, name: str) -> None:
    with project.editing() as content:
        content.name = free_name(name, project)


def suggested_name(name: str) -> str:
    """Return the name, with a number after it if a project has it already."""
    return unused_name(name, list(_names(all_projects()).values()))


def free_name(text: str, owner: Project | None = None) -> str:
    """Return a name for a project, or refuse it if any project but `owner` has it."""
    name = clean_name(text)
    if any(
        project != owner and other.casefold() == name.casefold() for project, other in _names(all_projects()).items()
    ):
        raise UserError(f"There is already a project called {name}. Choose another name.")
    return name


def _names(projects: list[Project]) -> dict[Project, str]:
    """Return each project's name. One that a later version wrote is left out, and is refused when it is opened."""
    names = {}
    for project in projects:
        with suppress(UserError):
            names[project] = project.name
    return names


def _gather_first_project() -> None:
    """Make the first project if it does not exist and has something to hold. Only its own file is written."""
    first = Project(FIRST_PROJECT)
    if first.file.exists() or not (_has_release_choices() or _unclaimed_runs()):
        return
    with projects_locked():
        runs = _unclaimed_runs()
        if first.file.exists() or not (_has_release_choices() or runs):
            return
        taken, settings = list(_names(_listed_projects()).values()), _first_settings(runs)
        name = unused_name("Other runs" if taken and not _has_release_choices() else "First project", taken)
        content = ProjectFile(name=name, goal=likely_goal(settings), settings=stored_settings(settings))
        if runs:
            content.bookmark = Bookmark(step="train", is_planning=False)
        first.write(content)


def _unclaimed_runs() -> list[Run]:
    """Return the runs of no other project. One that is being deleted has lost its label, and does not count."""
    runs, known = past_runs(), project_ids()
    return [run for run in runs if project_of(run, known).id == FIRST_PROJECT and (run.folder / "run.json").exists()]


def _first_settings(runs: list[Run]) -> Settings:
    """Return the release's choices or else, from the newest run that can be read, what the user asked of it."""
    with suppress(UserError):
        if _has_release_choices():
            return Settings.from_json(read_settings_file(release_choices_file()))
    for run in runs:
        with suppress(UserError):
            return settings_to_reuse(run)
    return GOALS[FIRST_GOAL].settings
