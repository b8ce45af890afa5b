"""Gather what the planner needs for some settings: the model's shape, the device and the examples' lengths."""

import json
import math
from dataclasses import replace
from itertools import islice

import numpy as np

from engine.data.prepare import Prepared, is_plain_text, prepare, rows_of
from engine.errors import UserError
from engine.hardware.target import find_target
from engine.planning.catalogue import load_shape
from engine.planning.planner import Plan, Planner
from engine.settings import Settings
from engine.tasks import Progress, no_progress
from engine.weights.hub import fetch_tokenizer, has_tokenizer

_CHARACTERS_A_TOKEN = 3  # English averages about 4; code, numbers and other languages fewer
_TEMPLATE_TOKENS = 40
_ROWS_GUESSED_FROM = 100_000


def _planner(settings: Settings) -> Planner:
    planner = Planner(settings, load_shape(settings.model), find_target(settings.device))
    limit = planner.length_limit(plain_text=bool(settings.data) and is_plain_text(settings))
    return replace(planner, settings=replace(settings, seq_len=limit))


def exact_planner(settings: Settings, on_progress: Progress = no_progress) -> tuple[Planner, Prepared]:
    """Tokenises the data, fetching the tokenizer if need be."""
    if not settings.data:
        raise UserError("No data was chosen. Give a file of examples to learn from.")
    planner = _planner(settings)
    prepared = prepare(planner.settings, fetch_tokenizer(settings.model), on_progress)
    return replace(planner, lengths=prepared.store.lengths), prepared


def estimate(settings: Settings, tokenise: bool = True) -> Plan:
    """Downloads nothing but a config. Lengths are guessed from characters unless asked to tokenise, and able to."""
    if tokenise and settings.data and has_tokenizer(settings.model):
        return exact_planner(settings)[0].plan()
    planner = _planner(settings)
    if not settings.data:
        return planner.plan()
    plan = replace(planner, lengths=np.array(_guess_lengths(planner.settings))).plan()
    return replace(
        plan, notes=[*plan.notes, "The examples' lengths are a guess; they are counted exactly before training."]
    )


def _guess_lengths(settings: Settings) -> list[int]:
    assert settings.seq_len
    lengths = []
    for row in islice(rows_of(settings), _ROWS_GUESSED_FROM):
        if row.example:
            tokens = len(json.dumps(row.example, ensure_ascii=False).encode()) // _CHARACTERS_A_TOKEN + _TEMPLATE_TOKENS
            windows = math.ceil(tokens / settings.seq_len) if "text" in row.example else 1
            lengths += [min(tokens, settings.seq_len)] * windows
    return lengths
