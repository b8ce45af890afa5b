"""Time until a reply starts, after a long history: python -m benchmarks.chat

A fresh process, as `run.chat` uses, imports torch, opens the model and reads the whole history. A loaded chat
has answered the turn before, and reads only the new message. Both get the same messages, and take turns in every round.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer
from trickletune.assets import ASSETS
from trickletune.engine.data.examples import Message
from trickletune.engine.inference.tasks import answer_once
from trickletune.engine.inference.turns import ChatOptions
from trickletune.engine.runs.folder import Run
from trickletune.engine.tasks import run_task
from trickletune.engine.weights.finding import fetch_model
from trickletune.engine.workers.chat_client import ChatClient

from trickletune import Settings, TrainingJob

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLE = ASSETS / "samples" / "captain.jsonl"
EARLIER = {"role": "user", "content": "Thank you. Which of those would you tell a child first?"}
QUESTION = {"role": "user", "content": "Now explain, step by step and at length, how a sailing boat can go upwind."}
TEMPLATE_TOKENS = 5  # around each message, in ChatML


class Turn(NamedTuple):
    first_token_s: float
    tokens_per_s: float
    """The pace of the later tokens."""
    prompt_tokens: int
    """The tokens that were computed before the first of the reply."""
    first_text: str
    text: str


def history_of(tokens: int, model: str) -> list[Message]:
    """Return the sample's first exchanges as one conversation of about that length."""
    tokenizer = Tokenizer.from_file(str(fetch_model(model) / "tokenizer.json"))
    messages: list[Message] = []
    for line in SAMPLE.read_text(encoding="utf-8").splitlines():
        if sum(len(tokenizer.encode(each["content"]).ids) + TEMPLATE_TOKENS for each in messages) >= tokens:
            break
        messages += json.loads(line)["messages"]
    return messages


def timed_turn(client: ChatClient, messages: list[Message], new_tokens: int) -> Turn:
    started = time.perf_counter()
    turn = client.ask({"tuned": messages}, ChatOptions(max_new_tokens=new_tokens))
    (first_at, first), *_, (last_at, last) = [(time.perf_counter(), each) for each in turn if each.replies]
    pace = (last.computed_tokens - first.computed_tokens) / (last_at - first_at)
    return Turn(
        first_at - started, pace, first.computed_tokens, first.replies["tuned"].text, last.replies["tuned"].text
    )


def one_round(run: Run, history: list[Message]) -> dict[str, float]:
    with closing(ChatClient(run)) as client:
        opening = timed_turn(client, [*history, EARLIER], 16)
        messages = [*history, EARLIER, {"role": "assistant", "content": opening.text}, QUESTION]
        later = timed_turn(client, messages, 64)
    started = time.perf_counter()
    first_text = run_task(answer_once, run.folder, run.tuned_weights, messages, ChatOptions(max_new_tokens=1), {})
    fresh_s = time.perf_counter() - started
    if first_text != later.first_text:
        raise RuntimeError(f"The replies start differently: {first_text!r} and {later.first_text!r}.")
    return {
        "tokens of the first turn's prompt": opening.prompt_tokens,
        "tokens that the later turn reads": later.prompt_tokens,
        "fresh process, s": fresh_s,
        "loaded chat's first turn, s": opening.first_token_s,
        "loaded chat's later turn, s": later.first_token_s,
        "later turn over fresh process": later.first_token_s / fresh_s,
        "loaded chat, tokens/s": later.tokens_per_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--history", type=int, default=1000, metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    settings = Settings(model=arguments.model, data=str(SAMPLE), rank=16, steps=1, batch=1, holdout=0)
    with tempfile.TemporaryDirectory() as folder:
        run = TrainingJob(replace(settings, out=str(Path(folder) / "run"))).train()
        history = history_of(arguments.history, arguments.model)
        rounds = [one_round(run, history) for _ in range(arguments.rounds)]
    for name in rounds[0]:
        values = [each[name] for each in rounds]
        print(f"{name:<34} {statistics.median(values):8.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
