"""The `trickletune` command: thin wrappers over the calls that the app and notebooks make."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.console import RunPrinter, print_computer, print_plan
from engine.data.report import Report
from engine.errors import UserError, explain_os_error
from engine.hardware.computer import describe_computer
from engine.job import TrainingJob, create_run, raise_if_failed
from engine.runs.chat import reply
from engine.runs.folder import Run
from engine.runs.resuming import rewind
from engine.runs.worker import work
from engine.settings import RULES, SOURCE_RULES, Rule, Settings, Source, read_settings_file

OpenApp = Callable[[int | None, bool], None]
"""Serves the app on a port, perhaps opening a browser. Passed in, since the engine never imports the interface."""

_INTERRUPTED = 130
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # which JSON leaves raw in a string
_READING = {name: rule for name, rule in SOURCE_RULES.items() if name not in ("path", "share")}


def main(open_app: OpenApp, argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command is None:
            open_app(arguments.port, not arguments.no_browser)
            return 0
        status: int | None = arguments.command(arguments)
        return status or 0
    except BrokenPipeError:  # as in `trickletune data FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        print(explain_os_error(error) if isinstance(error, OSError) else error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trickletune",
        description="Fine-tune a language model on this computer. With no command, opens the app.",
        allow_abbrev=False,
    )
    parser.add_argument("--port", type=int, help="the app's port; the first free one from 7860 unless set")
    parser.add_argument("--no-browser", action="store_true", help="do not open a browser")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            run.__name__.strip("_"), help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.set_defaults(command=run)
        return sub

    hardware, estimate, data, train, resume, chat = map(command, (_hardware, _estimate, _data, _train, _resume, _chat))
    for sub in (hardware, estimate):
        sub.add_argument("--json", action="store_true", help="print JSON")
    for sub in (estimate, train):
        sub.add_argument("--settings", type=Path, metavar="FILE", help="a JSON file of settings; flags override it")
        _add_flags(sub, RULES)
    data.add_argument("path", nargs="*", metavar="FILE", help="files, or folders of files")
    _add_flags(data, _READING | {"system_prompt": RULES["system_prompt"]})
    for sub in (resume, chat):
        sub.add_argument("run", type=Path, help="the run's folder")
        _add_flags(sub, {name: RULES[name] for name in ("device", "memory_gib")})
    chat.add_argument("--prompt", required=True)
    chat.add_argument("--base", action="store_true", help="reply without the adapter")
    chat.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    return parser


def _add_flags(parser: argparse.ArgumentParser, rules: dict[str, Rule]) -> None:
    for name, rule in rules.items():
        flag = f"--{name.replace('_', '-')}"
        if rule.kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=rule.help)
        else:
            parser.add_argument(flag, type=rule.kind, metavar="|".join(rule.choices) or None, help=rule.help)


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in RULES and value is not None}


def _settings(arguments: argparse.Namespace) -> Settings:
    stored = read_settings_file(arguments.settings) if arguments.settings else {}
    flags = _given(arguments)
    return Settings.from_json(stored | flags | ({"sources": []} if "data" in flags else {}))


def _hardware(arguments: argparse.Namespace) -> None:
    """Show what this computer has."""
    computer = describe_computer()
    if arguments.json:
        print(json.dumps(asdict(computer), indent=2))
    else:
        print_computer(computer)


def _estimate(arguments: argparse.Namespace) -> None:
    """Say whether a run would fit, before anything is downloaded."""
    plan = TrainingJob(_settings(arguments)).plan()
    if arguments.json:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        print_plan(plan)


def _data(arguments: argparse.Namespace) -> None:
    """Print a file's examples as they are understood, one JSON object a line."""
    how = {name: getattr(arguments, name) for name in _READING}
    report = Report()
    sources = [Source(path=path, **how) for path in arguments.path or [None]]
    for _, row in report.read(sources, arguments.system_prompt):
        print(row.identity.decode().translate(_LINE_BREAKS))
    print(*report.lines(), sep="\n", file=sys.stderr)


def _train(arguments: argparse.Namespace) -> int:
    """Train in the foreground. Ctrl-C saves, and stops."""
    return _work(create_run(_settings(arguments)))


def _resume(arguments: argparse.Namespace) -> int:
    """Carry on a stopped or interrupted run from its last checkpoint."""
    run = Run(arguments.run)
    if run.is_finished:
        print(f"This run has already finished. The adapter is in {run.adapter}", file=sys.stderr)
        return 0
    rewind(run, **_given(arguments))
    return _work(run)


def _work(run: Run) -> int:
    ending = work(run, RunPrinter(run))
    try:
        raise_if_failed(ending)
    except RuntimeError as fault:  # its traceback is in the run's log
        print(fault, file=sys.stderr)
        return 1
    return 0 if ending["kind"] == "finished" else _INTERRUPTED


def _chat(arguments: argparse.Namespace) -> None:
    """Print the tuned model's most likely reply."""
    if arguments.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more.")
    print(reply(Run(arguments.run), arguments.prompt, arguments.base, arguments.max_new_tokens, **_given(arguments)))
