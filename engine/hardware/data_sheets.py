"""Describes computers other than this one, which are known only by their data sheets."""

import difflib
import re
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Self

from trickletune.assets import ASSETS
from trickletune.engine.errors import UserError
from trickletune.engine.files import read_json_object
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.hardware.rates import DTYPES
from trickletune.engine.hardware.target import GPU_BUILD_LIBRARY_BYTES, LIBRARY_BYTES, Target
from trickletune.engine.rules import Rule
from trickletune.engine.units import GIB

KINDS = {"NVIDIA card": "cuda", "AMD card": "rocm", "Mac": "mps", "Processor only": "cpu"}
"""The kind of device for each name that the description of an unlisted computer may begin with."""
USUAL_RAM_GIB = 32
"""The RAM that is assumed beside a card."""

_CARD_KINDS = ("cuda", "rocm")
_GIB_RULE, _TFLOPS_RULE = Rule(float, "", low=1, high=4096), Rule(float, "", low=0.01, high=10_000)
_NUMBER = r"(-?[0-9]+(?:\.[0-9]+)?) ?"
_RAM_PART = re.compile(rf", {_NUMBER}gi?b (?:of )?ram$")
_TYPED_PARTS = re.compile(rf", {_NUMBER}gi?b, {_NUMBER}tflops$")
_EXAMPLE = "NVIDIA card, 8 GiB, 25 TFLOPS, 32 GiB of RAM"
_ACHIEVED_SHARE = 0.55  # of a data sheet's rates is reached by a large product or a plain copy
_GPU_OVERHEAD_GIB = 0.6  # the driver's context and the desktop
_SYSTEM_RAM_GIB = 3
_MAC_GPU_SHARE = 0.7


@dataclass(frozen=True, kw_only=True)
class DataSheet:
    """A computer's published memory and speed."""

    name: str
    kind: str
    """The kind of device: cpu, cuda, rocm or mps."""
    memory_gib: float
    tflops: float
    """Its peak TFLOP a second in `dtype`, which is its fastest number format."""
    dtype: str
    fp32_tflops: float
    memory_gb_per_s: float

    @classmethod
    def like_others(cls, kind: str, memory_gib: float, tflops: float) -> "DataSheet":
        """Describe a computer by scaling the listed one of its kind that is nearest in speed."""
        near = min((s for s in data_sheets().values() if s.kind == kind), key=lambda sheet: abs(sheet.tflops - tflops))
        scale = tflops / near.tflops
        faster = {"fp32_tflops": near.fp32_tflops * scale, "memory_gb_per_s": near.memory_gb_per_s * scale}
        return replace(near, name="that computer", memory_gib=memory_gib, tflops=tflops, **faster)  # type: ignore[arg-type]

    def target(self, ram_gib: float) -> Target:
        """Return the target to plan for. `ram_gib` matters only for a GPU with memory of its own."""
        device = "cuda:0" if self.kind in _CARD_KINDS else self.kind
        traits = traits_of(device)
        host = max(0.0, (ram_gib if traits.has_own_memory else self.memory_gib) - _SYSTEM_RAM_GIB)
        if traits.has_own_memory:
            free = max(0.0, self.memory_gib - _GPU_OVERHEAD_GIB)
        else:
            free = min(host, self.memory_gib * _MAC_GPU_SHARE) if traits.is_gpu else host
        typical, bandwidth = traits.typical_rates, self.memory_gb_per_s * 1e9 * _ACHIEVED_SHARE
        rates = replace(
            typical,
            flop={
                name: (self.fp32_tflops if name == "fp32" else self.tflops) * 1e12 * _ACHIEVED_SHARE for name in DTYPES
            },
            memory_bytes=bandwidth,
            dequantised=typical.dequantised * bandwidth / typical.memory_bytes,
            source="data sheet",
        )
        return Target(
            device=device,
            name=self.name,
            free_bytes=int(free * GIB),
            host_free_bytes=int(host * GIB),
            fast_dtype=self.dtype,
            library_bytes=GPU_BUILD_LIBRARY_BYTES if traits.has_own_memory else LIBRARY_BYTES,
            fused_attention=self.kind in ("cpu", "cuda"),  # as the probes answer: ROCm and MPS have none to rely on
            rates=rates,
        )


@cache
def data_sheets() -> dict[str, DataSheet]:
    """Return the computers that ship with the app, by name."""
    return {entry["name"]: DataSheet(**entry) for entry in read_json_object(ASSETS / "computers.json")["computers"]}


def is_card(name: str) -> bool:
    """Return whether a listed computer, or one of `KINDS`, is a GPU with memory of its own and RAM beside that."""
    return (data_sheets()[name].kind if name in data_sheets() else KINDS.get(name)) in _CARD_KINDS


@dataclass(frozen=True)
class OtherComputer:
    """What the setting `computer` says. `parse` reads the setting's spelling, and `str` writes it."""

    name: str
    """A listed computer, or one of `KINDS`. Only the latter has `memory_gib` and `tflops`."""
    _: KW_ONLY
    memory_gib: float | None = None
    tflops: float | None = None
    ram_gib: float | None = None
    """The RAM beside a card."""

    def __post_init__(self) -> None:
        if self.name in KINDS:
            _GIB_RULE.check_as("The computer's memory in GiB", self.memory_gib)
            _TFLOPS_RULE.check_as("The computer's speed in TFLOPS", self.tflops)
        if self.ram_gib is not None:
            if not is_card(self.name):
                raise UserError(f'The memory of "{self.name}" is its RAM, so leave out the part about RAM.')
            _GIB_RULE.check_as("The computer's RAM in GiB", self.ram_gib)

    def __str__(self) -> str:
        figures = ((self.memory_gib, "GiB"), (self.tflops, "TFLOPS"), (self.ram_gib, "GiB of RAM"))
        return ", ".join([self.name, *(f"{number:g} {unit}" for number, unit in figures if number is not None)])

    @classmethod
    def parse(cls, computer: str | None) -> Self | None:
        """Read the setting, whatever its case and spacing. No text means this computer, for which None is returned."""
        text = ", ".join(" ".join(part.split()) for part in (computer or "").casefold().split(","))
        if not text:
            return None
        ram_gib = None
        if ram := _RAM_PART.search(text):
            text, ram_gib = text[: ram.start()], float(ram[1])
        listed, kinds = ({name.casefold(): name for name in names} for names in (data_sheets(), KINDS))
        if text in listed:
            return cls(listed[text], ram_gib=ram_gib)
        if (typed := _TYPED_PARTS.search(text)) and (kind := kinds.get(text[: typed.start()])):
            return cls(kind, memory_gib=float(typed[1]), tflops=float(typed[2]), ram_gib=ram_gib)
        close = [name for name in listed if text in name] or difflib.get_close_matches(text, listed, 3) or listed
        names = ", ".join(f'"{listed[name]}"' for name in close)
        raise UserError(
            f'The computer "{computer}" is not known. Name a listed one, such as {names}. Or describe it as in '
            f'"{_EXAMPLE}", beginning with one of: {", ".join(KINDS)}.'
        )

    def target(self) -> Target:
        """Return the target to plan for."""
        if self.memory_gib and self.tflops:
            sheet = DataSheet.like_others(KINDS[self.name], self.memory_gib, self.tflops)
        else:
            sheet = data_sheets()[self.name]
        return sheet.target(self.ram_gib or USUAL_RAM_GIB)


def described_target(computer: str | None) -> Target | None:
    """Return the device that the setting `computer` describes, or None for this computer, which `find_target` finds."""
    other = OtherComputer.parse(computer)
    return other.target() if other else None
