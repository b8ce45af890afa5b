"""The time model: an ordinary update's arithmetic, memory traffic and reading, each at the device's rate."""

import math

from engine.hardware.rates import PACKING_TOKENS, Rates
from engine.hardware.target import Target
from engine.planning.layout import Layout
from engine.planning.memory import Usual, Workload, peak_bytes, saved_per_token
from engine.planning.shapes import DTYPE_BYTES

# Bytes moved. A CPU's figures are fitted to real runs, and stand for the slowness of small kernels too.
_TRAFFIC_PER_SAVED_BYTE = {"cpu": 8, "cuda": 3, "mps": 3}  # in one trip forward; the trip back moves twice as much
_FRESH_PER_SAVED_BYTE = 4  # allocated in that trip
_TRAFFIC_PER_LOGIT = 96
_TRAFFIC_PER_4BIT_WEIGHT = 8
_TRAFFIC_PER_ADAPTER_WEIGHT = {"adamw": 96, "adamw8bit": 1000}
_LAST_GROUP = 0.4  # groups are not filled exactly, so there is on average this much of one more


def usual_update(work: Workload) -> Usual:
    examples = max(1, round(work.update_tokens / work.longest))
    return work.usual or Usual(examples=examples, length=work.update_tokens / examples)


def is_cold(work: Workload, layout: Layout, target: Target) -> bool:
    """Whether the streamed blocks are too many for the page cache, and so come from the disk in every pass."""
    streamed = (work.shape.layers - layout.resident) * work.block_bytes
    own = target.library_bytes if target.kind == "cuda" else peak_bytes(work, layout, target)
    return streamed > max(0, target.host_free_bytes - own)


def update_seconds(work: Workload, layout: Layout, target: Target, rates: Rates) -> float:
    shape, usual = work.shape, usual_update(work)
    shared = usual.shared if layout.share_prefixes and not work.dropout else 0
    own_tokens = usual.examples * (usual.length - shared)

    def groups(limit: int) -> float:
        room = max(limit, work.longest) - shared
        return 1 if limit >= work.update_tokens else min(usual.examples, max(1, own_tokens / room + _LAST_GROUP))

    passes = groups(layout.pass_tokens)
    micros = max(passes, groups(layout.micro_tokens))
    tokens = own_tokens + micros * shared
    again = shape.layers - layout.kept_in_pass(math.ceil(min(tokens, layout.pass_tokens)), shape.layers)
    forwards = shape.layers + again
    last = math.prod(shape.linears()[-1]) * shape.family.spares_last_product
    weights = 2 * shape.layers * shape.block_weights + again * (shape.block_weights - last)
    head = shape.vocab * shape.hidden

    frozen = (
        2 * weights * (tokens + micros * PACKING_TOKENS * (target.kind == "cpu"))
        + 4 * head * usual.supervised * usual.tokens
    )
    lora = 2 * work.adapter_weights * tokens * (2 + forwards / shape.layers)
    keys = min(usual.length, shape.sliding_window or usual.length)
    attention = 2 * shape.q_width * (keys + shared) * tokens * (forwards + 2.5 * shape.layers)
    arithmetic = frozen / rates.layer_share + lora / rates.low_rank_share + attention / rates.attention_share
    arithmetic /= rates.flop[layout.dtype]

    # A CPU works on 16-bit numbers by way of 32, so it gains nothing from them here.
    on_cpu, item = target.kind == "cpu", DTYPE_BYTES[layout.dtype]
    trips, logits = tokens * (forwards + 2 * shape.layers), shape.vocab * usual.supervised * usual.tokens
    saved = saved_per_token(work, "fp32" if on_cpu else layout.dtype, target)
    traffic = _TRAFFIC_PER_SAVED_BYTE[target.kind] * saved * trips
    converted = work.quantised or item != shape.stored_bytes
    traffic += (micros * weights + passes * head) * (item + converted * (item + shape.stored_bytes))
    traffic += _TRAFFIC_PER_ADAPTER_WEIGHT[layout.optimizer if on_cpu else "adamw"] * work.adapter_weights
    traffic += _TRAFFIC_PER_LOGIT * logits
    traffic += _TRAFFIC_PER_4BIT_WEIGHT * micros * weights * (work.quantised and on_cpu)
    fresh = _FRESH_PER_SAVED_BYTE * saved_per_token(work, layout.dtype, target) * trips + 2 * 4 * logits
    fresh += work.quantised * micros * weights * shape.stored_bytes
    dequantising = work.quantised * micros * weights / rates.dequantised
    calls = micros * (forwards + shape.layers) * rates.call_s
    working = arithmetic + traffic / rates.memory_bytes + dequantising
    working += fresh / rates.fresh_bytes * (on_cpu and not layout.reuse)
    working = working + calls if on_cpu else max(working, calls)  # a GPU works while Python queues

    read = passes * (
        2 * (shape.layers - layout.resident) * work.block_bytes + work.head_bytes * (not layout.head_resident)
    )
    cold = is_cold(work, layout, target)
    reading = read / (min(rates.disk_bytes, rates.load_bytes) if cold else rates.load_bytes)
    moved = 2 * again * tokens * shape.hidden * item
    stashing = {"device": 0, "host": moved / rates.load_bytes, "disk": moved / rates.disk_bytes}[layout.stash]
    if layout.ahead and (cold or target.kind == "cuda"):  # otherwise it takes the same cores as the computation
        return max(working, reading) + min(working, reading) / shape.layers + stashing
    return working + reading + stashing
