"""The names that people and tools give to columns and to speakers."""

import re
import unicodedata
from functools import lru_cache

PROMPTS = ("instruction", "question", "prompt", "query", "problem", "user", "human", "q", "frage", "pregunta")
CONTEXTS = ("input", "context")
RESPONSES = (
    *("output", "response", "answer", "completion", "reply", "assistant", "solution", "target", "a"),
    *("antwort", "respuesta", "réponse"),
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


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {plain_name(key) for key in value}
    return bool(keys & {"role", "from"}) and bool(keys & {"content", "value", "tool_calls", "parts"})
