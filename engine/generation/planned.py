"""Generates with a model that was opened for it, as its plan says, and records how the speed compared with the plan."""

import time
from collections.abc import Collection, Iterator, Sequence

from trickletune.engine.generation.decoding import Advance, Reply, generate
from trickletune.engine.hardware.records import record_run
from trickletune.engine.planning.generation_speed import Progress, generation_seconds, passes_before_packing
from trickletune.engine.planning.planner import Planner
from trickletune.engine.streaming import packed
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.opening import Opened

_SHORTEST_RECORDED_S = 5  # shorter work says more about warming up than about the device


def pack_as_planned(opened: Opened) -> None:
    """Pack the resident weights for products with few tokens, if the layout asks for that."""
    if opened.model.layout.packed and packed.is_available():
        opened.model.replace_resident_matrices(packed.pack_matrices)
        opened.autotuner.guard_heap()  # the weights have moved from mapped files into the heap


def generate_as_planned(
    opened: Opened, planner: Planner, replies: Sequence[Reply], stop_ids: Collection[int]
) -> Iterator[Advance]:
    """Do as `generate` does, with the heap and the weights in the state that the layout asks for."""
    model, layout = opened.model, opened.model.layout
    passes = tokens = reply_tokens = 0
    seconds, started = 0.0, time.perf_counter()
    opened.autotuner.guard_heap()
    try:
        for advance in generate(Backbone(model), replies, stop_ids):
            passes, tokens, reply_tokens = passes + 1, tokens + advance.tokens, reply_tokens + len(advance.replies)
            seconds += time.perf_counter() - started  # the caller's own time between passes does not count
            yield advance
            started = time.perf_counter()
            is_due = passes == passes_before_packing(min(layout.rows, len(replies)))
            if is_due and any(reply.tokens_left for reply in replies):
                pack_as_planned(opened)
    finally:
        model.device.reuse_freed(None)
    target = planner.target
    if target.rates and seconds >= _SHORTEST_RECORDED_S:
        # Replies end when they will, so the time model is asked about the work that was really done.
        done = Progress(passes, max(1, tokens - reply_tokens + len(replies)), reply_tokens)
        modelled = generation_seconds(planner.fitter().work, layout, target, target.rates, done)
        # The size of the libraries stays as it was recorded: training, which it is for, loads no tokenizer.
        record_run(target.name, target.library_bytes, seconds / modelled, opened.plan.kind_of_work)
