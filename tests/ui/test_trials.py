"""The Try tab's work without a page or a model: who gets the device, and what is kept when work is broken off."""

import threading

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.inference.tasks import Comparison, compare
from trickletune.engine.runs.folder import Run
from trickletune.ui.trying import trial as trials
from trickletune.ui.trying import views
from trickletune.ui.trying.generations import Generations
from trickletune.ui.trying.trial import Trial

from tests.support.waiting import wait_until


class Models:
    """Stands in for the tasks. Each goes on until `may_end` is set."""

    def __init__(self):
        self.may_end, self.is_training, self.opened = threading.Event(), False, []
        self.generations = Generations(lambda: self.is_training)

    def stream(self, task, run, weights, *conversations):
        question = "held out" if task is compare else conversations[1][-1]["content"]
        self.opened.append((run.name, question, *conversations[:2]))
        if question == "too long":
            raise UserError("Shorten it.")
        while not self.may_end.wait(0.01):
            yield Comparison([[question, "be", "af"]], 1)
        yield Comparison([[question, "before", "after"]], 0)

    def wait_until_idle(self):
        wait_until(lambda: self.generations.first() is None, "the generations to end")

    def finish(self):
        self.may_end.set()
        self.wait_until_idle()


@pytest.fixture
def models(monkeypatch):
    models = Models()
    monkeypatch.setattr(trials, "stream_task", models.stream)
    for name in ("require_model", "restore_examples", "TokenStore"):
        monkeypatch.setattr(trials, name, lambda _: None)
    monkeypatch.setattr(trials, "examples_to_show", lambda *_: ([], True))
    monkeypatch.setattr(Trial, "_verified_weights", lambda self: (self.run.folder / "adapter", []))
    yield models
    models.finish()


@pytest.fixture
def comparing(models, tmp_path):
    def start(name):
        (tmp_path / name / "adapter").mkdir(parents=True, exist_ok=True)
        trial = Trial(models.generations, Run(tmp_path / name), None)
        trial.compare()
        return trial

    return start


def test_questions_wait_for_the_comparison_and_each_model_sees_its_own_replies(models, comparing):
    trial = comparing("run")
    trial.ask("Who?")
    trial.compare()  # as a reload does
    trial.ask("Why?")
    models.finish()
    assert [opened[1] for opened in models.opened] == ["held out", "Who?", "Why?"]
    histories = [[message["content"] for message in history] for history in models.opened[-1][2:]]
    assert histories == [["Who?", "before", "Why?"], ["Who?", "after", "Why?"]]
    assert trial.comparison.turns == [["held out", "before", "after"]]


def test_one_runs_skip_leaves_anothers_comparison_alone(models, comparing):
    first, second = comparing("first"), comparing("second")
    wait_until(lambda: first.comparison.turns, "the first comparison to begin")
    assert "Waiting for the memory" in views.trial_verdict(second, models.generations.first())
    second.skip()
    models.finish()
    assert (first.comparison.is_complete, second.comparison.is_complete) == (True, False)
    assert [opened[0] for opened in models.opened] == ["first"]


@pytest.mark.parametrize("cause", ["skip", "training"])
def test_a_comparison_that_is_broken_off_is_not_kept_and_can_be_had_again(models, comparing, cause):
    trial = comparing("run")
    wait_until(lambda: trial.comparison.turns, "the comparison to begin")
    if cause == "skip":
        trial.skip()
    else:
        models.is_training = True
    models.wait_until_idle()
    assert (views.comparison_html(trial), (trial.run.folder / "answers.json").exists()) == ("", False)
    assert trial.is_skipped == (cause == "skip")
    models.is_training = False
    trial.compare()
    models.finish()
    assert "after" in views.comparison_html(trial)


def test_a_stored_comparison_needs_no_model_and_so_shows_beside_training(models, comparing):
    comparing("run")
    models.finish()
    models.is_training = True
    again = comparing("run")
    models.wait_until_idle()
    assert (again.comparison.turns, len(models.opened)) == ([["held out", "before", "after"]], 1)


def test_a_question_that_fails_is_given_back_with_the_reason(models, comparing):
    trial = comparing("run")
    trial.ask("too long")
    models.finish()
    assert (trial.take_back_question(), trial.chat) == ("too long", [])
    assert "Shorten it." in views.trial_verdict(trial, None)
