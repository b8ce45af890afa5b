"""Turns a record into an example: `{"messages": [...]}`, perhaps with `tools`, or `{"text": ...}`.

Whatever shape a conversation arrives in (Alpaca, ShareGPT, a transcript), it leaves in OpenAI's. A reply's reasoning is
in its `reasoning_content`.
"""

import re
from typing import Any

from trickletune.engine.data.cells import Unusable, cell_text, is_binary, is_filled, parsed, words_in
from trickletune.engine.data.exchanges import Exchange
from trickletune.engine.data.fields import Fields
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.mapping import ColumnMapping
from trickletune.engine.data.names import CHOSEN, CONVERSATIONS, RESPONSES, SYSTEMS, TOOLS, is_reasoning
from trickletune.engine.data.reasoning import has_reasoning, split_reasoning, with_usual_spelling
from trickletune.engine.data.templated import (
    LONGEST_OPENING,
    MARKERS,
    keeps_markers,
    read_templated,
    without_special_tokens,
    without_stop_token,
)
from trickletune.engine.data.turns import NOT_TEXT, Message, text_of_parts, tools_in, turns_in

__all__ = ["Example", "Message", "to_example", "with_system_prompt"]

Example = dict[str, Any]

_MEDIA_COLUMN = re.compile(r"(image|img|picture|photo|video|audio)s?(_?(id|path|url|file|file_?name|name|\d))?s?")
_MEDIA_FILE = re.compile(r"\S+\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|mp4)", re.IGNORECASE)
# A tag that a question is about, as in "the <image> element", is no placeholder.
_PLACEHOLDER = re.compile(
    r"(?<!`)(?<!the )(?<!an )(?<!a )<(?:image|video|audio)(?:[ _]\d+)?>(?! (?:tag|element|and <|or <))(?!.{,200}</)"
    r"|<\|(?:image|image_\d+|image_pad|vision_start)\|>|<img>[^<]++</img>",
    re.DOTALL,
)
_THINKING_TAGS = re.compile(r"\s*<thinking>.*?</thinking>\s*", re.DOTALL)
_REASONERS = {"deepseek", "gemini", "r1"}
_SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
"""A column such as `reasoning` or `video` that holds one of these only says whether there was any."""


def to_example(
    fields: Fields, mapping: ColumnMapping, ledger: Ledger, with_reasoning: bool = True, needs_reply: bool = True
) -> Example:
    """Make an example from a row, or raise `Unusable`. Whatever of the row it leaves out is named in the ledger."""
    exchange = Exchange(fields, mapping, ledger)
    whole = _whole(fields, mapping, exchange, ledger) if mapping.whole else exchange.messages()
    if isinstance(whole, str):
        return {"text": "\n\n".join([*exchange.context(), *fields.settle(ledger), whole])}

    messages = [with_usual_spelling(turn) if turn["role"] == "assistant" else turn for turn in whole]
    _refuse_media(fields, mapping, messages, ledger)
    if messages[0]["role"] != "system" and (name := fields.first([n for n in SYSTEMS if n not in mapping.columns])):
        messages.insert(0, {"role": "system", "content": text_of_parts(fields, name).removeprefix("SYSTEM: ")})
        ledger.note(
            f"Where {fields.written(name)!r} is filled in, it is the system prompt. If it is not one, rename it."
        )
    _add_reasoning(fields, mapping, messages)
    if not with_reasoning:
        _remove_reasoning(messages, ledger)
    _clean(messages, keeps_special_tokens=ledger.wants(MARKERS))
    if needs_reply and not any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in messages[1:]):
        raise Unusable("it has no reply to learn")
    tools = tools_in(fields, name) if (name := fields.first(TOOLS)) else []
    _add_to_question(messages, [*(exchange.context() if mapping.whole else []), *fields.settle(ledger)], mapping)
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def with_system_prompt(example: Example, system_prompt: str | None) -> Example:
    """Return the example with this system prompt, if it is a conversation that has none of its own."""
    if not system_prompt or "text" in example or example["messages"][0]["role"] == "system":
        return example
    return example | {"messages": [{"role": "system", "content": system_prompt}, *example["messages"]]}


