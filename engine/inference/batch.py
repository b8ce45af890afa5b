"""Answers a batch of questions so that an interruption loses none of the answers that were finished.

Using this module imports torch, so only tasks may do so.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from trickletune.engine.data.reply_parsing import end_of_reasoning
from trickletune.engine.inference.answers import Answer, Journal, Question
from trickletune.engine.inference.chat import RunChat
from trickletune.engine.inference.progress import OnShare, Working, holding_device
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.inference.request import BatchRequest
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.result import Result, result_of
from trickletune.engine.tasks import Publish


@contextmanager
def opened_for(request: BatchRequest, publish: Publish[Working]) -> Iterator[tuple[Result, RunChat]]:
    """Take the device, and only then import torch. Yield the result that is asked for, and its model."""
    result, chat = result_of(Run(request.run), request.step), None
    with holding_device(request.device, publish, request.in_background, lambda: chat.device_bytes if chat else 0):
        yield result, (chat := RunChat(result.run, result.tuned_weights, **request.changes))


def answer_all(chat: RunChat, questions: Sequence[Question], journal: Journal, on_share: OnShare) -> list[Answer]:
    """Return each question's answer. Only those that the journal lacks are generated, and each joins it as it ends."""
    missing = list({journal.key_of(each): each for each in questions if each not in journal}.values())
    for answered in chat.passes(missing) if missing else ():
        journal.add((missing[index], answer) for index, answer in answered.ended.items())
        on_share(answered.share)
    return [journal[question] for question in questions]


def label_question(prompter: Prompter, asked: Question, written: Answer | None, labels: tuple[str, ...]) -> Question:
    """Return the question of which label is likeliest. A model that was taught to reason first chooses after that."""
    reasoning = written.text[: end_of_reasoning(written.text)] if written and prompter.thinking else ""
    ids = asked.ids + prompter.format.encoder.encode_more(f"{reasoning}\n\n" if reasoning else "")
    return replace(asked, ids=ids, max_new_tokens=0, labels=labels)
