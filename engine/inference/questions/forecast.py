"""Says how long a writer will take: by its pace the last time, or else by the time model or its size."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from trickletune.engine.cache import recall, remember
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.questions.prompts import SHORT
from trickletune.engine.inference.questions.requests import Request
from trickletune.engine.inference.questions.writers import Writer
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.generation import GenerationFitter
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings

WAVE = 64
"""So many neighbouring requests are asked together. They then end together, and the passages are finished in order."""
_BYTES_PER_TOKEN = 4
_FEWEST_TIMED = 10
_SERVERS_SHARE_OF_BANDWIDTH = 0.18  # fitted to SmolLM2-1.7B in Ollama on 2 cores, with its prompts
_BYTES_PER_PARAMETER = 0.6  # of Q4_K_M, for a server that does not say


def reply_tokens(requests: Sequence[Request]) -> int:
    """Return the measure of work that paces are given in: the tokens that replies to these requests usually have."""
    return sum(request.kind.typical_tokens for request in requests)


def record_pace(writer: Writer, done: Sequence[Request], seconds: float) -> None:
    if len(done) >= _FEWEST_TIMED:
        remember("paces", writer.identity, seconds / reply_tokens(done))


def seconds_to_write(writer: Writer, requests: Sequence[Request], settings: Settings) -> float | None:
    """Return the time that these requests take, or None for an unknown server. Refuse a model that does not fit."""
    if not requests:
        return 0
    modelled = _on_a_server(writer, settings) if writer.server else _in_our_engine(requests, settings)
    seconds_per_token = recall("paces", writer.identity) or modelled
    return seconds_per_token and seconds_per_token * reply_tokens(requests)


def _on_a_server(writer: Writer, settings: Settings) -> float | None:
    """Return the seconds for each token of an app on this computer, which reads all its weights for every token."""
    if not (writer.app and writer.parameters):
        return None
    target = find_target(settings.device)
    bandwidth = _SERVERS_SHARE_OF_BANDWIDTH * (target.rates or target.traits.typical_rates).memory_bytes
    return (writer.size or _BYTES_PER_PARAMETER * writer.parameters) / bandwidth


def _in_our_engine(requests: Sequence[Request], settings: Settings) -> float:
    """Return the seconds for each token, from the plan of a wave. Lengths are guessed, so no tokenizer is needed."""
    target, shape = find_target(settings.device), load_shape(settings.model)
    opening = sum(len(turn["content"]) for turn in SHORT.opening) // _BYTES_PER_TOKEN
    own = (
        fmean(len(request.conversation(False)[-1]["content"].encode()) for request in requests[:WAVE])
        / _BYTES_PER_TOKEN
    )
    lengths = np.full(min(WAVE, len(requests)), round(opening + own))
    settings = replace(settings, seq_len=min(int(lengths[0]), shape.context))
    planner = Planner(
        settings,
        shape,
        target,
        lengths,
        reply_tokens=max(each.kind.most_tokens for each in requests),
        shared_prefix=opening,
    )
    plan, typical = planner.require_fit(), replace(planner, reply_tokens=SHORT.typical_tokens).fitter()
    assert isinstance(typical, GenerationFitter)
    rates = target.rates or target.traits.typical_rates
    seconds = rates.correction_for(plan.kind_of_work) * typical.seconds_at(plan.layout, rates)
    return seconds / len(lengths) / SHORT.typical_tokens
