"""Recognises the names that people and tools give to columns and to speakers."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

# Each list has the most telling names first.
PROMPTS = ("instruction", "question", "prompt", "query", "problem", "user", "human", "q", "frage", "pregunta", "问题")
CONTEXTS = ("input", "context")
RESPONSES = (
    *("output", "response", "answer", "completion", "reply", "assistant", "solution", "target", "a"),
    *("antwort", "respuesta", "réponse", "答案"),
)
LABELS = ("label_text", "label", "category", "sentiment", "class", "summary", "highlights", "abstract")
TEXTS = ("text", "content", "document", "body", "story", "sentence", "article")
CONVERSATIONS = ("messages", "conversations", "conversation", "dialogue", "dialog", "turns", "chat", "contents")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "systemprompt")
_ANSWER_WORDS = ("answer", "response", "reply")
BETTER = ("better", *(f"{grade}_{noun}" for grade in ("better", "good", "preferred") for noun in _ANSWER_WORDS))
"""These hold a pair's chosen reply only in a file that has a rejected one too."""
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output", *BETTER)
REJECTED = (
    *("rejected", "rejected_response", "response_rejected", "non_preferred_output", "worse"),
    *(f"{grade}_{noun}" for grade in ("worse", "bad", "rejected") for noun in _ANSWER_WORDS),
)
PASSAGES = (
    "passage",
    "passages",
    "article",
    "paragraph",
    "paragraphs",
    "document",
    "story",
    "support",
    "evidence",
    "premise",
)
"""Beside a question and an answer, these hold the text that the question is about."""
HISTORIES = (
    *("history", "chat_history", "chathistory", "conversation_history", "dialogue_history", "dialog_history"),
    *("message_history", "previous_turns", "previous_messages", "past_messages"),
)
REASONINGS = ("reasoning_content", "thinking", "reasoning", "thought", "thoughts", "think", "rationale", "cot")
TEST_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
TOOLS = ("tools", "functions", "toolconfig", "tool_config")
KNOWN_NAMES = {*PROMPTS, *CONTEXTS, *RESPONSES, *LABELS, *TEXTS, *CONVERSATIONS, *SYSTEMS, "chosen", "rejected"}

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
"""The standard role for each name of a speaker."""
SPEAKER_KEYS = ("role", "from", "speaker", "author", "sender")
CONTENT_KEYS = ("content", "value", "parts", "text", "message")
_REASONING = re.compile(
    r"((complex|long|deepseek|gemini|model|r1)_)?(reasoning|thinking|cot|chain_of_thought|scratchpad)"
    r"(_(content|trace|steps|process|text|trajectory|trajectories))?"
)


@lru_cache(maxsize=4096)
def normalised_name(name: str) -> str:
    """Normalise a column's name, by removing its case, spacing, punctuation and the plural s of a known name."""
    words = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")
    is_known_plural = words.endswith("s") and len(words) > 3 and words[:-1] in KNOWN_NAMES
    if is_known_plural and words not in KNOWN_NAMES:
        return words[:-1]
    return words or name


def kind_of_column(name: str) -> str | None:
    """Return "prompt", "response", another known name, or None for a name that suggests nothing.

    A short name such as "Our answer" is also recognised by one of its words.
    """
    normalised = normalised_name(name) if len(name) < 60 else ""
    words = set(normalised.split("_")) if normalised.count("_") < 3 and not re.search(r"[?!.]", name) else set()
    for kind, names in (("prompt", PROMPTS), ("response", RESPONSES)):
        if normalised in names or words & set(names[:5]):
            return kind
    return normalised if normalised in KNOWN_NAMES else None


def kinds_of_columns(names: Iterable[str]) -> int:
    """Count the different kinds of column that these names suggest. A row with two or more is taken as a header.

    Kinds are counted, and not names, because a word list's row "question, Frage" is data.
    """
    return len(set(map(kind_of_column, names)) - {None})


def is_reasoning(name: str) -> bool:
    """Return whether a normalised name, such as `thinking` or `complex_cot`, is that of a reply's reasoning."""
    return name in REASONINGS or bool(_REASONING.fullmatch(name))


def has_a_part(name: str) -> bool:
    """Return whether a column of this normalised name has a part of its own beside a question and an answer."""
    return name in (*SYSTEMS, *HISTORIES, *TOOLS, *REJECTED) or is_reasoning(name)


def is_turn(value: object) -> bool:
    """Return whether a value looks like one turn of a conversation: an object with a speaker and content.

    Under the rarer keys the speaker must be a known role, since a quotation has an author and a text too.
    """
    if not isinstance(value, dict):
        return False
    keys = {normalised_name(key): item for key, item in value.items()}
    if keys.keys() & {"role", "from"} and keys.keys() & {"content", "value", "tool_calls", "parts"}:
        return True
    speakers = (keys[key] for key in SPEAKER_KEYS if isinstance(keys.get(key), str))
    return any(key in keys for key in CONTENT_KEYS) and any(speaker.lower() in ROLES for speaker in speakers)
