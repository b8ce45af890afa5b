"""Implements `trickletune project` and its subcommands. docs/projects.md describes them."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trickletune.engine.api.recipes import changed_settings
from trickletune.engine.commands.corrections import add_correction_commands
from trickletune.engine.console import interrupted_by_signals, progress_bar
from trickletune.engine.errors import UserError
from trickletune.engine.flags import add_command, add_settings, settings_from_file_and_flags, with_reading_flags
from trickletune.engine.projects.copying import copy_project
from trickletune.engine.projects.deleting import delete_project, deletion_consequences
from trickletune.engine.projects.goals import FIRST_GOAL, GOALS
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.packing import pack_project
from trickletune.engine.projects.project import Project, projects_locked, with_changes
from trickletune.engine.projects.registry import all_projects, create_project, project_named, rename_project
from trickletune.engine.projects.summaries import compare_runs, data_label, summarise
from trickletune.engine.projects.unpacking import unpack_project
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import as_typed
from trickletune.engine.units import size_text
from trickletune.engine.weights.names import model_label

_HELP = "List, make, change, rename, copy, delete, pack and unpack projects, compare their runs, and correct them."


def add_project_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    """Add the `project` command."""
    parser = commands.add_parser("project", help=_HELP, description=_HELP, allow_abbrev=False)
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    listing, new, change, show, rename, copy, delete, pack, unpack, compare = (
        add_command(actions, run)
        for run in (_list, _new, _change, _show, _rename, _copy, _delete, _pack, _unpack, _compare)
    )
    for sub in (new, change, show, rename, copy, delete, pack, compare):
        sub.add_argument("project", metavar="NAME", help="the project's name")
    for sub in (listing, show):
        sub.add_argument("--json", action="store_true", help="print JSON")
    new.add_argument("--goal", choices=GOALS, default=FIRST_GOAL, help=f"what to teach; {FIRST_GOAL} unless set")
    add_settings(new)
    add_settings(change)
    rename.add_argument("new_name", metavar="NEW_NAME")
    rename.add_argument("--run", metavar="RUN_NAME", help="rename this run of the project instead")
    copy.add_argument("new_name", nargs="?", metavar="NEW_NAME", help='"NAME, copy" unless given')
    delete.add_argument("--yes", action="store_true", help="do not ask first")
    pack.add_argument("--out", type=Path, default=Path(), metavar="FILE", help="a new file, or a folder to put it in")
    unpack.add_argument("file", type=Path, metavar="FILE", help="a .trickletune file")
    unpack.add_argument("--name", help="the new project's name; the packed one's unless set")
    compare.add_argument("runs", nargs=2, metavar="RUN_NAME", help="two of the project's runs")
    add_correction_commands(actions)


def _list(arguments: argparse.Namespace) -> None:
    """List the projects, starting with the one that was used last."""
    projects = []
    for project in all_projects():
        try:
            projects.append(_described(project))
        except UserError as error:  # a later version wrote it, which is no reason to hide the others
            print(error, file=sys.stderr)
    if arguments.json:
        print(json.dumps(projects, indent=2))
    elif projects:
        rows = [(each["name"], each["data"], each["model"], str(len(each["runs"]))) for each in projects]
        _print_table([("Project", "Data", "Model", "Runs"), *rows])
    else:
        print("There are no projects yet. To make one: trickletune project new NAME --data FILE")


def _described(project: Project) -> dict[str, Any]:
    """Return what `--json` prints of a project."""
    settings = project.settings
    runs = [
        {"name": each.name, "state": each.state, "data": each.data, "model": each.model, "folder": str(each.run.folder)}
        for each in map(summarise, project.runs)
    ]
    return {
        "name": project.name,
        "goal": project.goal,
        "data": data_label(settings.all_sources),
        "model": model_label(settings.model),
        "settings": changed_settings(settings),
        "runs": runs,
    }


def _new(arguments: argparse.Namespace) -> None:
    """Make a project. It starts from its goal's settings, and any that you give replace those."""
    settings = _choices(GOALS[arguments.goal].settings, arguments)
    name = create_project(arguments.project, arguments.goal, settings).name
    data = [] if settings.all_sources else ["--data", "FILE"]
    print(f"Made {name}. To train it: {as_typed(['trickletune', 'train', f'--project={name}', *data])}")


