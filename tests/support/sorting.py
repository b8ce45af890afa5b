"""Notes of three kinds, which a tiny random model can learn to sort in a few seconds."""

import csv
import random

WORDS = {"fish": "zzzz", "bird": "qqqq", "big cat": "xxxx"}
LEARNING = {"steps": 60, "lr": 0.01, "batch": 8, "holdout": 0.25, "dtype": "fp32", "device": "cpu"}


def notes(count, seed=0):
    """Return (text, label) pairs, sorted by label. A word that only one label has ends each text."""
    draw = random.Random(seed)
    fillers = ("".join(draw.choices("abcdefghijklmnop ", k=14)).strip() for _ in range(count))
    labels = sorted(list(WORDS)[number % len(WORDS)] for number in range(count))
    return [(f"{filler} {WORDS[label]}", label) for filler, label in zip(fillers, labels, strict=True)]


def write_csv(path, rows, **options):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def read_csv(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))
