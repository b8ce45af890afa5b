"""The names that people and tools give to columns and to speakers."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

PROMPTS = ("instruction", "question", "prompt", "query", "problem", "user", "human", "q", "frage", "pregunta", "问题")
CONTEXTS = ("input", "context")
RESPONSES = (
    *("output", "response", "answer", "completion", "reply", "assistant", "solution", "target", "a"),
    *("antwort", "respuesta", "réponse", "答案"),
)
LABELS = ("label_text", "label", "category", "sentiment", "class", "summary")
TEXTS = ("text", "content", "document", "body", "story", "sentence", "article")
CONVERSATIONS = ("messages", "conversations", "conversation", "dialogue", "dialog", "turns", "chat")
SYSTEMS = ("system", "system_prompt", "system_message")
KNOWN_NAMES = {*PROMPTS, *CONTEXTS, *RESPONSES, *LABELS, *TEXTS, *CONVERSATIONS, *SYSTEMS, "chosen", "rejected"}

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Without case, spacing, punctuation or a plural s, none of which makes it another column."""
    words = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")
    return (
        words[:-1]
        if words not in KNOWN_NAMES and words[-1:] == "s" and len(words) > 3 and words[:-1] in KNOWN_NAMES
        else words or name
    )


def kind_of_column(name: str) -> str | None:
    """What a column's name suggests: by the whole name, or by one word of a short one such as "Our answer"."""
    plain = plain_name(name) if len(name) < 60 else ""
    words = set(plain.split("_")) if plain.count("_") < 3 and not re.search(r"[?!.]", name) else set()
    for kind, names in (("prompt", PROMPTS), ("response", RESPONSES)):
        if plain in names or words & set(names[:5]):
            return kind
    return plain if plain in KNOWN_NAMES else None


def kinds_of_columns(names: Iterable[str]) -> int:
    """Two or more make a header. Two names for one thing, as in a word list's "question, Frage", do not."""
    return len(set(map(kind_of_column, names)) - {None})


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {plain_name(key) for key in value}
    return bool(keys & {"role", "from"}) and bool(keys & {"content", "value", "tool_calls", "parts"})
