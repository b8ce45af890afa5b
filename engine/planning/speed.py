"""The time model: an ordinary update's arithmetic, memory traffic and reading, each at the device's rate."""

import math

from engine.hardware.rates import Rates
from engine.hardware.target import Target
from engine.planning.layout import Layout
from engine.planning.memory import Usual, Workload, peak_bytes, saved_per_token
from engine.planning.shapes import DTYPE_BYTES

_SMALL_PRODUCTS = 0.5  # the share of the full rate that LoRA's and attention's products reach
_TRAFFIC_PER_SAVED_BYTE = 3  # in one trip forward through a block; the trip back moves twice as much
_FRESH_PAGES = 4  # how much slower that traffic is when every tensor is new to the process
_PACKING_TOKENS = 50  # a CPU's product first rearranges the weights, which takes as long as so many tokens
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
        2 * weights * (tokens + micros * _PACKING_TOKENS * (target.kind == "cpu"))
        + 4 * head * usual.supervised * usual.tokens
    )
    lora = 2 * work.adapter_weights * tokens * (2 + forwards / shape.layers)
    keys = min(usual.length, shape.sliding_window or usual.length)
    attention = 2 * shape.q_width * (keys + shared) * tokens * (forwards + 2.5 * shape.layers)
    arithmetic = (frozen + (lora + attention) / _SMALL_PRODUCTS) / rates.flop[layout.dtype]

    saved = saved_per_token(work, layout.dtype, target)
    traffic = _TRAFFIC_PER_SAVED_BYTE * saved * tokens * (forwards + 2 * shape.layers)
    traffic *= _FRESH_PAGES if target.kind == "cpu" and not layout.reuse else 1
    item = DTYPE_BYTES[layout.dtype]
    converted = work.quantised or item != shape.stored_bytes
    traffic += (micros * weights + passes * head) * (item + converted * (item + shape.stored_bytes))
    traffic += 4 * 4 * (3 * work.adapter_weights + 2 * shape.vocab * usual.supervised * usual.tokens)
    dequantising = work.quantised * micros * weights / rates.dequantised
    calls = micros * (forwards + shape.layers) * rates.call_s
    working = arithmetic + traffic / rates.memory_bytes + dequantising
    working = working + calls if target.kind == "cpu" else max(working, calls)  # a GPU works while Python queues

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
