"""Implements `trickletune questions` and `trickletune prompt`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trickletune.engine.commands.progress import showing_progress
from trickletune.engine.console import say
from trickletune.engine.errors import UserError, error_text
from trickletune.engine.export.system_prompt import prompt_advice
from trickletune.engine.flags import add_command, add_flags
from trickletune.engine.settings import RULES, SOURCE_RULES
from trickletune.engine.tasks import as_typed

if TYPE_CHECKING:
    from trickletune.engine.api.documents import Documents

_READING = ("encoding", "mask_private", "use")
_WRITER = ("model", "server", "server_model", "device", "memory_gib")
_CARRIES_ON = "What has been written is kept, and the same command carries on from there."


def add_document_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    questions, prompt = add_command(commands, _questions), add_command(commands, _prompt)
    for sub in (questions, prompt):
        sub.add_argument("documents", nargs="+", metavar="DOCUMENT", help="files, or folders of files")
        add_flags(sub, {name: SOURCE_RULES[name] for name in _READING})
    questions.add_argument("--out", type=Path, required=True, metavar="FILE.jsonl", help="a new file, or one to update")
    questions.add_argument("--model", help="a chat model for our own engine to run; the best at hand unless set")
    questions.add_argument(
        "--server", metavar="URL", help="an OpenAI-compatible server; TRICKLETUNE_SERVER_KEY is its key"
    )
    questions.add_argument("--server-model", metavar="NAME", help="the server's model")
    questions.add_argument("--plan", action="store_true", help="only say who would write, and for how long")
    add_flags(questions, {name: RULES[name] for name in ("device", "memory_gib")})
    prompt.add_argument("--ollama", metavar="NAME", help="add it to Ollama under this name, and do not print it")
    prompt.add_argument("--model", metavar="BASE", help="with --ollama, the model there that gets the prompt")


def _documents(arguments: argparse.Namespace) -> "Documents":
    from trickletune.engine.api.documents import Documents  # whose HTTP clients other commands should not wait for

    return Documents(arguments.documents, **{name: getattr(arguments, name) for name in _READING})


def _questions(arguments: argparse.Namespace) -> None:
    """Have a model write questions and answers from documents. Training on those teaches their facts."""
    documents = _documents(arguments)
    choices = {name: value for name in _WRITER if (value := getattr(arguments, name)) is not None}
    writing = documents.writing(arguments.out, **choices)
    plan, tell = writing.plan(), print if arguments.plan else say
    tell(f"{plan.verdict} {plan.privacy}" if plan.requests else plan.verdict)
    if advice := prompt_advice(documents.library):
        tell(f"{advice} To get that: {as_typed(['trickletune', 'prompt', *arguments.documents])}")
    if arguments.plan:
        return
    try:
        with showing_progress() as show:
            written = writing.write(arguments.out, show)
    except KeyboardInterrupt:
        say(f"Paused. {_CARRIES_ON}")
        raise
    except (UserError, OSError) as error:
        raise UserError(f"{error_text(error)} {_CARRIES_ON if arguments.out.exists() else ''}".strip()) from error
    print(f"{written.sentence} Wrote {arguments.out}", *written.lines(), sep="\n")


def _prompt(arguments: argparse.Namespace) -> None:
    """Print a system prompt that holds some short documents, from which a model answers with no training."""
    if bool(arguments.ollama) != bool(arguments.model):
        raise UserError("To add it to Ollama, give both --ollama NEW_NAME and --model with one of Ollama's models.")
    documents = _documents(arguments)
    for note in documents.library.passed_over:
        say(note)
    if not arguments.ollama:
        print(documents.system_prompt())
        return
    documents.add_to_ollama(arguments.ollama, arguments.model)
    print(f"Added {arguments.ollama} to Ollama. Chat with it there: ollama run {arguments.ollama}")
