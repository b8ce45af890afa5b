"""A process's place among those that train one run together."""

import os
from typing import NamedTuple


class Rank(NamedTuple):
    number: int = 0
    """The leader's is 0."""
    size: int = 1
    local_number: int = 0
    local_size: int = 1
    """On this computer."""


ALONE = Rank()


def torchrun_rank() -> Rank | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return Rank(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


def own_rank(processes: int, number: int = 0) -> Rank:
    """Among so many processes on this computer, unless torchrun has started this one and says otherwise."""
    return torchrun_rank() or Rank(number, processes, number, processes)
