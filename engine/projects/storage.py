"""Lists all that takes up disk space, with runs and added data under the names of their projects."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.places import added_folder, homes
from trickletune.engine.projects.added_data import added_entries, entries_chosen_in, entries_trained_on, entry_name
from trickletune.engine.projects.deleting import run_deletion_consequences
from trickletune.engine.projects.labels import label_of, listed
from trickletune.engine.projects.project import Project, project_of
from trickletune.engine.projects.registry import all_projects
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.runs.storage import Stored, folder_size, remove_folders, replaceable_things

_ORIGINALS_STAY = "Your own files stay. What you typed or pasted goes."


def stored_things(delete_run: Callable[[Run], None] = Run.delete) -> list[Stored]:
    """Return everything that can be deleted, starting with the largest."""
    projects = all_projects()  # first, since it makes the project that holds the runs without one
    things = (*replaceable_things(), *_runs(delete_run), *_added_data(projects))
    return sorted((thing for thing in things if thing.size), key=lambda thing: -thing.size)


def _name_of(project: Project) -> str:
    with suppress(UserError):
        return project.name
    return "that this version cannot read"


def _runs(delete_run: Callable[[Run], None]) -> Iterator[Stored]:
    for run in past_runs():
        name = f"{label_of(run).name}, of the project {_name_of(project_of(run))}"
        warning = " ".join(run_deletion_consequences(run))
        yield Stored(name, run.folder, folder_size(run.folder), warning, partial(delete_run, run))


def _added_data(projects: list[Project]) -> Iterator[Stored]:
    """Yield each entry that is in use by itself, with a warning, and then each home's unused entries together."""
    warnings: dict[Path, list[str]] = defaultdict(list)
    for project in projects:
        chosen, name = entries_chosen_in(project), _name_of(project)
        for entry in chosen:
            warnings[entry].append(f"The project {name} uses it, and cannot start a run until you add it again.")
        with suppress(UserError):
            for entry in entries_trained_on(project.runs) - chosen:
                warnings[entry].append(f"Runs of the project {name} learned from it. They have their own copy.")
    for entry, sentences in warnings.items():
        name, consequence = f"Added data in use: {entry_name(entry)}", " ".join([*sentences, _ORIGINALS_STAY])
        yield Stored(name, entry, folder_size(entry), consequence, partial(remove_folders, [entry]))
    for folder in map(added_folder, homes()):
        unused = [entry for entry in added_entries() if entry.parent == folder and entry not in warnings]
        size, remove = sum(map(folder_size, unused)), partial(remove_folders, unused)
        consequence = f"That is {listed(sorted(map(entry_name, unused)))}. {_ORIGINALS_STAY}"
        yield Stored("Added data that no project uses", folder, size, consequence, remove)
