"""Makes two kinds of pair by rule from those that a writer wrote, because a small writer cannot make them itself.

Asked to turn a question round, SmolLM2-1.7B asks the same one again. Asked for a question that the text does not
answer, it asks one that the text does, and teaching "I don't know" for that would do real harm.
"""

import random
import re

from trickletune.engine.data.content_words import content_words, names_in
from trickletune.engine.data.written import DONT_KNOW
from trickletune.engine.inference.questions.requests import Draft, Request

_FROM_THE_ANSWER = ("What do you know about {}?", "Tell me about {}.")
"""Two wordings leave none to spare, so the scorecard never asks one, which would be too easy."""
_MOST_WORDS, _LONGEST_STATEMENT = 5, 200
_SYLLABLES = ("bel", "dor", "fen", "gal", "kir", "lom", "mar", "nes", "pol", "rud", "sav", "tal", "ver", "wic", "zan")


def from_the_other_end(request: Request, kept: list[Draft]) -> Draft | None:
    """Ask about the first answer and reply with the sentence, unless the writer has asked from that end itself."""
    answer, statement = kept[0].answer.rstrip("."), " ".join([*request.needed_background, request.sentence])
    words = content_words(answer)
    is_asked_about = any(words <= content_words(question) for draft in kept for question in draft.questions)
    is_a_thing = len(answer.split()) <= _MOST_WORDS and not any(word[0].isdecimal() for word in words)
    is_the_subject = words <= content_words(request.passage.title)  # of which there is more to say than one sentence
    if (
        is_asked_about
        or is_the_subject
        or not (is_a_thing and request.is_english)
        or len(statement) > _LONGEST_STATEMENT
    ):
        return None
    thing = re.sub(r"^(Its|His|Her|Their|In|On|At) |^(An?|The)(?= )", lambda found: (found[2] or "").lower(), answer)
    return Draft([wording.format(thing) for wording in _FROM_THE_ANSWER], statement)


def unanswerable(request: Request, kept: list[Draft], vocabulary: set[str]) -> Draft | None:
    """Put an invented name, which no document has, in place of a name in one of the questions."""
    invented = "".join(random.Random(request.id).sample(_SYLLABLES, 3))
    for question in (question for draft in kept for question in draft.questions if invented not in vocabulary):
        if names := names_in(question):
            return Draft([question.replace(names[0], invented.title())], DONT_KNOW)
    return None
