"""Makes the messages of a row that has a question and an answer in columns of their own."""

import re
from typing import Any

from trickletune.engine.data.cells import Unusable, cell_text, is_binary, is_filled, json_text, parsed, words_in
from trickletune.engine.data.fields import Fields
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.mapping import PLACEHOLDER, ColumnMapping, placeholders
from trickletune.engine.data.names import CHOSEN, CONTEXTS, HISTORIES, PASSAGES, TEXTS, normalised_name
from trickletune.engine.data.quiz import options_text
from trickletune.engine.data.templated import LONGEST_OPENING, keeps_markers, read_templated
from trickletune.engine.data.turns import Message, is_parts, spells_turns, text_of_parts, turns_in

_TERM = re.compile(r"[\w-]+(?: [\w-]+)?", re.ASCII)
_ANSWER_TEXT_KEYS = ("text", "value", "content", "answer", "body")


class Exchange:
    """Reads one row's question, with all that joins it, and its answer."""

    def __init__(self, fields: Fields, mapping: ColumnMapping, ledger: Ledger) -> None:
        self._fields, self._mapping, self._ledger = fields, mapping, ledger
        self._options = mapping.quiz.options(fields) if mapping.quiz else {}

    def messages(self) -> list[Message]:
        if not self._mapping.response:
            return self._asked()
        replies = self.replies(self._mapping.response)
        if replies[0]["role"] != "assistant":  # in preference data, the chosen side may be the whole conversation
            prompt = self._fields.peek(self._mapping.prompt)
            if isinstance(prompt, str) and any(turn["content"] == prompt for turn in replies):
                self._fields.take(self._mapping.prompt)
            return replies
        asked = self._asked()
        if asked[-1]["role"] == "assistant" and isinstance(self._fields.peek(self._mapping.prompt), str):
            replies[0]["content"] = asked.pop()["content"] + replies[0]["content"]  # the prompt began the reply
        return asked + replies

    def replies(self, name: str) -> list[Message]:
        """Take the turns in an answer's column, which as a rule holds the text of one reply."""
        if name not in self._fields:
            raise Unusable("its answer is empty")
        if turns := self._turns(name, is_templated=name in CHOSEN and self._repeats_the_prompt(name)):
            return turns
        answer = self._answer(name)
        if self._mapping.quiz:
            answer = self._mapping.quiz.resolve(answer, self._options)
        if not answer.strip():
            raise Unusable("its answer is empty")
        return [{"role": "assistant", "content": answer}]

    def _repeats_the_prompt(self, name: str) -> bool:
        return str(self._fields.peek(self._mapping.prompt) or "").strip() in str(self._fields.peek(name))

    def context(self) -> list[str]:
        """Take the text of each column that joins the question, and then the options."""
        fields, names = self._fields, self._mapping.contexts
        shown = [name for name in names if name in fields and not self._is_option(name)]
        texts = []
        for name in shown:
            needs_a_heading = len(names) > 1 and name not in (*CONTEXTS, *PASSAGES, *TEXTS)
            texts.append(f"{fields.written(name)}: {self._words(name)}" if needs_a_heading else self._words(name))
        return [*texts, *filter(None, [options_text(self._options)])]

    def _asked(self) -> list[Message]:
        """Return the turns before the reply."""
        fields, prompt = self._fields, self._mapping.prompt
        if self._mapping.template:
            return [*self._history(), {"role": "user", "content": self._filled_template(self._mapping.template)}]
        assert prompt
        earlier = self._history()
        turns = self._turns(prompt, is_templated=True)
        turns = turns or [{"role": "user", "content": self._words(prompt) if prompt in fields else ""}]
        if earlier and earlier[-1] == turns[0]:  # the history ends with the question itself
            earlier.pop()
        question = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[-1])
        question["content"] = "\n\n".join(filter(is_filled, [question["content"], *self.context()]))
        if not question["content"]:
            raise Unusable("its question is empty")
        return [*turns[:1], *earlier, *turns[1:]] if turns[0]["role"] == "system" else earlier + turns

    def _filled_template(self, template: str) -> str:
        names = list(map(normalised_name, placeholders(template)))
        if not any(name in self._fields for name in names):
            raise Unusable("its question is empty")

        def column_text(placeholder: re.Match[str]) -> str:
            name = normalised_name(placeholder[1])
            if self._mapping.quiz and self._mapping.quiz.columns == (name,):
                return options_text(self._options)
            return self._words(name) if name in self._fields else ""

        text = PLACEHOLDER.sub(column_text, template)
        shows_options = any(map(self._is_option, names))
        return text if shows_options or not self._options else f"{text}\n\n{options_text(self._options)}"

    def _is_option(self, name: str) -> bool:
        return bool(self._mapping.quiz and name in self._mapping.quiz.columns)

    def _history(self) -> list[Message]:
        """Take the earlier turns from a column such as `history`."""
        fields, mapping = self._fields, self._mapping
        name = fields.first([name for name in HISTORIES if name not in mapping.columns])
        if name is None:
            return []
        value = parsed(fields.peek(name))
        if not is_filled(value):  # a table's "[]"
            fields.take(name)
            return []
        if isinstance(value, list) and all(isinstance(item, str) and _TERM.fullmatch(item) for item in value):
            return []  # terms, such as a patient's illnesses, are left for the report to name
        if turns := turns_in(fields, name, takes_bare_texts=True):
            return turns
        if not isinstance(value, str):
            raise Unusable("its history is not a list of turns, or of questions and answers")
        if found := read_templated(value):
            fields.take(name)
            return found.messages
        return []  # prose, such as a patient's history, is left for the report to name

    def _turns(self, name: str, is_templated: bool) -> list[Message] | None:
        """Take a cell as turns if it lists some or, with `is_templated`, is written in a chat format."""
        value = self._fields.peek(name)
        if not isinstance(value, str) or spells_turns(value):
            return turns_in(self._fields, name)
        found = read_templated(value, LONGEST_OPENING) if is_templated else None
        if found is None or (not found.uses_tokens and name not in CHOSEN and found.turns[-1] != ("assistant", "")):
            return None  # a question may quote a dialogue
        if keeps_markers(self._ledger):
            return None
        self._fields.take(name)
        return found.messages

    def _value(self, name: str) -> Any:
        value = self._fields.peek(name)
        return parsed(value) if name in (*self._mapping.spelled, "context", *PASSAGES) else value

    def _words(self, name: str) -> str:
        """Take a column of the question as text. A list gives a line for each item."""
        fields, value = self._fields, self._value(name)
        if is_parts(fields.peek(name)):
            return text_of_parts(fields, name)
        if isinstance(value, list) and all(map(_is_turn_with_text, value)) and value:
            return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns_in(fields, name) or [])
        fields.take(name)
        is_nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(v, dict) for v in value))
        return self._as_json(name, value) if is_nested and name == "input" else words_in(value)

    def _answer(self, name: str) -> str:
        """Take an answer's text out of whatever holds it.

        A list or an object under `output` or the like is the format that is being taught. Under `answer` it is as
        likely to be notes about the answer, so unless it has the answer's text, it is learned only on request.
        """
        fields, value = self._fields, self._value(name)
        if isinstance(value, str) and "answer_start" in value and isinstance(parsed(value), dict | list):
            value = parsed(value)
        if not isinstance(value, dict | list) or is_binary(value):
            return cell_text(fields.take(name))
        if is_parts(fields.peek(name)) and name != "answer":
            return text_of_parts(fields, name)
        fields.take(name)
        as_json = f"{fields.written(name)} as JSON"
        if self._ledger.wants(as_json) or name not in ("answer", "response", "reply"):
            return self._as_json(name, value)
        if (text := self._text_of_answers(fields, name, value, fields.written(name).lower() != name)) is not None:
            return text
        if name != "answer":
            return self._as_json(name, value)
        self._ledger.admits("part", as_json, "it is a list or an object, and not text")
        raise Unusable("its answer is a list or an object, and not text")

    def _text_of_answers(self, fields: Fields, name: str, value: Any, are_alternatives: bool) -> str | None:
        """Return the text in an answer such as SQuAD's, or None if the structure is not one that holds answers."""
        if isinstance(value, dict):
            if not (key := next((key for key in map(normalised_name, value) if key in _ANSWER_TEXT_KEYS), None)):
                return None
            inner = fields.inner(name, value)
            inner.decline("answer_start", "it only says where the answer stands")
            return self._text_of_answers(inner, key, inner.take(key), are_alternatives=True)
        if not isinstance(value, list):
            return cell_text(value) if is_filled(value) else ""
        if not are_alternatives and any(isinstance(item, dict | list) for item in value) and len(value) > 1:
            return None
        texts = [self._text_of_answers(fields, name, item, are_alternatives) for item in value]
        if None in texts:
            return None
        given = list(filter(None, texts))
        if not are_alternatives:
            return "\n".join(given)
        distinct = list(dict.fromkeys(given))
        is_cut = len(distinct) > 1 and not self._ledger.admits("part", "answers after the first")
        return distinct[0] if is_cut else "\n".join(distinct)

    def _as_json(self, name: str, value: Any) -> str:
        self._ledger.note(f"The lists and objects in {self._fields.written(name)!r} are learned as JSON.")
        return json_text(value)


def _is_turn_with_text(item: Any) -> bool:
    return isinstance(item, dict) and {"role", "content"} <= item.keys()
