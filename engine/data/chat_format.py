"""How a conversation is written out for a model: with its own chat template, or as plain text.

Training and chat both build prompts with `prompt_ids`, so a reply is always learned after exactly the tokens that
will precede it in use.
"""

import re
from abc import ABC, abstractmethod
from typing import Any

from jinja2 import TemplateError

from engine.data.encoder import Encoder, Guard
from engine.errors import UserError

Message = dict[str, Any]

_INSTRUCT_NAME = re.compile(r"instruct|chat|[-_]it\b", re.IGNORECASE)
_QUESTION = {"role": "user", "content": "Qq1"}
_ANSWER = {"role": "assistant", "content": "Aa2"}


class CannotFormat(Exception):
    """The template refuses this conversation."""


class ChatFormat(ABC):
    name: str
    stop_id: int

    def __init__(self, encoder: Encoder, markers: set[str]) -> None:
        self.encoder = encoder
        self._guard_reply = Guard(encoder.special)  # a reply may use markers such as <think>
        self._guard = Guard(encoder.special | markers)

    @property
    def stop_ids(self) -> set[int]:
        return {self.stop_id, *self.encoder.eos_ids}

    def guarded(self, messages: list[Message]) -> list[Message]:
        return [(self._guard_reply if message["role"] == "assistant" else self._guard)(message) for message in messages]

    @abstractmethod
    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Guarded messages, up to the point where the model starts its reply."""

    @abstractmethod
    def exchange_ids(self, history: list[Message], reply: Message) -> tuple[list[int], list[int]]:
        """The prompt, and the reply with its stop token."""


class PlainFormat(ChatFormat):
    """For base models. They never learned chat markers, and LoRA cannot teach new tokens, so it uses words and EOS."""

    name = "plain"

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder, set())
        if not encoder.eos_ids:
            raise UserError("This model has no end-of-text token, so it could never learn to stop. Choose another.")
        eos = encoder.tokenizer.eos_token_id
        self.stop_id = min(encoder.eos_ids) if eos is None else eos

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        ids, text = list(self.encoder.start_ids), ""
        encode = self.encoder.encode
        for message in [*messages, None]:
            if message and message["role"] != "assistant":
                text += f"### {message['role'].title()}:\n{message['content']}\n\n"
                continue
            ids += encode(f"{text}### Assistant:\n")
            if message:
                ids += self._reply_ids(message)
                text, encode = "\n\n", self.encoder.encode_more
        return ids

    def _reply_ids(self, reply: Message) -> list[int]:
        return [*self.encoder.encode_more(reply["content"]), self.stop_id]

    def exchange_ids(self, history: list[Message], reply: Message) -> tuple[list[int], list[int]]:
        return self.prompt_ids(history), self._reply_ids(reply)


class TemplateFormat(ChatFormat):
    name = "template"

    def __init__(self, encoder: Encoder) -> None:
        source = str(encoder.tokenizer.chat_template)
        super().__init__(encoder, {token for token in encoder.added if token in source})
        after = self._render([_QUESTION, _ANSWER]).rpartition(_ANSWER["content"])[2]
        places = [(after.index(token), -len(token), token) for token in encoder.added if token in after]
        self._stop: str = min(places)[2] if places else encoder.tokenizer.eos_token
        if self._stop not in encoder.added:
            raise CannotFormat("it ends a reply with no stop token")
        self.stop_id = encoder.added[self._stop]

    def _render(self, messages: list[Message], prompt: bool = False, thinking: bool = False) -> str:
        try:
            text: str = self.encoder.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, enable_thinking=thinking
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise CannotFormat(str(error)) from error
        return text

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self.encoder.encode(self._render(messages, prompt=True))

    def exchange_ids(self, history: list[Message], reply: Message) -> tuple[list[int], list[int]]:
        thinking = "</think>" in reply["content"]  # such a reply must not follow a prompt that has closed the thinking
        prompt = self._render(history, prompt=True, thinking=thinking)
        whole = self._render([*history, reply], thinking=thinking)
        before = prompt
        if not whole.startswith(prompt):  # Mistral, for one, moves the system prompt once a reply follows
            before = self._render([_QUESTION], prompt=True, thinking=thinking)
            whole = self._render([_QUESTION, reply], thinking=thinking)
        text = whole[len(before) :] if whole.startswith(before) else reply["content"]
        text = text.rpartition(self._stop)[0] if self._stop in text else text
        return self.encoder.encode(prompt), [*self.encoder.encode_more(text), self.stop_id]


def choose_format(encoder: Encoder, model: str, wanted: str = "auto") -> ChatFormat:
    if wanted == "plain" or (wanted == "auto" and not encoder.tokenizer.chat_template):
        return PlainFormat(encoder)
    if not encoder.tokenizer.chat_template:
        raise UserError(f"{model} has no chat template. Set chat-format to auto or plain.")
    try:
        template = TemplateFormat(encoder)
    except CannotFormat as error:
        raise UserError(f"The chat template of {model} does not work ({error}). Set chat-format to plain.") from error
    # Some base models ship their instruct sibling's template. They give themselves away by not stopping on its marker.
    is_base = template.stop_id not in encoder.eos_ids and not _INSTRUCT_NAME.search(model.rpartition("/")[2])
    return PlainFormat(encoder) if wanted == "auto" and is_base else template
