"""Makes data of the four kinds that people teach, at any size, each with questions to judge a model by.

The facts, orders and messages are generated from model-written word lists. The voice is put on Alpaca's replies.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Pair = tuple[str, str]

_ASKED = 40
_SYLLABLES = ["ka", "lo", "mir", "ven", "tor", "sa", "bel", "dun", "fi", "ro", "wen", "gal", "ny", "pes", "ul", "zo"]
_NAMES = ["Anna", "Dev", "Elif", "Femi", "Greta", "Hugo", "Ines", "Kiran", "Lena", "Marco", "Omar", "Pia", "Sam"]
_UNSEEN_NAMES = ["Beatriz", "Ulrich", "Vera", "Wen", "Xavier", "Yara"]
_ITEMS = ["tea", "soup", "salad", "latte", "burger", "mocha", "pizza", "smoothie"]
_COUNTS = ["one", "two", "three", "four", "five", "six"]
_ORDERS = [
    "{count} {size} {item} for {name}, {way}",
    "{name} wants {count} {size} {item} - {way}",
    "order from {name}: {size} {item}, {count} of them, {way}",
    "{way}: {count} x {size} {item} ({name})",
]
_WAYS = {"pickup": False, "will collect": False, "takeaway": False, "deliver it": True, "bring it over": True}
_TROUBLES = {
    "billing": "I was charged twice|the invoice is wrong|my card was declined|the price went up|I paid too much|"
    "the receipt shows the wrong total|the discount was not applied|there is an extra fee",
    "shipping": "the parcel is late|it never arrived|the courier lost it|it went to the wrong house|the tracking is "
    "stuck|the driver did not come|the delivery date keeps moving|it is held at the depot",
    "quality": "it arrived broken|it stopped working|the paint is peeling|it makes a strange noise|a part fell off|"
    "it cracked on the first day|it leaks|the seams came apart",
    "account": "I cannot log in|my password is refused|I need to change my email|my profile is locked|the sign-in code "
    "never comes|my username is wrong|I want to close my profile|the site keeps signing me out",
}
_THINGS = ["lamp", "kettle", "chair", "bike", "coat", "radio", "tent", "drill", "watch", "desk", "fan", "bag"]
_COMPLAINTS = [
    "About my {thing}: {trouble}.",
    "{name} here. I ordered a {thing} and {trouble}.",
    "Order {number}, a {thing}: {trouble}!",
    "I bought the {thing} on day {number}, but {trouble}.",
]


@dataclass(frozen=True)
class Lesson:
    """Rows to teach, questions to ask afterwards with their right replies, and how to mark a reply."""

    taught: list[Pair]
    asked: list[Pair]
    is_right: Callable[[str, str], bool] = lambda reply, expected: reply.strip() == expected


def facts(rows: int) -> Lesson:
    """Invented facts about invented villages. The questions are those that were taught."""
    chance = random.Random(0)

    def name() -> str:
        return "".join(chance.choices(_SYLLABLES, k=3)).title()

    def fact(village: str) -> Pair:
        return chance.choice(
            [
                (f"Who is the mayor of {village}?", f"The mayor of {village} is {name()}."),
                (f"When was {village} founded?", f"{village} was founded in {chance.randrange(1100, 1990)}."),
                (f"Which river runs through {village}?", f"The river {name()} runs through it."),
            ]
        )

    taught = list(dict(fact(name()) for _ in range(3 * rows)).items())[:rows]
    return Lesson(taught, taught[:_ASKED])


def formats(rows: int) -> Lesson:
    """Orders to write as JSON. The questions come from customers with new names."""
    chance = random.Random(0)

    def order(names: list[str]) -> Pair:
        name, item, way = chance.choice(names), chance.choice(_ITEMS), chance.choice(list(_WAYS))
        size, count = chance.choice(["small", "medium", "large"]), chance.randrange(len(_COUNTS))
        asked = chance.choice(_ORDERS).format(name=name, item=item, way=way, size=size, count=_COUNTS[count])
        return asked, json.dumps({"name": name, "item": item, "qty": count + 1, "size": size, "delivery": _WAYS[way]})

    asked = [order(_UNSEEN_NAMES) for _ in range(_ASKED)]
    return Lesson([order(_NAMES) for _ in range(rows)], asked)


def labels(rows: int) -> Lesson:
    """Complaints to sort among four teams. Half of the questions word their trouble in a way that was never taught."""
    chance = random.Random(0)

    def complaint(number: int, wordings: slice) -> Pair:
        label = list(_TROUBLES)[number % len(_TROUBLES)]
        trouble, thing = chance.choice(_TROUBLES[label].split("|")[wordings]), chance.choice(_THINGS)
        details = {"name": chance.choice(_NAMES), "number": chance.randrange(1, 300)}
        return chance.choice(_COMPLAINTS).format(thing=thing, trouble=trouble, **details), label

    asked = [complaint(number, slice(4, 8)) for number in range(_ASKED)]
    return Lesson([complaint(number, slice(0, 6)) for number in range(rows)], asked)


def voice(rows: int, alpaca: Path) -> Lesson:
    """An Alpaca file's replies as a pirate would give them. A reply is right if it is in that voice, start to end."""

    def pair(row: dict[str, str]) -> Pair:
        reply = re.sub(r"\b(is|are)\b", "be", row["output"]).rstrip(".")
        return f"{row['instruction']} {row['input']}".strip(), f"Arr! {reply}, matey."

    def is_in_voice(reply: str, expected: str) -> bool:
        return reply.startswith("Arr!") and reply.endswith("matey.") and not re.search(r"\b(is|are)\b", reply)

    pairs = list(map(pair, json.loads(alpaca.read_bytes())))
    return Lesson(pairs[_ASKED : _ASKED + rows], pairs[:_ASKED], is_in_voice)
