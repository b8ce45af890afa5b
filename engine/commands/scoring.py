"""Implements `trickletune score` and `trickletune apply`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trickletune.engine.api.applying import apply_run
from trickletune.engine.api.scoring import score_run, write_base_answers
from trickletune.engine.commands.progress import showing_progress
from trickletune.engine.data.formats.records import excerpt
from trickletune.engine.flags import add_command, add_run, add_step, settings_from_flags
from trickletune.engine.inference.scoring.wording import (
    TASK_NAMES,
    forgetting_sentence,
    metric_rows,
    mistakes,
    varied_sample,
)
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.scorecard import TASKS, Scorecard
from trickletune.engine.runs.strength import AS_TRAINED, STRENGTH
from trickletune.engine.tasks import as_typed

_SAMPLES_SHOWN, _MISTAKES_SHOWN, _WIDTH = 3, 10, 200


def add_scoring_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    score, apply, rehearse = (add_command(commands, each) for each in (_score, _apply, _rehearse))
    for sub in (score, apply, rehearse):
        add_run(sub, "device", "memory_gib")
    for sub in (score, apply):
        add_step(sub)
        sub.add_argument("--max-new-tokens", type=int, metavar="N", help="from the examples' replies unless set")
    score.add_argument("--data", dest="file", type=Path, help="a test file, in place of the held-out examples")
    score.add_argument("--task", choices=TASKS, help="what the replies are, from now on; recognised unless set")
    score.add_argument("--json", action="store_true", help="print JSON")
    apply.add_argument("--data", dest="file", type=Path, required=True, help="CSV, XLSX or JSON Lines")
    apply.add_argument(
        "--out", dest="output", metavar="FILE", type=Path, required=True, help="a new .csv, .tsv, .xlsx or .jsonl"
    )
    apply.add_argument("--prompt-column", dest="column", metavar="C", help="the column that holds the questions")
    apply.add_argument("--strength", type=float, default=AS_TRAINED, metavar="S", help=STRENGTH.help)
    rehearse.add_argument("--out", dest="output", metavar="FILE", type=Path, required=True, help="a new .jsonl")


def _score(arguments: argparse.Namespace) -> None:
    """Have the base model and the tuned one answer a test, and say whether the tuning helped."""
    choices = {name: getattr(arguments, name) for name in ("step", "task", "max_new_tokens")}
    run = Run(arguments.run)
    with showing_progress() as show:
        card = score_run(run, data=arguments.file, on_working=show, **choices, **settings_from_flags(arguments))
    if arguments.json:
        print(json.dumps(card.to_json(), indent=2))
    else:
        print(*_card_lines(card, run), sep="\n")


def _apply(arguments: argparse.Namespace) -> None:
    """Answer or label each row of a file. After an interruption, the same command carries on."""
    choices = {name: getattr(arguments, name) for name in ("step", "strength", "max_new_tokens")}
    choices |= settings_from_flags(arguments)
    with showing_progress() as show:
        applied = apply_run(
            Run(arguments.run),
            arguments.file,
            arguments.output,
            prompt_column=arguments.column,
            on_working=show,
            **choices,
        )
    print(f"{applied.sentence} Wrote {applied.path}", *applied.notes, sep="\n")


def _rehearse(arguments: argparse.Namespace) -> None:
    """Write the base model's answers to general questions. A run that also learns those forgets less."""
    with showing_progress() as show:
        count = write_base_answers(
            Run(arguments.run), arguments.output, on_working=show, **settings_from_flags(arguments)
        )
    print(f"Wrote {count} answers to {arguments.output}. Add that file to the data, and train again.")


def _card_lines(card: Scorecard, run: Run) -> Iterator[str]:
    yield from filter(None, [card.verdict.sentence, card.verdict.advice])
    if forgetting := forgetting_sentence(card):
        command = as_typed(["trickletune", "rehearse", str(run.folder), "--out", "general.jsonl"])
        yield f"{forgetting} To get the base model's own answers to mix in: {command}"
    rows = [(f"{TASK_NAMES[card.task]}, {card.examples:,} examples", "Before", "After"), *metric_rows(card)]
    width = max(len(name) for name, _, _ in rows)
    yield ""
    yield from (f"{name:<{width}}{before:>9}{after:>9}" for name, before, after in rows)
    yield from card.notes
    wrong = mistakes(card)
    lists = {
        "A sample": varied_sample(card, _SAMPLES_SHOWN),
        f"Mistakes ({len(wrong):,}; --json has every example)": wrong[:_MISTAKES_SHOWN],
    }
    for title, indices in lists.items():
        yield from ["", f"{title}:"] * bool(indices)
        for row in map(card.rows.__getitem__, indices):
            yield f"  {_printable(row.question)}"
            for side, text in (("expected", row.expected), ("before", row.base), ("after", row.tuned)):
                yield f"    {side:<10}{_printable(text)}"


def _printable(text: str) -> str:
    """Return the start of a text on one line, without characters that would command the terminal."""
    return "".join(filter(str.isprintable, excerpt(text, _WIDTH)))
