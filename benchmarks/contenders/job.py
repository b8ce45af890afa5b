"""What a contender is asked and what it answers. It uses only the standard library, for Soup's sake."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

RANK, ALPHA, WARMUP, WEIGHT_DECAY = 16, 32, 0.05, 0.01
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
UNLEARNED = -100
FORMATS = ("fp32", "bf16", "bf16 with autocast")
"""How a peer may compute. PEFT keeps an adapter in fp32, so only autocast brings its products into bf16 too."""

Example = dict[str, list[int]]
"""An example's `input_ids` and `labels`."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One epoch of LoRA on all linears."""

    model: str
    """The model's folder."""
    examples: list[Example]
    batch: int
    device: str
    order: list[int] = field(default_factory=list)
    """The order in which Trickletune takes the examples."""
    held_out: list[Example] = field(default_factory=list)
    lr: float = 2e-4
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def weights_dtype(self) -> str:
        """torch's name for the type of a peer's frozen weights."""
        return "float32" if self.options["format"] == "fp32" else "bfloat16"

    @property
    def uses_autocast(self) -> bool:
        return bool(self.options["format"] == "bf16 with autocast")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    seconds: float
    """The time from the start of the first update to the end of the last."""
    peak_gib: float
    flop: float | None = None
    reading_s: float | None = None
    held_out_loss: float | None = None
    """That of the trained adapter on the stock model."""
    base_loss: float | None = None
    notes: list[str] = field(default_factory=list)


def peak_gib(device: str) -> float:
    import resource

    import torch

    if device.startswith("cuda"):
        return torch.cuda.max_memory_reserved() / 2**30
    if sys.platform == "linux":  # getrusage would report the parent's peak, if that was higher
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def serve(train: Callable[[Job], Outcome]) -> None:
    """Read the job from a file in the working directory, train, and write the outcome beside it."""
    outcome = train(Job(**json.loads(Path("job.json").read_text())))
    Path("outcome.json").write_text(json.dumps(asdict(outcome)))
