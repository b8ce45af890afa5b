"""Implements `trickletune chat`: one reply to `--prompt`, or a conversation on stdin."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from trickletune.engine.api.conversation import ChatKeywords, Conversation, read_keywords
from trickletune.engine.errors import UserError
from trickletune.engine.flags import add_command, add_run, add_step, settings_from_flags
from trickletune.engine.inference.tasks import answer_once
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.result import Result
from trickletune.engine.runs.strength import AS_TRAINED, STRENGTH
from trickletune.engine.workers.chat_client import verified_weights

_HELP = "Type a message. /retry gives another reply, /new starts again, Ctrl-C stops a reply, and /quit ends the chat."
_PROMPT = "> "


def add_chat_command(commands: "argparse._SubParsersAction[Any]") -> None:
    chat = add_command(commands, _chat)
    add_run(chat, "device", "memory_gib")
    add_step(chat)
    chat.add_argument("--prompt", help="print the reply to this; without it, each line of stdin is a message")
    chat.add_argument("--base", action="store_true", help="reply as the model did before training")
    chat.add_argument("--system", metavar="TEXT", help="the system prompt, in place of the run's own")
    chat.add_argument("--strength", type=float, default=AS_TRAINED, metavar="S", help=STRENGTH.help)
    chat.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    remember = "whether the model sees earlier messages; by default it does, unless it was taught single questions"
    chat.add_argument("--remember", action=argparse.BooleanOptionalAction, help=remember)
    sampling = chat.add_argument_group("sampling", "Without these, each token is the most likely one.")
    sampling.add_argument("--temperature", type=float, metavar="T", help="higher is more varied; 0 is greedy")
    sampling.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    sampling.add_argument("--seed", dest="sampling_seed", type=int, metavar="N", help="makes sampling repeatable")


def _chat(arguments: argparse.Namespace) -> None:
    """Converse with the tuned model, or print its reply to one prompt."""
    if arguments.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more.")
    names = ("base", "system", "step", "strength", "max_new_tokens", "temperature", "top_p")
    given = {name: getattr(arguments, name) for name in names} | {"seed": arguments.sampling_seed}
    run, keywords = Run(arguments.run), cast("ChatKeywords", given | settings_from_flags(arguments))
    if arguments.prompt is None:
        with Conversation(run, keywords, arguments.remember, _note) as conversation:
            if conversation.tuned_weights:
                _note(f"The replies are from {Result(run, conversation.tuned_weights).description}.")
            if arguments.remember is None and not conversation.remembers:
                _note("It was taught single questions, so it answers each alone. --remember shows it the earlier ones.")
            _converse(conversation)
        return
    base, options, changes = read_keywords(keywords)
    tuned_weights = verified_weights(run, options, base, _note)
    reply = answer_once(run.folder, tuned_weights, [{"role": "user", "content": arguments.prompt}], options, changes)
    if tuned_weights:
        _note(f"The reply is from {Result(run, tuned_weights).description}.")
    print(reply)


def _note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _converse(conversation: Conversation) -> None:
    """Reply to each line. At a terminal, neither Ctrl-C in a reply nor a refused message ends the conversation."""
    at_a_terminal = sys.stdin.isatty()
    for line in _typed_lines() if at_a_terminal else _piped_lines():
        try:
            match line.strip():
                case "/quit":
                    return
                case "/help":
                    _note(_HELP)
                case "/new":
                    conversation.messages.clear()
                case "/retry":
                    _print_reply(conversation.stream_retry())
                case message if message:
                    _print_reply(conversation.stream(message))
        except (UserError, KeyboardInterrupt) as error:
            if not at_a_terminal:
                raise
            _note(f"\n{error}".rstrip(" "))


def _print_reply(pieces: Iterator[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows' console edits lines by itself
        import readline  # noqa: F401 (importing it gives `input` line editing and a history)
    _note(_HELP)
    with suppress(EOFError):
        while True:
            yield input(_PROMPT if sys.stdout.isatty() else "")


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    try:
        yield from sys.stdin
    except UnicodeDecodeError:
        raise UserError("The messages on stdin are not in UTF-8. Save them in that encoding.") from None
