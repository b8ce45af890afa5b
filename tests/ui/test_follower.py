"""The follower, without a page."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.events import Note, RunFailed, RunFinished, RunPaused
from trickletune.engine.projects.registry import create_project
from trickletune.engine.runs.event_log import EventReader
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.ui.follower import Follower
from trickletune.ui.markup import OWN_FAULT
from trickletune.ui.run_view import RunView
from trickletune.ui.train.status import run_status

from tests.support.release import copy_release
from tests.support.waiting import PATIENCE_S, wait_until


@pytest.fixture
def run():
    run = Run.create(Settings(model="a/b"))
    run.event_log.append(Note(message="first"))
    return run


def test_a_finished_run_is_never_shown_as_training(run, monkeypatch):
    run.event_log.append(RunFinished())
    monkeypatch.setattr(threading.Thread, "start", lambda thread: None)  # as if the thread never got its turn
    follower = Follower()
    assert (follower.is_training, follower.snapshot(run).is_finished) == (False, True)


def test_a_run_whose_settings_are_damaged_is_shown_with_the_reason(tmp_path):
    run = Run(copy_release(tmp_path.resolve() / "stored") / "runs" / "lora-finished")
    (run.folder / "run.json").write_text("")
    follower = Follower()
    assert "run.json is not valid JSON" in run_status(follower.snapshot(run))


@pytest.mark.parametrize("error", [OSError(errno.EIO, "The drive failed"), KeyError("a fault of ours")])
def test_following_carries_on_after_an_error(run, monkeypatch, error):
    with run.exclusively(timeout=0):  # as a live worker does
        follower = Follower()
        assert follower.run_in_progress().folder == run.folder
        with monkeypatch.context() as patch:
            patch.setattr(EventReader, "read", mock.Mock(side_effect=error))
            wait_until(lambda: follower.snapshot(run).read_error, "the error to be shown")
            assert "still training" in run_status(follower.snapshot(run))
            run.event_log.append(Note(message="second"))
            run.event_log.append(RunFinished())
        wait_until(lambda: follower.snapshot(run).ending, "the ending")
    view = follower.snapshot(run)
    assert (view.notes, view.read_error, view.is_finished) == (["first", "second"], "", True)


def test_a_lasting_error_ends_with_the_worker(run, monkeypatch):
    with run.exclusively(timeout=0):
        follower = Follower()
        assert follower.run_in_progress().folder == run.folder
        monkeypatch.setattr(EventReader, "read", mock.Mock(side_effect=OSError(errno.EIO, "The drive failed")))
        wait_until(lambda: follower.snapshot(run).read_error, "the error to be shown")
    ending = wait_until(lambda: follower.snapshot(run).ending, "the ending")
    assert isinstance(ending, RunFailed)
    assert "The drive failed" in ending.message
    follower.delete(run)
    assert not run.folder.exists()


def test_the_page_is_answered_while_resume_checks_the_files(run, monkeypatch):
    run.event_log.append(RunPaused())
    checking, checked = threading.Event(), threading.Event()

    def slow_rewind(run):
        checking.set()
        checked.wait(PATIENCE_S)
        raise UserError("Checked.")

    monkeypatch.setattr("trickletune.ui.follower.rewind", slow_rewind)
    follower = Follower()
    with ThreadPoolExecutor(2) as pool:
        resuming = pool.submit(follower.resume, run)
        try:
            assert checking.wait(PATIENCE_S)
            assert pool.submit(follower.snapshot, run).result(timeout=30).ending == RunPaused()
            with pytest.raises(UserError, match="still busy"):
                follower.delete(run)
        finally:
            checked.set()
    assert str(resuming.exception()) == "Checked."


def test_an_event_that_cannot_be_shown_does_not_take_the_later_ones_with_it(run, monkeypatch):
    run.event_log.append(Note(message="second"))
    run.event_log.append(RunFinished())
    apply = RunView.apply

    def failing(view, event):
        if getattr(event, "message", None) == "first":
            raise KeyError("a fault of ours")
        apply(view, event)

    monkeypatch.setattr(RunView, "apply", failing)
    view = Follower().snapshot(run)
    assert (view.notes, view.is_finished) == ([OWN_FAULT, "second"], True)


def test_a_new_run_stays_reserved_until_its_worker_holds_the_lock(tmp_path, monkeypatch):
    settings, follower, looks = Settings(model="a/b", out=tmp_path / "run"), Follower(), []

    def has_worker(run):
        with pytest.raises(UserError, match="being trained right now"), run.reserved():
            pass
        looks.append(run)
        return len(looks) == 2

    worker = mock.Mock(**{"poll.return_value": None})
    monkeypatch.setattr("trickletune.ui.follower.start_worker", lambda run: worker)
    monkeypatch.setattr(Run, "has_worker", has_worker)
    run = follower.start(create_project("New"), settings)
    assert len(looks) == 2
    with looks[0].reserved():
        looks[0].event_log.append(RunFinished())
    wait_until(lambda: follower.snapshot(run).ending, "the ending")


def test_a_run_that_a_command_resumes_is_followed_again_and_another_is_queued_behind_it(run, monkeypatch):
    monkeypatch.setattr("trickletune.ui.follower.queue_new_run", queue_new_run := mock.Mock())
    run.event_log.append(RunPaused())
    follower = Follower()
    assert (follower.snapshot(run).ending, follower.is_training) == (RunPaused(), False)
    with run.exclusively(timeout=0):
        run.event_log.remove(lambda event: isinstance(event, RunPaused))
        assert follower.start(create_project("Other"), Settings(model="a/b")) is queue_new_run.return_value
        with pytest.raises(UserError, match="is training already"):
            follower.resume(run)
        assert (follower.snapshot(run).ending, follower.last_ending) == (None, None)
        run.event_log.append(RunFinished())
    assert wait_until(lambda: follower.last_ending, "the ending")[1].folder == run.folder