def _change(arguments: argparse.Namespace) -> None:
    """Change the choices for a project's next runs. --data replaces all of its data but the corrections."""
    project = project_named(arguments.project)
    with projects_locked():
        project.choose(_choices(project.settings, arguments))
    print(f"Changed {project.name}.")


def _choices(earlier: Settings, arguments: argparse.Namespace) -> Settings:
    """Return settings with the flags laid over them, having refused what a project cannot keep."""
    changed = with_changes(earlier, settings_from_file_and_flags(arguments))
    settings = Settings.from_json(with_reading_flags(changed, arguments))
    for name in ("out", "stop_by"):
        if getattr(settings, name):
            raise UserError(f"The setting {name.replace('_', '-')} is for one run. Give it to train instead.")
    for source in settings.all_sources:
        if source.path and not Path(source.path).exists():
            raise UserError(f"There is no file at {source.path}. Check the path.")
    return settings


def _show(arguments: argparse.Namespace) -> None:
    """Show a project's goal, its choices and its runs."""
    project = project_named(arguments.project)
    if damage := project.damage:
        print(damage, file=sys.stderr)
    if arguments.json:
        print(json.dumps(_described(project), indent=2))
        return
    settings = project.settings
    choices = {name: value for name, value in changed_settings(settings).items() if name not in ("data", "sources")}
    _print_table(
        [
            ("project", project.name),
            ("goal", GOALS[project.goal].label),
            *(("data", source.hub or str(source.path)) for source in settings.all_sources),
            *((name.replace("_", "-"), str(value)) for name, value in choices.items()),
        ]
    )
    if runs := list(map(summarise, project.runs)):
        print()
        rows = [(each.name, each.progress, each.data, each.result, str(each.run.folder)) for each in runs]
        _print_table([("Run", "State", "Data", "Result", "Folder"), *rows])


def _rename(arguments: argparse.Namespace) -> None:
    """Rename a project, or one of its runs. No file moves."""
    project = project_named(arguments.project)
    if arguments.run is None:
        rename_project(project, arguments.new_name)
        print(f"The project is now called {project.name}.")
    else:
        project.rename_run(run := project.run_named(arguments.run), arguments.new_name)
        print(f"The run is now called {label_of(run).name}.")


def _copy(arguments: argparse.Namespace) -> None:
    """Make a project with the same goal and choices, and no runs."""
    print(f"Made {copy_project(project_named(arguments.project), arguments.new_name).name}.")


def _delete(arguments: argparse.Namespace) -> None:
    """Delete a project, with its runs and the added data that only it uses."""
    project = project_named(arguments.project)
    name = project.name
    print(*deletion_consequences(project), sep="\n")
    if not arguments.yes and not _is_confirmed(f"Delete {name}? Type yes or no: "):
        raise UserError("Nothing was deleted. To delete it without being asked, add --yes.")
    delete_project(project)
    print(f"Deleted {name}.")


def _is_confirmed(question: str) -> bool:
    """Ask the person at the terminal. Where there is none, as in a script, the answer is no."""
    if not sys.stdin.isatty():
        return False
    print(question, end="", flush=True)
    return sys.stdin.readline().strip().casefold() in ("y", "yes")


def _pack(arguments: argparse.Namespace) -> None:
    """Write a project, its data and its runs into one file that opens on another computer."""
    with interrupted_by_signals(), progress_bar("Packing", "B") as on_progress:
        packed = pack_project(project_named(arguments.project), arguments.out, on_progress)
    print(f"Wrote {size_text(packed.size)} to {packed.path}", *packed.notes, sep="\n")


def _unpack(arguments: argparse.Namespace) -> None:
    """Make a new project from a packed one."""
    with interrupted_by_signals(), progress_bar("Unpacking", "B") as on_progress:
        unpacked = unpack_project(arguments.file, arguments.name, on_progress)
    name = unpacked.project.name
    print(f"Made {name}. To see its runs: {as_typed(['trickletune', 'project', 'show', name])}")
    for note in unpacked.notes:
        print(note)


def _compare(arguments: argparse.Namespace) -> None:
    """Set two of a project's runs side by side."""
    comparison = compare_runs(*map(project_named(arguments.project).run_named, arguments.runs))
    print(comparison.verdict, end="\n\n")
    _print_table([("", *comparison.names), *comparison.rows])


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
