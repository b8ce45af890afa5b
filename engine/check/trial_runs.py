"""Trains the trial model in real workers, as the app does, and judges the runs by their events.

One run is killed and resumed, and a second is left alone. Both are planned far longer than they may go on, so it does
not matter how many updates a fast GPU makes before it is stopped.
"""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trickletune.engine import events
from trickletune.engine.api.exporting import export_run
from trickletune.engine.api.job import new_run
from trickletune.engine.check.report import Check, Checking, failing_as, percent
from trickletune.engine.errors import UserError
from trickletune.engine.export.request import Request
from trickletune.engine.hardware.records import known_library_bytes
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.estimate import count_tokens
from trickletune.engine.planning.footprint import model_bytes
from trickletune.engine.planning.plan import Plan
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import rewind
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import Publish
from trickletune.engine.units import GIB, size_text
from trickletune.engine.workers.launch import follow, start_worker

_UPDATES_BEFORE_KILL, _UPDATES_AFTER_RESUME = 2, 3
_ROOM_FOR_WEIGHTS = 0.25  # the share of the model's weights that the limit allows, beyond the least that a run needs
_LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 1e-2, "fp16": 1e-2}  # a GPU adds in no fixed order, so no two runs are equal
_SLOWEST_SHARE = 0.2  # of the estimated speed; spilling GPU memory and emulated arithmetic are slower still


def try_training(publish: Publish[Checking], scratch: Path, target: Target) -> None:
    """Publish the checks of the memory limit, resuming, the export and the speed."""
    checks: list[Check] = []

    def begin(doing: str) -> None:
        publish(Checking(doing, tuple(checks)))

    begin("Training, and then killing the run")
    settings, plan = _plan_trial(scratch, target)
    with new_run(replace(settings, out=str(scratch / "killed"), save_every=_UPDATES_BEFORE_KILL)) as killed:
        _train_until(killed, lambda event: isinstance(event, events.Saved), kill=True)
        begin("Resuming the run")
        rewind(killed)
        resumed_after = killed.last_saved_step
        last = resumed_after + _UPDATES_AFTER_RESUME
        _train_until(killed, lambda event: isinstance(event, events.Step) and event.step >= last)
    begin("Training again, to compare")
    with new_run(replace(settings, out=str(scratch / "whole"))) as whole:
        _train_until(whole, lambda event: isinstance(event, events.Step) and event.step >= last)

    resumed, uninterrupted = (run.event_log.of(events.Step)[:last] for run in (killed, whole))
    resident = whole.event_log.of(events.Planned)[-1].layout["resident"]
    checks.append(judge_memory([*resumed, *uninterrupted], plan.budget_gib, resident))
    checks.append(judge_resume(resumed, uninterrupted, resumed_after, plan.layout.dtype))
    begin("Exporting a GGUF file")
    with failing_as("Export", checks):
        exported = export_run(Request(run=killed.folder, format="gguf", out=scratch / "export"))
        checks.append(Check("Export", True, f"A GGUF of {size_text(exported.size)}. {' '.join(exported.checks)}"))
    if plan.tokens_per_s:  # or else the speed test has failed, which is a check of its own
        checks.append(judge_speed(uninterrupted, plan.tokens_per_s))
    begin("Tidying up")


def _plan_trial(scratch: Path, target: Target) -> tuple[Settings, Plan]:
    """Write some examples, and return settings whose memory limit has no room for most of the model."""
    rows = [{"question": f"What follows {number}?", "answer": f"After it comes {number + 1}."} for number in range(99)]
    data = scratch / "examples.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    settings = Settings(
        model=str(scratch / "model"),
        data=str(data),
        device=target.device,
        dtype=target.fast_dtype,
        steps=10_000,
        batch=2,
        holdout=0,
        lr=1e-3,
        warmup=0,
    )
    target = replace(target, library_bytes=max(target.library_bytes, known_library_bytes(target.name) or 0))
    planner = count_tokens(settings, target=target)[0]
    fitter = planner.fitter()
    limit = fitter.peak(fitter.leanest()) + _ROOM_FOR_WEIGHTS * model_bytes(planner.shape)
    settings = replace(settings, memory_gib=round(limit / GIB, 2))
    return settings, count_tokens(settings, target=target)[0].require_fit()


def _train_until(run: Run, is_enough: Callable[[events.Event], bool], kill: bool = False) -> None:
    """Start a worker and, at the first event that is enough, kill it or ask it to stop. Return once it has ended."""
    worker, was_enough = start_worker(run, outlives_caller=False), False
    try:
        for event in follow(run, worker):
            if is_enough(event) and not was_enough:
                was_enough = True
                if kill:
                    break
                run.request("stop")
            elif isinstance(event, events.RunFailed):
                last_words = run.log_file.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
                raise UserError(event.message if event.expected or not last_words else last_words[0])
    finally:
        worker.kill()
        worker.wait()
    if not was_enough:
        raise UserError("The run ended before it had made the updates that it was asked for.")


def judge_memory(steps: Sequence[events.Step], limit_gib: float, resident: int) -> Check:
    peak_gib = max(step.peak_gib for step in steps)
    detail = f"It peaked at {peak_gib:.2f} GiB of {limit_gib:.2f} allowed, with {resident} blocks kept in memory."
    return Check("Memory limit", 0 < peak_gib <= limit_gib, detail)


def judge_resume(
    resumed: Sequence[events.Step], uninterrupted: Sequence[events.Step], killed_after: int, dtype: str
) -> Check:
    """Require the same updates with the same losses, and a loss that falls, since two runs that learn nothing agree."""
    name = "Kill and resume"
    if [step.step for step in resumed] != [step.step for step in uninterrupted]:
        return Check(name, False, "The resumed run repeated or skipped an update.")
    pairs = [(one.loss, other.loss) for one, other in zip(resumed, uninterrupted, strict=True)]
    losses = [(one, other) for one, other in pairs if one is not None and other is not None]
    if len(losses) < len(pairs) or not losses[-1][1] < losses[0][1]:
        return Check(name, False, f"The model did not learn: its losses were {[other for _, other in pairs]}.")
    error = max(abs(one / other - 1) for one, other in losses)
    detail = f"Resumed after update {killed_after}, its losses differ from an unbroken run's by {percent(error)}."
    return Check(name, error <= _LOSS_TOLERANCE[dtype], detail)


def judge_speed(steps: Sequence[events.Step], estimated: float) -> Check:
    speed = statistics.median(step.tokens / max(step.seconds, 1e-6) for step in steps[1:])  # the first one warms up
    detail = f"It trained at {speed:,.0f} tokens a second, and the speed test predicted {estimated:,.0f}."
    passed = speed >= _SLOWEST_SHARE * estimated
    return Check("Speed", passed, detail if passed else f"{detail} Close other programs, and plug a laptop in.")
