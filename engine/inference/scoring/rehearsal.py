"""Has the base model answer general questions, so that a run which mixes those answers in forgets less.

This is self-distillation as rehearsal (Huang et al. 2024, arXiv:2403.01244): the model's own words pull it back towards
what it did before, and teach it nothing new.
"""

import re

from trickletune.engine.data.examples import Example
from trickletune.engine.inference.answers import Answer, Journal, Question
from trickletune.engine.inference.batch import answer_all
from trickletune.engine.inference.chat import RunChat
from trickletune.engine.inference.progress import OnShare
from trickletune.engine.inference.scoring.forgetting import general_prompt, rehearsal_questions
from trickletune.engine.inference.scoring.grading import is_repeating

_REPLY_TOKENS = 64
_WHOLE_SENTENCES = re.compile(r".*(?<!\d)[.!?](?=\s|\Z)", re.DOTALL)


def base_answers(chat: RunChat, journal: Journal, on_share: OnShare) -> list[Example]:
    """Return the answers as examples. One that reached its limit is cut back to its last whole sentence."""
    questions = rehearsal_questions()
    asked = [Question(general_prompt(chat.prompter, question), True, _REPLY_TOKENS) for question in questions]
    examples: list[Example] = []
    for question, reply in zip(questions, map(_usable, answer_all(chat, asked, journal, on_share)), strict=True):
        if reply and chat.prompter.continues:
            examples.append({"text": f"Question: {question}\nAnswer: {reply}"})
        elif reply:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            system = [{"role": "system", "content": chat.prompter.system}] if chat.prompter.system else []
            examples.append({"messages": system + turns})
    return examples


def _usable(answer: Answer) -> str:
    whole = _WHOLE_SENTENCES.match(answer.text)
    text = answer.text if answer.stopped else whole[0] if whole else ""
    return "" if is_repeating(text) else text.strip()
