"""The entry points of the worker processes. Each imports torch only in its own process."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import Publish, end_with


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """How far a trial of a few real updates has come. It ends with `tokens_per_s`, or with `out_of_memory`."""

    stage: str = "load"
    message: str = "Starting"
    done: float = 0
    total: float = 0
    peaks: dict[str, float] = field(default_factory=dict)
    """The peak memory of each stage that has ended, in GiB."""
    estimated_gib: float | None = None
    estimated_tokens_per_s: float | None = None
    tokens_per_s: float | None = None
    out_of_memory: bool = False


def train(run_folder: str, owner: str = "") -> None:
    """Be a run's training worker. Given the id of an owning process, end when that does."""
    if owner:
        end_with(int(owner))
    from trickletune.engine.workers.training import work

    work(Run(Path(run_folder)))


def train_queued(run_folder: str) -> None:
    """Be the worker of the queue's next run, which it first takes back to its newest intact checkpoint."""
    from trickletune.engine.workers.queue import claim
    from trickletune.engine.workers.training import work

    run = Run(Path(run_folder))
    with ExitStack() as reservation:
        if claim(run, reservation):
            work(run, waits_for_device=True)


def measure(publish: Publish[Measurement], settings: Settings) -> Measurement:
    """Try a few real updates, publishing every change, so that a task that is killed has said how far it got."""
    from trickletune.engine.workers import measuring

    return measuring.measure(publish, settings)


def family_problem(config: str) -> str | None:
    """Return why a model with this config.json cannot be trained, or None if its miniature passes the self-check."""
    with importing_torch():
        from trickletune.engine.streaming.devices import Device
        from trickletune.engine.streaming.selfcheck import self_check

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(config, encoding="utf-8")
        try:
            self_check(Path(folder), Device())
        except UserError as error:
            return str(error).replace(str(Path(folder) / "config.json"), "The model's config.json")
    return None


def adapter_problem(adapter: Path, model: Path) -> str | None:
    """Return why a saved adapter cannot be continued on this model, or None if every tensor of it has its place."""
    with importing_torch():
        from trickletune.engine.streaming.saved_adapter import Placement
        from trickletune.engine.weights.meta_model import MetaModel

    try:
        Placement(adapter, MetaModel(model)).require_the_models_tables()
    except UserError as error:
        return str(error)
    return None
