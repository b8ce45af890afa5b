"""Turns settings into the commands' flags, and the flags that were given back into settings."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trickletune.engine.errors import UserError
from trickletune.engine.rules import Rule
from trickletune.engine.settings import RULES, SOURCE_RULES, Settings, Source, read_settings_file

Command = Callable[[argparse.Namespace], int | None]

_NOT_FLAGS = ("path", "share", "held_out", "corrections")
SOURCE_FLAGS = {name: rule for name, rule in SOURCE_RULES.items() if name not in _NOT_FLAGS}
_READING_FLAGS = {
    name: rule for name, rule in SOURCE_FLAGS.items() if name not in ("hub", "config", "split") and name not in RULES
}
# A test file is taken to be laid out like the data, so it is read with these choices of the data's.
_SHARED_WITH_TEST_DATA = (
    *("prompt_column", "context_column", "prompt_template", "response_column", "rejected_column", "text_column"),
    *("speaker", "reasoning", "mask_private", "use"),
)


def add_command(commands: "argparse._SubParsersAction[Any]", run: Command) -> argparse.ArgumentParser:
    """Add the subcommand that a function implements, under the function's name. Its docstring is the help."""
    parser: argparse.ArgumentParser = commands.add_parser(
        run.__name__.strip("_"), help=run.__doc__, description=run.__doc__, allow_abbrev=False
    )
    parser.set_defaults(command=run)
    return parser


def add_flags(parser: argparse._ActionsContainer, rules: dict[str, Rule]) -> None:
    """Add a flag for each setting. All default to None, so that a flag that was not given overrides nothing."""
    for name, rule in rules.items():
        flag = f"--{name.replace('_', '-')}"
        if rule.kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=rule.help)
        elif rule.takes_several:
            parser.add_argument(flag, action="append", metavar="NAME", help=f"{rule.help} May be repeated.")
        else:
            parser.add_argument(flag, type=rule.kind, metavar="|".join(rule.choices) or None, help=rule.help)


def add_run(parser: argparse.ArgumentParser, *settings: str) -> None:
    """Add the run's folder as an argument, and a flag for each of its settings that the command may change."""
    parser.add_argument("run", type=Path, help="the run's folder")
    add_flags(parser, {name: RULES[name] for name in settings})


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=int, metavar="N", help="that update's checkpoint, instead of the run's result")


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add `--settings`, a flag for every setting, and flags for how the data is read."""
    parser.add_argument("--settings", type=Path, metavar="FILE", help="a JSON file of settings; flags override it")
    add_flags(parser, RULES)
    reading = parser.add_argument_group("how the data is read")
    reading.add_argument("--test-data", metavar="FILE", help="Test on these examples, and never learn them.")
    add_flags(reading, _READING_FLAGS)


def settings_from_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given as flags."""
    return {name: value for name, value in vars(arguments).items() if name in RULES and value is not None}


def settings_from_file_and_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings file's values with the flags laid over them. `--data` replaces the file's sources."""
    stored = read_settings_file(arguments.settings) if arguments.settings else {}
    flags = settings_from_flags(arguments)
    return stored | flags | ({"sources": []} if "data" in flags else {})


def with_reading_flags(values: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    """Return settings' values with the flags for reading applied to every source, and with any test file added."""
    reading = {name: value for name in _READING_FLAGS if (value := getattr(arguments, name)) is not None}
    if not reading and arguments.test_data is None:
        return values
    sources = [asdict(source) | reading for source in Settings.from_json(values).all_sources]
    if not sources:
        raise UserError(
            f"--{next(iter(reading), 'test_data').replace('_', '-')} needs data to go with. Add --data FILE."
        )
    if arguments.test_data is not None:
        layout = {name: sources[0][name] for name in _SHARED_WITH_TEST_DATA}
        test_set = asdict(Source(path=arguments.test_data, held_out=True, **layout))
        sources = [*(source for source in sources if not source["held_out"]), test_set]
    return values | {"sources": sources, "data": None, "prompt_column": None, "response_column": None}