def _whole(fields: Fields, mapping: ColumnMapping, exchange: Exchange, ledger: Ledger) -> list[Message] | str:
    """Take the conversation or the plain text that a single column holds."""
    name = mapping.whole
    if name is None or name not in fields:
        raise Unusable("it is empty")
    messages = turns_in(fields, name, takes_bare_texts=name in CONVERSATIONS)
    if messages is None:
        value = parsed(fields.take(name)) if name in mapping.spelled else fields.take(name)
        found = read_templated(value, LONGEST_OPENING) if isinstance(value, str) else None
        if found and not keeps_markers(ledger):
            messages = found.messages
        elif name in CONVERSATIONS and not found:
            raise Unusable("its conversation is not a list of turns")
        else:
            return value if found else _plain_text(value)
    if messages and messages[-1]["role"] == "assistant" and not _says_something(messages[-1]):
        if reply := fields.first((*CHOSEN, *RESPONSES)):  # the conversation ends by opening the reply
            return [*messages[:-1], *exchange.replies(reply)]
    elif messages and messages[-1]["role"] != "assistant" and (reply := fields.first((*CHOSEN, *RESPONSES))):
        replies = exchange.replies(reply)
        return messages + replies if replies[0]["role"] == "assistant" else replies
    if not messages:
        raise Unusable("it is empty")
    return messages


def _plain_text(value: Any) -> str:
    """Return a cell as plain text. A list of sentences or paragraphs gives a line for each."""
    is_flat = isinstance(value, list) and all(isinstance(item, str) for item in value)
    text = without_special_tokens(words_in(value) if is_flat else cell_text(value))
    if not is_filled(text):
        raise Unusable("it is empty")
    return text


def _says_something(message: Message) -> bool:
    return is_filled(message["content"]) or "tool_calls" in message


def _refuse_media(fields: Fields, mapping: ColumnMapping, messages: list[Message], ledger: Ledger) -> None:
    """Skip a row that asks about a picture or a sound, which a text model would learn to describe without seeing it."""
    questions = [turn["content"] for turn in messages if turn["role"] == "user"]
    is_asked_about = any(_PLACEHOLDER.search(text) or _MEDIA_FILE.fullmatch(text) for text in questions)
    if is_asked_about:
        raise Unusable(NOT_TEXT)
    for name in fields:
        value = fields.peek(name)
        names_a_file = _MEDIA_COLUMN.fullmatch(name) and is_filled(parsed(value)) and not _is_switch(value)
        if (is_binary(value) or names_a_file) and name not in mapping.columns:
            if not ledger.admits("part", "rows with a picture", "their text may depend on it"):
                raise Unusable(NOT_TEXT)
            fields.decline(name, "it is a picture or a sound")


def _add_reasoning(fields: Fields, mapping: ColumnMapping, messages: list[Message]) -> None:
    """Give the last reply the reasoning that the row has in a column, unless it has some already."""
    reply = messages[-1]
    if reply["role"] != "assistant" or has_reasoning(reply):
        return
    names = [name for name in fields if is_reasoning(name) and name not in mapping.columns]
    answerers = _REASONERS.intersection((mapping.response or "").split("_"))
    if len(names) > 1 or answerers:  # the row has several models' attempts, and each has its own reasoning
        names = [name for name in names if _REASONERS.intersection(name.split("_")) == answerers]
    if (name := fields.first(names)) and not _is_switch(fields.peek(name)):
        text = words_in(parsed(fields.take(name)))
        reply["reasoning_content"] = re.sub(r"\s*</?think>\s*", "\n\n", text).strip()


def _is_switch(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in _SWITCH_WORDS)


def _remove_reasoning(messages: list[Message], ledger: Ledger) -> None:
    for reply in (turn for turn in messages if turn["role"] == "assistant"):
        reasoning, answer = split_reasoning(reply)
        tagged = _THINKING_TAGS.match(answer)
        reply["content"] = answer[tagged.end() :] if tagged else answer
        reply.pop("reasoning_content", None)
        if reasoning or tagged:
            ledger.cannot_use("part", "reasoning", "it is switched off")


def _clean(messages: list[Message], keeps_special_tokens: bool) -> None:
    """Remove typed stop tokens, and refuse a conversation that has an empty turn."""
    for turn in messages:
        if turn["role"] != "tool" and not keeps_special_tokens:
            turn["content"] = without_special_tokens(turn["content"], is_question=turn["role"] == "user")
        if "reasoning_content" in turn:
            turn["reasoning_content"] = without_stop_token(turn["reasoning_content"])
        if turn["role"] in ("user", "assistant") and not _says_something(turn):
            raise Unusable(f"one of its {'questions' if turn['role'] == 'user' else 'replies'} is empty")


def _add_to_question(messages: list[Message], texts: list[str], mapping: ColumnMapping) -> None:
    """Add texts below the row's question, or for a whole conversation below its first, which all replies follow."""
    if texts:
        questions = [turn for turn in messages if turn["role"] == "user"] or messages[:1]
        question = questions[0 if mapping.whole else -1]
        question["content"] = "\n\n".join([question["content"], *texts])
