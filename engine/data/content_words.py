"""Reduces a text to the words that carry its meaning, so that an answer can be compared with a passage or a reply.

Function words and numbers in words are known for English only. In another language they count as any other word does.
"""

import unicodedata

import regex

# A number with its separators, one character of a script that has no spaces, or a word.
_WORD = regex.compile(
    r"(?<![^\s(])-\d+(?:[.,]\d+)*|\d+(?:[.,]\d+)+|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--\p{Han}]+", regex.V1
)
_THOUSANDS = regex.compile(r"\d{1,3}(,\d{3})+(\.\d+)?")
_FUNCTION_WORDS = regex.compile(
    r"an?|the|of|in|on|at|to|by|for|from|with|as|and|or|is|are|was|were|be|been|has|have|had|do|does|did|s|it|its|he|"
    r"his|him|she|her|they|their|them|this|that|these|those|there|what|which|who|whom|whose|when|where|why|how|me|you|"
    r"dr|mrs?"
)
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: value for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_NUMBERS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_COMPOUND = regex.compile(rf"\b({_TENS.replace(' ', '|')})[- ]({'|'.join(_UNITS.split()[1:10])})\b")
NEGATIONS = {"no", "not", "never"}
_NAME = regex.compile(r"(?<=[\w,;] +[\p{Pi}'\"]?)\p{Lu}\w+")


def content_words(text: str) -> set[str]:
    """Return a text's words in lower case, without function words or a plural's s, and with numbers in digits."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = _COMPOUND.sub(lambda found: str(_NUMBERS[found[1]] + _NUMBERS[found[2]]), text)
    return {_plain(word) for word in _WORD.findall(text) if not _FUNCTION_WORDS.fullmatch(word)}


def _plain(word: str) -> str:
    if word in _NUMBERS:
        return str(_NUMBERS[word])
    if _THOUSANDS.fullmatch(word):
        return word.replace(",", "")
    return word.removesuffix("s") if len(word) > 3 else word


def names_in(text: str) -> list[str]:
    """Return the capitalised words of a text, as they are written. A capital that opens a sentence makes no name."""
    return list(_NAME.findall(text))


def names_and_numbers(text: str) -> set[str]:
    """Return the content words that no other word can stand in for: names, numbers and negations."""
    numbers = {word for word in content_words(text) if word.lstrip("-")[0].isdecimal() or word in NEGATIONS}
    return numbers | content_words(" ".join(names_in(text)))
