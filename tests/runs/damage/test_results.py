"""Lost or damaged checkpoints, adapters and models never cost a run what it has learned."""

import json
import shutil

import pytest
from trickletune.engine.api import following
from trickletune.engine.api.job import TrainedRun, TrainingJob
from trickletune.engine.errors import UserError
from trickletune.engine.events import RunPaused
from trickletune.engine.export.origin import Origin
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_before_use, restore_adapter
from trickletune.engine.runs.resuming import continuation, rewind
from trickletune.engine.settings import Settings
from trickletune.engine.workers.launch import start_worker

from tests.support.commands import trickletune
from tests.support.damage import ASKING, WEIGHTS, contents, flip_last_byte, notes
from tests.support.slow_tier import PLANNER, READERS, STORED_RUNS, STREAMING

pytestmark = pytest.mark.slow(inputs=STORED_RUNS, ignores=STREAMING + PLANNER + READERS)


@pytest.mark.parametrize("name", ["lora-paused", "elevator-paused", "full-paused"])
def test_a_run_without_its_checkpoints_does_not_start_again(runs, name):
    shutil.rmtree(runs / name / "checkpoints")
    before = contents(runs / name)
    assert "checkpoints folder back" in trickletune("resume", runs / name, status=2).stderr
    assert contents(runs / name) == before


def test_an_adapter_is_enough_to_show_that_checkpoints_are_missing(runs):
    shutil.rmtree(runs / "lora-paused" / "checkpoints")
    (runs / "lora-paused" / "events.jsonl").unlink()
    with pytest.raises(UserError, match="start a new run from its result"):
        rewind(Run(runs / "lora-paused"))


def test_an_elevator_run_without_its_store_waits_for_it(runs):
    run = runs / "elevator-finished"
    shutil.rmtree(run / "model")
    for step in Run(run).checkpoints.steps():  # leave only the checkpoints that need the store
        if not json.loads((Run(run).checkpoints.folder(step) / "stored.json").read_text()):
            shutil.rmtree(Run(run).checkpoints.folder(step))
    (run / "store").rename(runs / "away")
    assert "Every checkpoint" in trickletune("resume", run, status=2).stderr
    (runs / "away").rename(run / "store")
    trickletune("resume", run)
    assert "Resumed after update 12." in notes(run)


@pytest.mark.parametrize("harm", ["delete", "damage"])
def test_an_adapter_that_is_ahead_of_the_checkpoints_is_kept(paused, harm):
    run = paused
    learned, last = contents(run.adapter), run.last_checkpoint
    shutil.rmtree(last) if harm == "delete" else flip_last_byte(last / "optimizer.safetensors")
    printed = trickletune("resume", run.folder).stderr
    assert contents(run.folder / "adapter-set-aside") == learned
    assert "adapter-set-aside" in notes(run.folder)
    assert "adapter-set-aside" in printed
    assert "has no intact checkpoint of it" in printed
    assert "Resumed after update" in printed


def test_an_ordinary_resume_sets_nothing_aside(runs):
    rewind(Run(runs / "lora-paused"))
    assert [path.name for path in (runs / "lora-paused").glob("adapter*")] == ["adapter"]


@pytest.mark.parametrize("use", ["resume", "resume from Python", "chat", "export", "train more"])
def test_a_finished_runs_damaged_adapter_is_rebuilt(runs, tmp_path, use):
    run = runs / "lora-finished"
    sound = contents(run / "adapter")
    flip_last_byte(run / "adapter" / WEIGHTS)
    damaged = contents(run / "adapter")
    if use == "resume":
        assert "was rebuilt" in trickletune("resume", run).stderr
    elif use == "resume from Python":
        assert TrainingJob.resume(run).adapter == run / "adapter"
    elif use == "chat":
        assert "was rebuilt" in trickletune("chat", run, *ASKING).stderr
    elif use == "export":
        assert "was rebuilt" in TrainedRun(run).export("adapter", tmp_path / "out").notes[0]
        assert (tmp_path / "out" / WEIGHTS).read_bytes() == (run / "adapter" / WEIGHTS).read_bytes()
    else:
        continuation(Run(run))
    assert (contents(run / "adapter"), contents(run / "adapter-set-aside")) == (sound, damaged)


