"""The queue: its file and its rules without any process, and then the real thing, killed at several moments."""

import json
import os
import shutil
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
from trickletune.engine import events as kinds
from trickletune.engine.api import queueing
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.progress import GaveWay, Working
from trickletune.engine.projects.deleting import delete_project, deletion_consequences
from trickletune.engine.projects.summaries import summarise
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.queue_file import note_stage, queue_path, read_queue
from trickletune.engine.runs.scorecard import latest_scorecard
from trickletune.engine.units import GIB
from trickletune.engine.workers import queue as driving

from tests.support.commands import as_flags, events, started, trickletune
from tests.support.projects import project_with
from tests.support.slow_tier import ENGINE, EXPORT, READERS
from tests.support.waiting import has_ended, wait_until
from trickletune import Project, Queue, Settings, TrainingJob, UserError

SETTINGS = {"steps": 12, "batch": 2, "dropout": 0.1, "save_every": 2, "device": "cpu", "dtype": "fp32"}
slow = pytest.mark.slow(inputs=ENGINE, ignores=READERS + EXPORT)


@pytest.fixture
def queued(monkeypatch):
    """Give a function that queues an empty run. No process is started, so a test drives the queue itself."""
    monkeypatch.setattr(queueing, "keep_going", lambda: None)
    project = project_with("Boats")

    def add(**settings):
        run = Run.create(Settings.from_json(project.choices_with(settings)))
        project.adopt(run)
        queueing.queue_run(run)
        return run

    add.project = project
    return add


def drive(monkeypatch, *endings, score=lambda run: None):
    """Drive the queue with workers that end in these ways, None being a death, and return the runs that they took."""
    taken, endings = [], list(endings)

    def worker(command, log):
        run = Run(log.parent)
        taken.append(run.folder)
        run.event_log.remove(lambda event: isinstance(event, kinds.Ending))
        note_stage(run.folder, "training")
        if ending := endings.pop(0):
            run.event_log.append(ending)
        return mock.Mock(**{"wait.return_value": 0 if ending else -9})

    monkeypatch.setattr(driving, "start_detached", worker)
    driving.drive(score)
    assert not endings and not driving.has_driver()
    return taken


def folders(*runs):
    return [run.folder for run in runs]


def in_queue():
    return [entry.folder for entry in read_queue().entries]


def test_runs_go_in_their_order_and_only_a_finished_one_is_scored(queued, monkeypatch):
    first, second, third = queued(), queued(), queued()
    assert [summarise(run).state for run in (first, second, third)] == ["queued"] * 3
    queueing.move_in_queue(third.folder, 1)
    scored = []
    endings = kinds.RunFailed(message="No."), kinds.RunFinished(), kinds.RunStopped()
    taken = drive(monkeypatch, *endings, score=lambda run: scored.append((run.folder, summarise(second).state)))
    assert (taken, scored, in_queue()) == (folders(third, first, second), [(first.folder, "queued")], [])


@pytest.mark.parametrize("error", [UserError("No test."), KeyError("a fault of ours")])
def test_a_failure_to_score_holds_nothing_up(queued, monkeypatch, error):
    runs, finished = (queued(), queued()), kinds.RunFinished()
    assert drive(monkeypatch, finished, finished, score=mock.Mock(side_effect=error)) == folders(*runs)


def test_a_scoring_that_gave_way_to_a_chat_carries_on(queued, monkeypatch):
    queued()
    score = mock.Mock(side_effect=[GaveWay("A chat."), None])
    drive(monkeypatch, kinds.RunFinished(), score=score)
    assert score.call_count == 2


@pytest.mark.parametrize(
    "end",
    [lambda run: queueing.skip_in_queue(), lambda run: queueing.pause_queue(now=True), lambda run: Queue().remove(run)],
)
def test_the_queues_scoring_can_be_ended(queued, monkeypatch, end):
    run, went_on = queued(), []
    run.event_log.append(kinds.PhaseStarted(phase="train", message="Training"))

    def score_run(run, in_background, on_working):
        on_working(Working("Answering"))
        end(run)
        went_on.append("ended")
        on_working(Working("Answering"))
        went_on.append("and on")

    monkeypatch.setattr(queueing, "score_run", score_run)
    drive(monkeypatch, kinds.RunFinished(), score=queueing._score)
    assert (went_on, in_queue(), run.folder.exists()) == (["ended"], [], True)


