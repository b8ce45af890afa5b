"""Implements `trickletune project correct` and `project corrections`. docs/corrections.md describes them."""

import argparse
import json
from typing import Any

from trickletune.engine.data.adapting import tools_as_text
from trickletune.engine.flags import add_command
from trickletune.engine.projects.corrections import corrections_of, keep_example, keep_preference, remove_correction
from trickletune.engine.projects.registry import project_named
from trickletune.engine.tasks import as_typed


def add_correction_commands(actions: "argparse._SubParsersAction[Any]") -> None:
    """Add the two commands among those of `project`."""
    correct, listing = add_command(actions, _correct), add_command(actions, _corrections)
    for sub in (correct, listing):
        sub.add_argument("project", metavar="NAME", help="the project's name")
    correct.add_argument("--prompt", required=True, metavar="TEXT", help="the user's message")
    correct.add_argument("--reply", required=True, metavar="TEXT", help="the reply that it should get")
    correct.add_argument("--rejected", metavar="TEXT", help="a worse reply, which makes this a preference")
    correct.add_argument("--system-prompt", metavar="TEXT", help="the data's usual one unless set")
    either = listing.add_mutually_exclusive_group()
    either.add_argument("--json", action="store_true", help="print each as a line of JSON")
    either.add_argument("--remove", type=int, metavar="N", help="remove the one with this number")


def _correct(arguments: argparse.Namespace) -> None:
    """Keep the right reply to a prompt, for the project's next runs to learn."""
    project = project_named(arguments.project)
    system = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    messages = [*system, {"role": "user", "content": arguments.prompt}]
    if arguments.rejected is None:
        count = keep_example(project, messages, arguments.reply)
    else:
        count = keep_preference(project, messages, arguments.reply, arguments.rejected)
    train = as_typed(["trickletune", "train", f"--project={project.name}"])
    print(f"Kept as correction {count:,}. To learn it: {train}")


def _corrections(arguments: argparse.Namespace) -> None:
    """List a project's corrections, or remove one."""
    project = project_named(arguments.project)
    if arguments.remove is not None:
        remove_correction(project, arguments.remove)
        print(f"Removed correction {arguments.remove:,}. Those after it have new numbers.")
        return
    corrections = corrections_of(project)
    for number, each in enumerate(corrections, 1):
        if arguments.json:
            print(json.dumps(each.to_json()))
            continue
        turns = [each.messages[-1], each.reply, *filter(None, [each.rejected])]
        for label, turn in zip((f"{number}. Prompt", "   Reply", "   Rejected"), turns, strict=False):
            print(f"{label}: {tools_as_text([turn], None)[0]['content']}")
    if not (corrections or arguments.json):
        print(f"{project.name} has no corrections.")