def test_an_adapter_is_rebuilt_only_from_the_checkpoint_that_it_came_from(runs):
    run = Run(runs / "lora-finished")
    sound = contents(run.adapter)
    flip_last_byte(run.last_checkpoint / WEIGHTS)
    assert restore_adapter(run) is None
    flip_last_byte(run.adapter / WEIGHTS)
    with pytest.raises(UserError, match="and so is the checkpoint of update 12"):
        restore_adapter(run)
    flip_last_byte(run.adapter / WEIGHTS)
    shutil.rmtree(run.last_checkpoint)
    assert (restore_adapter(run), contents(run.adapter)) == (None, sound)


def test_a_damaged_checkpoint_is_not_chatted_with(runs):
    flip_last_byte(Run(runs / "full-paused").last_checkpoint / "trained.safetensors")
    with pytest.raises(UserError, match="is damaged"):
        check_before_use(Run(runs / "full-paused"))


def test_a_stopped_runs_adapter_outlives_its_checkpoint(paused):
    shutil.rmtree(paused.last_checkpoint)
    assert check_before_use(paused) == []
    assert paused.tuned_weights == Origin.choose(paused).tuned_weights == paused.folder / "adapter"


def test_an_older_checkpoint_is_never_used_in_silence(paused):
    paused.event_log.remove(lambda event: isinstance(event, RunPaused))  # as after a crash
    shutil.rmtree(paused.last_checkpoint)
    assert "is gone, so the older one" in trickletune("chat", paused.folder, *ASKING).stderr


@pytest.fixture
def rewritten(runs):
    """A finished elevator run whose model has checksums, since today's code wrote it."""
    shutil.rmtree(runs / "elevator-finished" / "model")
    trickletune("resume", runs / "elevator-finished")
    return Run(runs / "elevator-finished")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("harm", [flip_last_byte, cut_short])
def test_a_damaged_model_is_refused_and_then_written_again(rewritten, tmp_path, harm):
    run, sound = rewritten, contents(rewritten.model)
    assert check_before_use(run, exporting=True) == []
    Run.create(Settings(model=run.model, out=tmp_path / "child"))
    harm(run.model / "model.safetensors")
    damaged = contents(run.model)
    for command in (
        ("export", run.folder, "--format", "merged", "--out", tmp_path / "out"),
        ("chat", run.folder, *ASKING),
        ("train", "--model", run.model, "--data", run.settings.data, "--out", tmp_path / "out"),
    ):
        assert "trickletune resume" in trickletune(*command, status=2).stderr
    assert not (tmp_path / "out").exists()
    assert "so it is written again" in trickletune("resume", run.folder).stderr
    assert (contents(run.model), contents(run.folder / "model-set-aside")) == (sound, damaged)


def test_a_damaged_model_stays_if_its_checkpoint_is_gone(rewritten):
    flip_last_byte(rewritten.model / "model.safetensors")
    shutil.rmtree(rewritten.last_checkpoint)
    before = contents(rewritten.folder)
    assert "is damaged or gone" in trickletune("resume", rewritten.folder, status=2).stderr
    assert contents(rewritten.folder) == before


def test_a_model_without_checksums_is_checked_as_far_as_it_can_be(runs):
    run = Run(runs / "full-finished")
    assert "has no checksums" in check_before_use(run, exporting=True)[0]
    cut_short(run.model / "model.safetensors")
    with pytest.raises(UserError, match="trickletune resume"):
        check_before_use(run)


def test_a_second_resume_is_refused_before_the_first_ones_worker_has_started(runs, monkeypatch):
    def start_after_the_others(run, **options):
        for other in (lambda: TrainingJob.resume(run.folder), run.delete):
            with pytest.raises(UserError, match="being trained right now"):
                other()
        return start_worker(run, **options)

    monkeypatch.setattr(following, "start_worker", start_after_the_others)
    run = TrainingJob.resume(runs / "lora-paused")
    assert run.is_finished
    assert "Traceback" not in run.log_file.read_text()