def test_the_last_run_of_a_paused_queue_is_resumed_with_it(queued, monkeypatch):
    run = queued()
    note_stage(run.folder, "training")
    queueing.pause_queue(now=True)
    drive(monkeypatch)
    queueing.resume_queue()
    assert drive(monkeypatch, kinds.RunFinished()) == [run.folder]


def test_a_waiting_run_keeps_its_place_when_it_is_resumed_beside_another(queued):
    run = queued()
    with exclusive_device("cpu"), pytest.raises(UserError, match="waits in the queue"):
        TrainingJob.resume(run.folder)
    assert in_queue() == [run.folder]


def test_a_worker_that_keeps_dying_fails_its_run_and_the_next_one_starts(queued, monkeypatch):
    doomed, other = queued(), queued()
    assert drive(monkeypatch, None, None, None, kinds.RunFinished()) == folders(doomed, doomed, doomed, other)
    assert "3 times in a row" in doomed.event_log.of(kinds.RunFailed)[0].message


def test_pausing_a_run_pauses_the_queue_and_resuming_it_carries_on(queued, monkeypatch):
    first, second = queued(), queued()
    assert drive(monkeypatch, kinds.RunPaused()) == [first.folder]
    third = queued()
    assert (read_queue().paused, summarise(first).state, drive(monkeypatch)) == (True, "paused", [])
    queueing.queue_run(first)
    finished = kinds.RunFinished()
    assert drive(monkeypatch, finished, finished, kinds.RunPaused()) == folders(first, second, third)
    assert (read_queue().paused, in_queue()) == (False, []), "the last run has nothing to hold up"


def test_skipping_stops_only_the_run_that_is_training(queued):
    first, second = queued(), queued()
    with pytest.raises(UserError, match="none to skip"):
        Queue().skip()
    note_stage(first.folder, "training")
    Queue().skip()
    assert (first.requested(), second.requested()) == ("stop", None)


def test_a_run_that_is_training_joins_the_queue_and_is_resumed_if_it_dies(queued, monkeypatch):
    running = Run.create(Settings(model="org/tiny"))
    running.event_log.append(kinds.Note(message="Training."))
    with running.exclusively(timeout=0):
        waiting = queued()
        with pytest.raises(UserError, match="It has started"):
            queueing.remove_from_queue(running.folder)
    assert drive(monkeypatch, kinds.RunFinished(), kinds.RunFinished()) == folders(running, waiting)


def test_removing_deletes_only_a_run_that_never_began_in_the_apps_folder(queued, tmp_path):
    new, own, begun = queued(), queued(out=tmp_path / "own"), queued()
    begun.event_log.append(kinds.PhaseStarted(phase="train", message="Training"))
    with pytest.raises(UserError, match="already in use"):
        queued(out=tmp_path / "own")
    for run in (new, own, begun):
        queueing.remove_from_queue(run.folder)
    assert (in_queue(), new.folder.exists()) == ([], False)
    assert [summarise(run).state for run in (own, begun)] == ["paused", "paused"]


@pytest.mark.parametrize("place", [0, 3, -1, 1.5])
def test_a_place_that_is_not_there_is_refused(queued, place):
    runs = queued(), queued()
    with pytest.raises(UserError, match="from 1 to 2"):
        queueing.move_in_queue(runs[0].folder, place)
    assert in_queue() == folders(*runs)


def test_deleting_a_run_or_its_project_takes_it_out(queued, tmp_path):
    first, second, own = queued(), queued(), queued(out=tmp_path / "own")
    first.delete()
    assert in_queue() == folders(second, own)
    assert any("no longer train" in sentence for sentence in deletion_consequences(queued.project))
    delete_project(queued.project)
    assert in_queue() == []


def test_a_run_on_an_unplugged_drive_keeps_its_place_and_one_that_is_gone_does_not(queued, tmp_path, monkeypatch):
    away, gone, here = queued(out=tmp_path / "drive" / "run"), queued(), queued()
    (tmp_path / "drive").rename(tmp_path / "unplugged")
    shutil.rmtree(gone.folder)
    assert drive(monkeypatch, kinds.RunFinished()) == [here.folder]
    assert [(each.folder, each.state) for each in queueing.queued_runs(read_queue())] == [
        (away.folder, "not connected")
    ]


