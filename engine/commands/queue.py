"""Implements `trickletune queue` and its subcommands. docs/queue.md describes them."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trickletune.engine.api import queueing
from trickletune.engine.console import say
from trickletune.engine.flags import add_command
from trickletune.engine.projects.labels import label_of
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import read_queue, stored_queue

_HELP = "List, reorder, pause and wait for the runs that train --queue and resume --queue have queued."
_RUN_HELP = "a waiting run's place in the list, or its folder"
_PAUSED = "The queue is paused. To carry on: trickletune queue resume"


def add_queue_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    """Add the `queue` command, which by itself lists the queue."""
    parser = commands.add_parser("queue", help=_HELP, description=_HELP, allow_abbrev=False)
    parser.set_defaults(command=_list, json=False)
    actions = parser.add_subparsers(metavar="ACTION")
    listing, move, remove, pause, *_ = (
        add_command(actions, run) for run in (_list, _move, _remove, _pause, _resume, _skip, _wait)
    )
    pause.add_argument("--now", action="store_true", help="also pause the run that is training")
    listing.add_argument("--json", action="store_true", help="print JSON")
    for sub in (move, remove):
        sub.add_argument("run", metavar="RUN", help=_RUN_HELP)
    move.add_argument("place", type=int, metavar="PLACE", help="its new place; 1 starts next")


def print_queued(run: Run) -> None:
    """Say that a run has been queued. Its folder alone goes to stdout, for a script."""
    queue = read_queue()
    place = f", in place {place_of}" if (place_of := queue.place_of(run.folder)) else ""
    say(f"{label_of(run).name} is queued{place}. You can close this terminal. To see the queue: trickletune queue")
    if queue.paused:
        say(_PAUSED)
    print(run.folder)


def _list(arguments: argparse.Namespace) -> None:
    """List the queue, and set it going again if the computer has been restarted."""
    queueing.keep_going()
    queue = stored_queue()
    runs = queueing.queued_runs(queue)
    if arguments.json:
        print(json.dumps({"paused": queue.paused, "runs": list(map(asdict, runs))}, indent=2, default=str))
    else:
        _print_runs(runs)


def _print_runs(runs: list[queueing.QueuedRun]) -> None:
    for each in runs:
        facts = ", ".join(filter(None, [each.project, each.model, each.data]))
        print(f"{each.place or '-':<4}{each.name}: {each.state}", *filter(None, [facts]), each.folder, sep="\n    ")
    if not runs:
        print("The queue is empty. To add a run: trickletune train --queue ...")
    if read_queue().paused:
        print(_PAUSED)


def _print_queue() -> None:
    _print_runs(queueing.queued_runs(stored_queue()))


def _chosen_folder(arguments: argparse.Namespace) -> Path:
    is_a_place = arguments.run.isdecimal() and len(arguments.run) < 10
    return queueing.folder_at(int(arguments.run)) if is_a_place else Path(arguments.run).resolve()


def _move(arguments: argparse.Namespace) -> None:
    """Give a waiting run another place."""
    queueing.move_in_queue(_chosen_folder(arguments), arguments.place)
    _print_queue()


def _remove(arguments: argparse.Namespace) -> None:
    """Take a waiting run out. If it has not begun, and is not in a folder that you named, it is deleted."""
    print(queueing.remove_from_queue(_chosen_folder(arguments)))


def _pause(arguments: argparse.Namespace) -> None:
    """Have no further run start. One that is training goes on, unless --now is given."""
    queueing.pause_queue(arguments.now)
    _print_queue()


def _resume(arguments: argparse.Namespace) -> None:
    """Carry on after a pause, beginning with the run that was paused, if one was."""
    queueing.resume_queue()
    _print_queue()


def _skip(arguments: argparse.Namespace) -> None:
    """Stop the run that is training, which keeps what it has learned. The next one then starts."""
    queueing.skip_in_queue()
    say("The run that is training will save what it has learned, and stop.")


def _wait(arguments: argparse.Namespace) -> None:
    """Wait until the queue is empty or paused. Ctrl-C ends only the wait."""
    queueing.wait_for_queue(lambda runs: say("; ".join(f"{each.name}: {each.state}" for each in runs)))
    _print_queue()
