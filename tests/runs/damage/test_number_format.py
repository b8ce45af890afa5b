"""A resumed run computes in the number format that it began with, which the release did not store."""

import json
from dataclasses import replace

import pytest
from trickletune.engine.events import Planned
from trickletune.engine.hardware.target import Target
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import continuation, rewind
from trickletune.engine.workers import training

from tests.support.commands import events, write_jsonl
from tests.support.damage import notes
from tests.support.slow_tier import CHAT, EXPORT, READERS, STORED_RUNS

pytestmark = pytest.mark.slow(inputs=STORED_RUNS, ignores=READERS + CHAT + EXPORT)


def leave_dtype_open(run, planned):
    """Make a run look as the release left one whose number format it chose: `auto`, with the choice in its plan."""
    stored = json.loads((run.folder / "run.json").read_text())
    stored["settings"]["dtype"] = stored["given"]["dtype"] = "auto"
    (run.folder / "run.json").write_text(json.dumps(stored))
    records = run.events
    for record in records:
        if record["kind"] == "plan":
            record["layout"]["dtype"] = planned
    write_jsonl(run.events_file, records)


def resumed_planner(run):
    return training._planner(run, training.RunObserver(run, lambda event: None), run.last_checkpoint, int8=None)


def test_a_run_of_the_release_keeps_the_number_format_of_its_last_update(runs):
    run = Run(runs / "lora-paused")
    leave_dtype_open(run, "bf16")
    never_trained = events(run.folder, "plan")[0]
    write_jsonl(run.events_file, [*run.events, never_trained | {"layout": never_trained["layout"] | {"dtype": "fp16"}}])
    rewind(run)
    assert (run.settings.dtype, run.settings_as_given.dtype) == ("bf16", "auto")
    assert continuation(run).settings.dtype == "auto"


def test_a_resume_keeps_its_number_format_although_another_is_faster_now(paused, monkeypatch):
    chosen = paused.event_log.of(Planned)[0].layout["dtype"]
    assert (paused.settings.dtype, paused.settings_as_given.dtype) == (chosen, "auto")
    faster = "bf16" if chosen == "fp32" else "fp32"
    monkeypatch.setattr(training, "planner_for_store", with_fast_dtype(training.planner_for_store, faster))
    rewind(paused)
    planner = resumed_planner(paused)
    assert planner.plan().layout.dtype == chosen
    assert replace(planner, settings=replace(planner.settings, dtype="auto")).plan().layout.dtype == faster


def with_fast_dtype(make_planner, dtype):
    def make(*arguments):
        planner = make_planner(*arguments)
        return replace(planner, target=replace(planner.target, fast_dtype=dtype))

    return make


@pytest.mark.parametrize(("supported", "used"), [(True, "bf16"), (False, "fp32")])
def test_a_resume_changes_its_number_format_only_where_the_device_lacks_it(runs, monkeypatch, supported, used):
    run = Run(runs / "lora-paused")
    leave_dtype_open(run, "bf16")
    rewind(run)
    monkeypatch.setattr(Target, "supports", lambda target, dtype: supported)
    planner = resumed_planner(run)
    assert (planner.plan().layout.dtype, run.settings.dtype) == (used, "bf16")
    assert ("goes on in fp32" in notes(run.folder)) == (not supported)
