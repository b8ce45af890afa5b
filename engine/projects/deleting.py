"""Deletes a project, with the runs and the added data that are its alone, and says beforehand what would go.

Only what lies in the app's folders is ever deleted. A run in a folder that the user named is the user's own file.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.places import missing_homes
from trickletune.engine.projects.added_data import entries_chosen_in, entries_trained_on, entry_name
from trickletune.engine.projects.labels import FIRST_PROJECT, label_of, listed
from trickletune.engine.projects.project import Project, project_of, projects_locked
from trickletune.engine.projects.registry import all_projects, dismiss_release_choices, known_runs
from trickletune.engine.runs.dependants import contains, needs
from trickletune.engine.runs.folder import Run, past_runs
from trickletune.engine.runs.lineage import derived_runs
from trickletune.engine.runs.queue_file import leave_queue, read_queue
from trickletune.engine.runs.storage import folder_size, remove_folders
from trickletune.engine.settings import Settings
from trickletune.engine.units import size_text

_FOR_GOOD = "This cannot be undone."


def deletion_consequences(project: Project) -> list[str]:
    """Return sentences that say what deleting the project would remove, and what it would leave."""
    runs, sentences = project.runs, []
    if doomed := [run for run in runs if run.is_in_app_folder]:
        size = size_text(sum(folder_size(run.folder) for run in doomed))
        subject = "Its run goes, with what it" if len(doomed) == 1 else f"Its {len(doomed)} runs go, with what they"
        sentences.append(f"{subject} learned ({size}): {listed([label_of(run).name for run in doomed])}.")
    if entries := _added_data_of_its_own(project, doomed):
        names = listed(sorted(map(entry_name, entries)))
        sentences.append(f"The app's copy of the data that only this project uses goes, even if you typed it: {names}.")
    if not sentences:
        sentences.append("Only its name and its choices go.")
    sentences += [
        f"{label_of(run).name} stays in the folder that you chose for it, {run.folder}"
        for run in runs
        if not run.is_in_app_folder
    ]
    if queued := [label_of(run).name for run in runs if read_queue().place_of(run.folder)]:
        sentences.append(f"The queue will no longer train {listed(queued)}.")
    sentences += _projects_left_without_a_start(doomed, project)
    sentences += [
        f"{folder} is not connected. Any of its runs that are there stay, and will appear in the first project."
        for folder in missing_homes()
    ]
    return [*sentences, f"Your own files, your exports and downloaded models stay. {_FOR_GOOD}"]


def run_deletion_consequences(run: Run) -> list[str]:
    """Return sentences that say what deleting one run would cost."""
    return [f"What it learned goes too. {_FOR_GOOD}", *_projects_left_without_a_start([run])]


def delete_project(project: Project, delete_run: Callable[[Run], None] = Run.delete) -> None:
    """Delete a project. Its file goes last, so that whatever could not be deleted is still found in it."""
    runs = project.runs
    if busy := next((run for run in runs if run.is_being_trained()), None):
        raise UserError(f"{label_of(busy).name} is training, so nothing was deleted. Let it finish, or stop it first.")
    doomed = [run for run in runs if run.is_in_app_folder]
    _require_not_needed(doomed)
    candidates = _added_data_of_its_own(project, doomed)
    leave_queue(*(run.folder for run in runs))
    for run in _dependants_first(doomed):
        delete_run(run)
    with projects_locked():
        # Another page may have chosen some of that data in the meantime.
        remove_folders(list(candidates - _added_data_of_others(project, doomed)))
        if project.id == FIRST_PROJECT:
            dismiss_release_choices()
        project.file.unlink(missing_ok=True)


def _added_data_of_its_own(project: Project, doomed: list[Run]) -> set[Path]:
    chosen = set() if project.damage else entries_chosen_in(project)
    return (chosen | entries_trained_on(doomed)) - _added_data_of_others(project, doomed)


def _added_data_of_others(project: Project, doomed: list[Run]) -> set[Path]:
    chosen = (entries_chosen_in(other) for other in all_projects() if other != project)
    return entries_trained_on(_runs_apart_from(doomed)).union(*chosen)


def _runs_apart_from(doomed: list[Run]) -> list[Run]:
    """Return every other run that the app knows of, wherever it lies."""
    runs = [*past_runs(), *known_runs(), *map(Run, derived_runs())]  # the first raises if a folder cannot be listed
    folders = {run.folder for run in runs} - {run.folder for run in doomed}
    return [Run(folder) for folder in sorted(folders) if (folder / "run.json").exists()]


def _require_not_needed(doomed: list[Run]) -> None:
    """Refuse now what `Run.delete` would refuse later, when some of the runs were already gone."""
    for other in _runs_apart_from(doomed):
        if _readable_settings(other) is None:  # only a run itself can weigh the evidence of the other's files
            for run in doomed:
                run.require_no_dependants("Deleting")
        elif needed := next((run for run in doomed if needs(other, run)), None):
            owner = f"The run in {other.folder}"
            with suppress(UserError):
                if other.is_in_app_folder:
                    owner = f"{label_of(other).name}, of the project {project_of(other).name},"
            raise UserError(
                f"{owner} needs the result of {label_of(needed).name}, so nothing was deleted. Export that run if "
                "you want it, and delete it first."
            )


def _dependants_first(runs: list[Run]) -> Iterator[Run]:
    """Yield each run after those that need it. One whose settings cannot be read may need any, so it comes first."""
    left = sorted(runs, key=lambda run: _readable_settings(run) is not None)
    while left:
        unneeded = (run for run in left if not any(other is not run and needs(other, run) for other in left))
        left.remove(run := next(unneeded, left[0]))
        yield run


def _readable_settings(run: Run) -> Settings | None:
    with suppress(UserError):
        return run.settings
    return None


def _projects_left_without_a_start(doomed: list[Run], deleted: Project | None = None) -> Iterator[str]:
    """Yield a sentence for each project, apart from `deleted`, whose next run would start from one of these runs."""
    for project in all_projects():
        with suppress(UserError):
            starts = (project.settings.model, project.settings.from_adapter)
            if project != deleted and (run := next((r for r in doomed for path in starts if contains(r, path)), None)):
                yield f"The project {project.name} starts from {label_of(run).name}, and will need another start."
