"""Remembers that the self-check has passed, for as long as nothing changes that could change its outcome.

The check is seeded, so the same code on the same processor gives the same result. A GPU's result also depends on its
driver and on other programs, so there every run is checked. A failure raises, and so is never recorded.
"""

from typing import NamedTuple

from trickletune.engine.cache import recall, remember
from trickletune.engine.streaming.conditions import conditions_of
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.selfcheck import Variant
from trickletune.engine.weights.source import ModelSource

_CACHE = "self-checks"


class PassedCheck(NamedTuple):
    error: float
    """The worst relative error in fp32."""
    loaded_bytes: int
    """How much the process grew by the library code that the check brought into memory."""


class CheckRecord:
    """The place in the cache for one architecture's check, in one variant, on this computer as it is now."""

    def __init__(self, source: ModelSource, device: Device, variant: Variant) -> None:
        conditions = conditions_of(device)
        self._key = conditions and [source.config(), repr(variant), conditions]

    def read(self) -> PassedCheck | None:
        earlier = self._key and recall(_CACHE, self._key)
        return PassedCheck(*earlier) if earlier else None

    def write(self, passed: PassedCheck) -> None:
        if self._key:
            remember(_CACHE, self._key, passed)
