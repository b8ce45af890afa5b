"""The replies of the Try tab and of the Python API, as tasks. Each imports torch only in its own process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trickletune.engine.data.examples import Message
from trickletune.engine.generation.options import Sampling
from trickletune.engine.runs.folder import Run
from trickletune.engine.tasks import Publish

_HELD_OUT_REPLY_TOKENS = 64


@dataclass(frozen=True)
class Comparison:
    """The base model's and the tuned model's replies so far."""

    rows: list[list[str]]
    """For each question: the question, the base model's reply and the tuned model's reply."""
    seconds_left: float
    """The most time that the rest can take, or 0 while the pace is unknown."""


def answer(
    run: Path, tuned_weights: Path | None, prompt: str, max_new_tokens: int, sampling: Sampling, changes: dict[str, Any]
) -> str:
    """Return the reply of the run's model with these weights or, given none, of its base model."""
    from trickletune.engine.inference.chat import LocalAnswerer, RunChat

    answerer = LocalAnswerer(RunChat(Run(run), tuned_weights, **changes), base=tuned_weights is None)
    return answerer.answer([[{"role": "user", "content": prompt}]], max_new_tokens, sampling)[0]


def converse(
    publish: Publish[Comparison],
    run: Path,
    tuned_weights: Path,
    base: list[Message],
    tuned: list[Message],
    max_new_tokens: int,
) -> None:
    """Continue the base model's and the tuned model's conversations, which end in the same question."""
    from trickletune.engine.inference.chat import Prompt, RunChat

    chat = RunChat(Run(run), tuned_weights)
    prompts = [Prompt(chat.prompter.ids(base), base=True), Prompt(chat.prompter.ids(tuned), base=False)]
    for texts, left in chat.stream(prompts, max_new_tokens):
        publish(Comparison([[tuned[-1]["content"], *texts]], left))


def compare(publish: Publish[Comparison], run: Path, tuned_weights: Path) -> None:
    """Answer a few of the run's own prompts before and after tuning."""
    from trickletune.engine.inference.chat import Prompt, RunChat

    chat = RunChat(Run(run), tuned_weights)
    prompts = chat.prompts_to_show()
    both = [Prompt(ids, base) for ids, _ in prompts for base in (True, False)]
    for texts, left in chat.stream(both, _HELD_OUT_REPLY_TOKENS):
        rows = [[question, *texts[2 * index : 2 * index + 2]] for index, (_, question) in enumerate(prompts)]
        publish(Comparison(rows, left))
