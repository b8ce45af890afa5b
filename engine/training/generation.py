"""Greedy generation through the streaming engine."""

from collections.abc import Collection, Iterator

from engine.streaming.attention import KeyValueCache
from engine.streaming.passes import Runner


def generate(runner: Runner, prompt: list[int], stop_ids: Collection[int], most: int) -> Iterator[int]:
    """The reply's tokens, without the one that stops it."""
    ids, cache = list(prompt), KeyValueCache()
    for _ in range(most):
        if cache.tokens == runner.model.long_from:  # longrope changes frequencies here, so the cached keys are stale
            cache = KeyValueCache()
        ids.append(int(runner.next_logits([ids[cache.tokens :]], [cache])[0].argmax()))
        if ids[-1] in stop_ids:
            return
        yield ids[-1]
