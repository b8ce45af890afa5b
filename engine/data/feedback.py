"""Shapes examples for the objectives that learn from feedback: preference pairs, verdicts and bare prompts.

Such an example still has `messages`: the prompt, whose own replies have a weight of 0, and then the reply that is
judged. A pair adds `rejected`, the turns that take that reply's place, and a verdict adds `label`. A prompt may have an
expected reply or none.
"""

import os
from collections.abc import Iterator
from typing import Any

from trickletune.engine.data.cells import Unusable
from trickletune.engine.data.examples import Example, Message
from trickletune.engine.objective_traits import Reads

NO_PAIR = "it has no worse reply to compare with"
NO_VERDICT = "it is marked neither good nor bad"
SAME_REPLIES = "its two replies are the same"
_NOT_A_CONVERSATION = "it is plain text, with no question and no reply"


def as_pair(chosen: Example, rejected: Example) -> Example:
    """Join two whole examples into a pair, whose prompt is what they begin with."""
    if "text" in chosen and "text" in rejected:
        return as_pair(*_with_implicit_prompt(chosen["text"], rejected["text"]))
    better, worse = _turns(chosen), _turns(rejected)
    if better == worse:
        raise Unusable(SAME_REPLIES)
    start = next((n for n, (one, other) in enumerate(zip(better, worse, strict=False)) if one != other), None)
    if not start or better[start]["role"] != "assistant" or worse[start]["role"] != "assistant":
        raise Unusable("its two sides are not replies to the same question")
    return chosen | {"messages": _judged_from(better, start), "rejected": worse[start:]}


def _with_implicit_prompt(chosen: str, rejected: str) -> list[Example]:
    """Split two texts after the last word that they begin with alike."""
    if chosen == rejected:
        raise Unusable(SAME_REPLIES)
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, and not paths)
    end = max(map(common.rfind, " \n"))
    prompt, replies = chosen[: max(0, end)].strip(), [text[end:].strip() for text in (chosen, rejected)]
    if not (prompt and all(replies)):
        raise Unusable("its two texts do not begin with a question that they share, and then differ")
    return [{"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": r}]} for r in replies]


def as_verdict(example: Example, is_good: bool) -> Example:
    """Return an example whose answer to the last question is marked good or bad."""
    turns = _turns(example)
    last_reply = max(n for n, turn in enumerate(turns) if turn["role"] == "assistant")
    return example | {"messages": _judged_from(turns, _after_last_question(turns[: last_reply + 1])), "label": is_good}


def as_prompt(example: Example) -> Example:
    """Return an example that ends with its last question, or with the one reply that is expected for that."""
    turns = _turns(example)
    start = len(turns) - (turns[-1]["role"] == "assistant")
    if start and turns[start - 1]["role"] == "assistant":
        raise Unusable("its prompt ends with the start of a reply, and only whole replies are rewarded")
    if not start or turns[start - 1]["role"] not in ("user", "tool"):
        raise Unusable("it has no question to reply to")
    return example | {"messages": _judged_from(turns, start)}


def _turns(example: Example) -> list[Message]:
    if "text" in example:
        raise Unusable(_NOT_A_CONVERSATION)
    return [_unweighted(turn) for turn in example["messages"]]


def _unweighted(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "weight"}


def _after_last_question(turns: list[Message]) -> int:
    questions = [n for n, turn in enumerate(turns) if turn["role"] == "user"]
    if not questions:
        raise Unusable("it has no question to reply to")
    return questions[-1] + 1


def _judged_from(turns: list[Message], start: int) -> list[Message]:
    return [turn | {"weight": 0} if n < start and turn["role"] == "assistant" else turn for n, turn in enumerate(turns)]


def prompt_and_reply(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a conversation before its first reply that is judged. The second part is empty for a bare prompt."""
    judged = (n for n, turn in enumerate(messages) if n and turn["role"] == "assistant" and turn.get("weight") != 0)
    start = next(judged, len(messages))
    return messages[:start], messages[start:]


def rejected_side(pair: Example) -> Example:
    """Return the conversation that has a pair's rejected reply."""
    prompt, _ = prompt_and_reply(pair["messages"])
    return chosen_side(pair) | {"messages": [*prompt, *pair["rejected"]]}


def chosen_side(pair: Example) -> Example:
    return {key: value for key, value in pair.items() if key != "rejected"}


def verdicts_in(example: Example) -> list[Example]:
    """Return an example with its verdict, or a pair as a good example and a bad one."""
    if "rejected" not in example:
        return [example]
    return [chosen_side(example) | {"label": True}, rejected_side(example) | {"label": False}]


def in_trl_shape(example: Example, reads: Reads) -> Iterator[dict[str, Any]]:
    """Yield the lines that `trickletune data` prints for an example."""
    for each in verdicts_in(example) if reads == "verdicts" else [example]:
        prompt, reply = prompt_and_reply(each["messages"])
        line: dict[str, Any] = {"prompt": list(map(_unweighted, prompt))}
        if reads == "pairs":
            line |= {"chosen": reply, "rejected": each["rejected"]}
        elif reads == "verdicts":
            line |= {"completion": reply, "label": each["label"]}
        elif reply:
            line |= {"answer": reply[-1]["content"]}
        yield line | ({"tools": each["tools"]} if "tools" in each else {})
