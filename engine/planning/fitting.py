"""Choose the fastest layout that stays within a budget."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from engine.hardware.target import Target
from engine.planning.layout import Layout, Stash
from engine.planning.memory import Workload, device_parts, host_bytes
from engine.settings import Settings

# Matrix products are no faster beyond these sizes.
_MICRO_TOKENS = {"cpu": 1024, "cuda": 4096, "mps": 2048}
_TILE_WEIGHTS = {"cpu": 2**22, "cuda": 2**25, "mps": 2**24}
# Below this many tokens, reading the weights again for another pass costs more than moving the block inputs away.
_WORTHWHILE_PASS = {"cpu": 512, "cuda": 8192, "mps": 4096}
_HOST_SHARE = 0.8


def choose_dtype(settings: Settings, work: Workload, target: Target) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    return "fp32" if target.fast_dtype == "fp16" and work.shape.family.overflows_fp16 else target.fast_dtype


def peak_bytes(work: Workload, layout: Layout, target: Target) -> int:
    return sum(device_parts(work, layout, target).values())


def fit_layout(settings: Settings, work: Workload, target: Target, budget: int) -> tuple[Layout, bool]:
    """The layout, and whether it fits. When nothing does, the layout is the leanest there is."""

    def fits(layout: Layout) -> bool:
        on_host = target.kind != "cuda" or host_bytes(work, layout, target) <= target.host_free_bytes * _HOST_SHARE
        return on_host and peak_bytes(work, layout, target) <= budget

    floors = list(_floors(settings, work, target))
    floor = next(filter(fits, floors), None)
    if floor is None:
        return min(floors, key=lambda layout: peak_bytes(work, layout, target)), False

    # Spend what is spare, on whatever saves most time first.
    layers = work.shape.layers
    layout = _grow(floor, "pass_tokens", work.update_tokens, fits)
    layout = _grow(layout, "micro_tokens", min(_MICRO_TOKENS[target.kind], layout.pass_tokens), fits)
    # A CPU rereads a block from the page cache almost for free, but a GPU has to copy it.
    for name in ("kept", "resident") if target.kind == "cpu" else ("resident", "kept"):
        layout = _grow(layout, name, 0 if name == "kept" and work.reply_tokens else layers, fits)
    whole = replace(layout, head_resident=True)
    return (whole if layout.resident == layers and fits(whole) else layout), True


def _floors(settings: Settings, work: Workload, target: Target) -> Iterator[Layout]:
    """Starting points, from the most to the least desirable. 8-bit Adam comes last because it changes the result."""
    on_card = target.kind == "cuda"
    worthwhile = max(work.longest, min(work.update_tokens, _WORTHWHILE_PASS[target.kind]))
    stashes: list[Stash] = ["device", "host", "disk"] if on_card else ["device", "disk"]
    for optimizer in ("adamw", "adamw8bit") if settings.optimizer == "auto" else (settings.optimizer,):
        places = ["device", "host"] if on_card else ["device"]
        if target.kind != "cpu" and settings.optimizer_on != "auto":
            places = [settings.optimizer_on]
        if target.kind == "mps" and optimizer == "adamw8bit":  # bitsandbytes has no 8-bit optimizer for MPS
            places = ["host"]
        for ahead, tokens in ((1, worthwhile), (1, work.longest), (0, work.longest)):
            for place in places:
                for stash in stashes:
                    yield Layout(
                        dtype=choose_dtype(settings, work, target),
                        ahead=ahead,
                        micro_tokens=work.longest,
                        pass_tokens=tokens,
                        stash=stash,
                        tile_weights=_TILE_WEIGHTS[target.kind],
                        optimizer=optimizer,
                        optimizer_on=place,
                    )


def _grow(layout: Layout, name: str, most: int, fits: Callable[[Layout], bool]) -> Layout:
    """Raise one field as far as it fits."""

    def at(value: int) -> Layout:
        return replace(layout, **{name: value})  # type: ignore[arg-type]

    values = range(getattr(layout, name) + 1, most + 1)
    if values and fits(at(most)):  # tried first, since reaching the top can free a buffer
        return at(most)
    fitting = bisect_left(values, True, key=lambda value: not fits(at(value)))
    return at(values[fitting - 1]) if fitting else layout
