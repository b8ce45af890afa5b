"""Answers a batch of questions so that an interruption loses none of the answers that were finished.

Using this module imports torch, so only tasks may do so. The caller holds the device.
"""

from collections.abc import Sequence
from dataclasses import replace

from trickletune.engine.inference.answers import Answer, Journal, Question
from trickletune.engine.inference.chat import RunChat
from trickletune.engine.inference.progress import OnShare
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.inference.scoring.parsing import end_of_reasoning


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