def test_a_run_whose_folder_was_moved_and_linked_is_still_queued(queued, tmp_path, monkeypatch):
    run = queued(out=str(tmp_path / "here"))
    run.folder.rename(moved := tmp_path / "there")
    run.folder.symlink_to(moved, target_is_directory=True)
    assert read_queue().place_of(Run(run.folder).folder) == 1
    assert drive(monkeypatch, kinds.RunFinished()) == [moved]


def test_a_run_that_is_removed_while_its_checkpoint_is_verified_stays_paused(queued, monkeypatch):
    run = queued()
    run.event_log.append(kinds.PhaseStarted(phase="training", message="Training"))

    def rewind(run):
        run.event_log.remove(lambda event: isinstance(event, kinds.Ending))
        queueing.remove_from_queue(run.folder)

    monkeypatch.setattr(driving, "rewind", rewind)
    with ExitStack() as reservation:
        assert not driving.claim(run, reservation)
    assert (summarise(run).state, in_queue()) == ("paused", [])


def test_python_queues_a_stopped_run_again(queued, monkeypatch):
    run = queued()
    drive(monkeypatch, kinds.RunStopped())
    assert in_queue() == []
    Queue().add_unfinished(str(run.folder))
    assert drive(monkeypatch, kinds.RunFinished()) == [run.folder]


def test_a_damaged_queue_loses_no_run_and_a_later_format_is_left_alone(queued):
    run = queued()
    queue_path().write_text('{"entries": [{"fol')
    assert summarise(run).state == "paused"
    queueing.queue_run(run)
    assert in_queue() == [run.folder]
    assert [path.read_text() for path in queue_path().parent.glob("queue.damaged-*")] == ['{"entries": [{"fol']
    queue_path().write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Update Trickletune"):
        queueing.queue_run(run)
    assert queue_path().read_text() == '{"format_version": 2}'


def test_the_memory_that_the_training_run_holds_counts_as_free(monkeypatch, no_bf16_probe):
    for module in ("hardware.target", "api.queueing"):
        monkeypatch.setattr(f"trickletune.engine.{module}.ram", lambda: (16 * GIB, 1 * GIB))
    running, settings = Run.create(Settings(model="org/tiny")), Settings(model="org/tiny", device="cpu")
    figures = {"budget_gib": 12, "parts": {}, "tokens_per_s": None, "scratch_gib": 0, "notes": [], "layout": {}}
    running.event_log.append(kinds.Planned(fits=True, verdict="", peak_gib=10, device="cpu", **figures))
    assert queueing.idle_target(settings).free_bytes == find_target("cpu").free_bytes == GIB
    with running.exclusively(timeout=0):
        assert queueing.idle_target(settings).free_bytes == 11 * GIB


