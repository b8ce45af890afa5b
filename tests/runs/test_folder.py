import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from trickletune.engine.api import following, job
from trickletune.engine.errors import UserError
from trickletune.engine.events import RunFailed
from trickletune.engine.export.origin import Origin
from trickletune.engine.files import atomic_folder
from trickletune.engine.places import own_folder
from trickletune.engine.planning.adapters import WEIGHTS_FILE
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.training.checkpoints import Checkpoints, State

from tests.support.commands import trickletune


@pytest.mark.parametrize(
    "stored", [{"format_version": 1, "model": "a/b"}, {"format_version": 1, "settings": {"model": "a/b"}}]
)
def test_a_users_folder_that_looks_like_a_run_is_left_alone(tmp_path, stored):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.jsonl").write_text("mine")
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="already in use"):
        Run.create(Settings(model="a/b", out=tmp_path))
    assert (tmp_path / "data" / "mine.jsonl").read_text() == "mine"


def test_a_run_that_never_trained_can_be_started_again(tmp_path):
    settings = Settings(model="a/b", out=tmp_path / "run")
    Run.create(settings).event_log.append(RunFailed(message="No network."))
    run = Run.create(settings)
    assert run.events == []
    with run.exclusively(timeout=0), pytest.raises(UserError, match="already in use"):
        Run.create(settings)
    run.events_file.write_text('{"kind": "step"}\n')
    with pytest.raises(UserError, match="already in use"):
        Run.create(settings)


def test_a_folder_held_open_for_a_moment_is_still_published(tmp_path, monkeypatch):
    rename, failures = type(tmp_path).rename, [PermissionError()]

    def flaky(path, target):
        if failures:
            raise failures.pop()
        return rename(path, target)

    monkeypatch.setattr(type(tmp_path), "rename", flaky)
    with atomic_folder(tmp_path / "adapter") as temporary:
        (temporary / "weights").write_text("kept")
    assert (tmp_path / "adapter" / "weights").read_text() == "kept"


def test_after_a_crash_the_newest_checkpoint_outranks_an_earlier_pauses_adapter(tmp_path):
    run = Run.create(Settings(model="a/model", out=str(tmp_path / "run")))
    checkpoints = Checkpoints(run.folder)

    def save(step):
        checkpoints.save(State(step), lambda temporary: (temporary / WEIGHTS_FILE).write_text(str(step)), None)

    save(1)
    assert run.tuned_weights == checkpoints.folder(1)
    checkpoints.publish(1)
    assert run.tuned_weights == Origin.choose(run).tuned_weights == run.folder / "adapter"
    save(2)
    assert (run.adapter, run.tuned_weights, Origin.choose(run).tuned_weights) == (None, *[checkpoints.folder(2)] * 2)


def test_a_folder_with_checkpoints_is_in_use_although_its_log_is_empty(tmp_path):
    settings = Settings(model="a/b", out=tmp_path / "run")
    run = Run.create(settings)
    run.checkpoints.save(State(1), lambda temporary: (temporary / WEIGHTS_FILE).write_text("learned"), None)
    run.events_file.write_text("")
    with pytest.raises(UserError, match="already in use"):
        Run.create(settings)
    assert run.checkpoints.read(1)


def test_a_second_job_cannot_take_a_folder_whose_worker_has_not_started_yet(
    chat_model, questions, tmp_path, monkeypatch
):
    def train(seed):
        settings = Settings(model=chat_model, data=questions, out=tmp_path / "run", steps=1, seed=seed)
        return job.TrainingJob(settings).train()

    def start_after_the_second_job(run, **options):
        monkeypatch.setattr(following, "start_worker", start_worker)
        with pytest.raises(UserError, match="already in use"):
            train(seed=2)
        return start_worker(run, **options)

    start_worker = following.start_worker
    monkeypatch.setattr(following, "start_worker", start_after_the_second_job)
    run = train(seed=1)
    assert (run.settings.seed, run.is_finished) == (1, True)


def test_runs_that_start_in_the_same_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "2026-01-01-000000")
    together = threading.Barrier(8)

    def create(seed):
        together.wait()
        return Run.create(Settings(model="a/b", seed=seed))

    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(create, range(8)))
    assert [run.settings.seed for run in runs] == list(range(8))


def test_what_the_user_gave_is_never_rewritten(tmp_path):
    stored = {"format_version": 1, "settings": {"model": "a/b"}, "given": {"model": "a/b"}, "added_later": 1}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    Run(tmp_path).save_settings(Settings(model="a/b", dtype="bf16"))
    rewritten = json.loads((tmp_path / "run.json").read_text())
    assert (rewritten["given"], rewritten["added_later"]) == ({"model": "a/b"}, 1)
    assert (Run(tmp_path).settings.dtype, Run(tmp_path).settings_as_given.dtype) == ("bf16", "auto")


@pytest.mark.parametrize(
    ("stored", "remedy"),
    [
        ({}, "Restore the file"),
        ({"settings": {}, "given": {}}, "Restore the file"),
        ({"format_version": 2}, "Update Trickletune"),
    ],
)
def test_only_a_later_format_calls_for_an_update(tmp_path, stored, remedy):
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=remedy):
        _ = Run(tmp_path).settings


def test_no_worker_can_start_while_a_run_is_being_deleted(monkeypatch):
    run, held = Run.create(Settings(model="a/b")), []
    rmtree = shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda path: (held.append(run.has_worker()), rmtree(path)))
    run.delete()
    assert (held, run.folder.exists()) == ([True], False)


def test_a_new_run_says_that_the_chosen_folder_is_unknown(chat_model, questions):
    own_folder().mkdir(exist_ok=True)
    (own_folder() / "places.json").write_text("")
    printed = trickletune("train", "--model", chat_model, "--data", questions, "--steps", 1).stderr
    assert "Trickletune is using its own folder" in printed
