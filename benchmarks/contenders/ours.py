"""Trickletune, as its worker runs it. The option `layout` overrides fields of the plan; the rest are settings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore, write_store
from trickletune.engine.events import Event, Note, Step
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.target import find_target
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings

from benchmarks.contenders.job import ALPHA, RANK, UNLEARNED, Example, Job, Outcome, peak_gib, serve


def _samples(examples: list[Example]) -> list[Sample]:
    return [
        Sample(np.array(example["input_ids"]), np.array(example["labels"]) != UNLEARNED, key)
        for key, example in enumerate(examples)
    ]


def token_store(examples: list[Example], folder: Path) -> TokenStore:
    folder.mkdir()
    write_store(folder, ((sample, sample.key, 0) for sample in _samples(examples)))
    return TokenStore(folder)


class Steps:
    def __init__(self) -> None:
        self.events: list[Step] = []
        self.notes: list[str] = []

    def emit(self, event: Event) -> None:
        if isinstance(event, Step):
            self.events.append(event)
        if isinstance(event, Note):
            self.notes.append(event.message)

    def check(self) -> None:
        """Nobody stops a benchmark."""


def train(job: Job) -> Outcome:
    with importing_torch(job.device):
        from trickletune.engine.hardware.sharing import share_computer
        from trickletune.engine.streaming.opening import open_model
        from trickletune.engine.training.loop import Trainer

    store, steps, options = token_store(job.examples, Path("tokens")), Steps(), dict(job.options)
    overrides = options.pop("layout", {})
    settings = Settings(
        model=job.model,
        device=job.device,
        batch=job.batch,
        seq_len=int(store.lengths.max()),
        epochs=1,
        holdout=0,
        rank=RANK,
        alpha=ALPHA,
        lr=job.lr,
        save_minutes=1e6,
        **options,
    )
    share_computer(settings.keep_usable)
    planner = Planner(settings, load_shape(job.model), find_target(job.device)).for_examples(store)
    model, plan, spec, autotuner, _ = open_model(planner, Path(job.model), steps)
    if overrides:
        model.arrange(replace(model.layout, **overrides))
    print(model.layout, plan.parts, flush=True)
    Trainer(model, spec, store, Path.cwd(), steps, autotuner=autotuner).train()
    seconds, flop, reading = (
        sum(getattr(step, key) for step in steps.events) for key in ("seconds", "flop", "reading_s")
    )
    peak = max(step.peak_gib for step in steps.events) if job.device != "cpu" else peak_gib(job.device)
    outcome = Outcome(seconds=seconds, peak_gib=peak, flop=flop, reading_s=reading, notes=steps.notes)
    return _with_stock_losses(outcome, job) if job.held_out else outcome


def _with_stock_losses(outcome: Outcome, job: Job) -> Outcome:
    """Add the held-out loss in stock transformers + PEFT, in fp32, without the saved adapter and with it."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from benchmarks.contenders.held_out import held_out_loss

    base = AutoModelForCausalLM.from_pretrained(job.model, dtype="float32")
    before = held_out_loss(base, job)
    tuned = PeftModel.from_pretrained(base, Path("adapter").resolve(), torch_device="cpu")
    return replace(outcome, base_loss=before, held_out_loss=held_out_loss(tuned, job))


if __name__ == "__main__":
    serve(train)
