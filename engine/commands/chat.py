"""Implements `trickletune chat`."""

import argparse
import sys
from typing import Any

from trickletune.engine.errors import UserError
from trickletune.engine.flags import (
    add_command,
    add_run,
    add_step,
    settings_from_flags,
)
from trickletune.engine.generation.options import Sampling
from trickletune.engine.inference.chat import open_answerer
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_before_use
from trickletune.engine.runs.result import result_of


def add_chat_command(commands: "argparse._SubParsersAction[Any]") -> None:
    chat = add_command(commands, _chat)
    add_run(chat, "device", "memory_gib")
    add_step(chat)
    chat.add_argument("--prompt", required=True)
    chat.add_argument("--base", action="store_true", help="reply as the model did before training")
    chat.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    sampling = chat.add_argument_group("sampling", "Without these, each token is the most likely one.")
    sampling.add_argument("--temperature", type=float, metavar="T", help="higher is more varied; 0 is greedy")
    sampling.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    sampling.add_argument("--seed", dest="sampling_seed", type=int, metavar="N", help="makes sampling repeatable")


def _chat(arguments: argparse.Namespace) -> None:
    """Print the tuned model's reply: the most likely one, or a sample."""
    if arguments.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more.")
    sampling = Sampling(temperature=arguments.temperature, top_p=arguments.top_p, seed=arguments.sampling_seed)
    run = Run(arguments.run)
    for repair in check_before_use(run, result=not arguments.base and arguments.step is None):
        print(repair, file=sys.stderr)
    result = None if arguments.base else result_of(run, arguments.step)
    answerer = open_answerer(run, result, **settings_from_flags(arguments))
    [reply] = answerer.answer([[{"role": "user", "content": arguments.prompt}]], arguments.max_new_tokens, sampling)
    if result:
        print(f"The reply is from {result.description}.", file=sys.stderr)
    print(reply)