def processes_of_the_queue(*functions):
    """Return this test's processes that run one of these functions. They outlive their parents, so all are searched."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        command, variables = " ".join(process.info["cmdline"] or []), process.info["environ"] or {}
        is_ours = variables.get("TRICKLETUNE_HOME") == os.environ["TRICKLETUNE_HOME"]
        if is_ours and any(f" import {function};" in command for function in functions):
            found.append(process)
    return found


def kill(*functions, by=psutil.Process.kill):
    """End the processes that run these functions, in that order, and check that each was there."""
    victims = [process for function in functions for process in processes_of_the_queue(function)]
    assert len(victims) == len(functions)
    for process in victims:
        by(process)
    wait_until(lambda: all(map(has_ended, victims)), "the processes to end")


@pytest.fixture
def no_process_is_left():
    yield
    for process in processes_of_the_queue("serve_queue", "train_queued"):
        process.kill()


def outcome(run):
    steps = [(event["step"], event["loss"]) for event in events(run, "step")]
    return steps, (run / "adapter" / "adapter_model.safetensors").read_bytes()


@slow
@pytest.mark.usefixtures("no_process_is_left")
def test_three_queued_runs_end_without_the_app_one_failing_and_kills_lose_none(chat_model, questions, tmp_path, gate):
    data, lost_model = shutil.copy(questions, tmp_path), shutil.copytree(chat_model, tmp_path / "lost")
    first, failing, last, unbroken = (tmp_path / name for name in ("first", "failing", "last", "unbroken"))

    def train(run, *more, model=chat_model):
        return trickletune("train", "--model", model, "--data", data, "--out", run, *as_flags(SETTINGS), *more)

    train(unbroken)
    with exclusive_device("cpu"):  # nothing starts until all three are in
        for run, model in ((first, chat_model), (failing, lost_model), (last, chat_model)):
            assert train(run, "--queue", model=model).stdout.strip() == str(run)
        (lost_model / "model.safetensors").unlink()
        (tmp_path / questions.name).write_text('{"question": "Changed?", "answer": "yes"}\n')
        kill("serve_queue")  # before any run has started

    def go_on_to_the_gate():
        trickletune("queue")  # as any command of the queue does, and the app when it starts
        gate.wait_until_reached()

    everything = ("serve_queue", "train_queued")
    for pattern in ("*/first/.events.jsonl.*", "*/.queue.json.*"):  # as a worker takes the run, and as it says so
        gate.close_before_writing(pattern)
        go_on_to_the_gate()
        kill(*everything)
    gate.close_after_update(3)
    go_on_to_the_gate()
    kill(*everything)  # as a power cut would
    if os.name == "posix":
        gate.close_after_update(4)
        go_on_to_the_gate()
        kill(*everything, by=psutil.Process.terminate)  # as an orderly restart would
    gate.close_after_update(6)
    go_on_to_the_gate()
    kill("train_queued")  # the queue starts another by itself
    gate.close_after_update(9)
    gate.wait_until_reached()
    kill("serve_queue")  # and the worker goes on by itself
    gate.close_before_writing("*/.queue.json.*")
    go_on_to_the_gate()
    assert events(first, "finished")
    kill("serve_queue")  # between two runs
    gate.close_before_writing("*/last/checkpoints/.step-00000006*")
    go_on_to_the_gate()
    kill(*everything)  # in the middle of a checkpoint
    gate.open()
    trickletune("queue", "wait")

    assert outcome(first) == outcome(last) == outcome(unbroken)
    assert [summarise(Run(run)).state for run in (first, failing, last)] == ["finished", "failed", "finished"]
    assert all(len(events(run, "finished")) == 1 and latest_scorecard(Run(run)) for run in (first, last))
    assert json.loads(trickletune("queue", "list", "--json").stdout) == {"paused": False, "runs": []}
    wait_until(lambda: not processes_of_the_queue(*everything), "the queue's process to end")
    assert "Traceback" not in "".join(path.read_text() for path in tmp_path.rglob("*.log"))


@slow
@pytest.mark.usefixtures("no_process_is_left", "windows_rules")
def test_python_and_the_commands_share_one_queue_behind_a_run_in_a_terminal(chat_model, questions, tmp_path, gate):
    project = Project.create("Boats", model=str(chat_model), data=str(questions), **SETTINGS)
    gate.close_after_update(3)
    with started("train", "--project", "Boats", "--name", "Mine") as terminal:
        gate.wait_until_reached()
        queue = Queue()
        low, high = (queue.add(project, f"Rank {rank}", rank=rank) for rank in (2, 4))
        unwanted = queue.add(project.settings, steps=99)
        with pytest.raises(UserError, match=r"missing\.csv"):
            queue.add(project, data=str(tmp_path / "missing.csv"))
        project.change(steps=5)
        trickletune("queue", "move", 2, 1)
        assert "deleted" in trickletune("queue", "remove", unwanted.folder).stdout
        assert "from 1 to 2" in trickletune("queue", "remove", 3, status=2).stderr
        assert [(run.name, run.state) for run in queue.runs] == [
            *(("Mine", "training"), ("Rank 4", "queued"), ("Rank 2", "queued"))
        ]
        trickletune("queue", "pause", "--now")
        assert terminal.wait() == 130
    queue.wait()
    assert queue.is_paused and [run.state for run in queue.runs] == ["paused", "queued", "queued"]
    gate.open()
    trickletune("resume", project.run("Mine").folder, "--queue", "--memory-gib", 3)
    queue.wait()
    runs = [project.run("Mine"), high, low]
    assert [(run.state, len(events(run.folder, "step"))) for run in runs] == [("finished", 12)] * 3
    assert [run.settings.rank for run in runs[1:]] == [4, 2] and runs[0].settings.memory_gib == 3
    assert events(high.folder, "finished")[0]["time"] < events(low.folder, "start")[0]["time"]
