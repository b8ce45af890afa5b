"""Find good settings: its sizing, and real searches on a tiny model."""

import shutil
import weakref

import pytest
from trickletune.engine import events as kinds
from trickletune.engine.planning.search import Pace, SearchPlan, fit_search, least_seconds
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import continuation
from trickletune.engine.runs.search import Standings
from trickletune.engine.settings import Settings
from trickletune.engine.streaming import opening
from trickletune.engine.workers import search
from trickletune.engine.workers.training import work

from tests.support.commands import as_flags, assume_speed_tested, events, started, trickletune
from tests.support.overfitting import scaled_copy
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, READERS

SETTINGS = {"steps": 48, "batch": 2, "holdout": 0.25, "lr": 0.002, "device": "cpu", "dtype": "fp32"}
slow = pytest.mark.slow(inputs=ENGINE, ignores=READERS + CHAT + EXPORT)


@pytest.fixture
def flags(chat_model, questions):
    def spelled(run, **changes):
        settings = {"model": chat_model, "data": questions, "out": run, "search_minutes": 600} | SETTINGS | changes
        return ("train", *as_flags({name: value for name, value in settings.items() if value is not None}))

    return spelled


@pytest.fixture
def search_here(chat_model, questions, tmp_path, monkeypatch):
    """Give a function that trains a run with a search in this process, where its parts can be replaced."""
    monkeypatch.setattr("signal.signal", lambda number, handler: None)

    def train(**changes):
        given = {"model": str(chat_model), "data": questions, "out": tmp_path / "run", "search_minutes": 600}
        run = Run.create(Settings(**given | SETTINGS | changes))
        assert isinstance(ending := work(run), kinds.RunFinished), ending
        return run

    return train


def outcome(run):
    result = Run(run).adapter or Run(run).model
    return [(each["step"], each["loss"], each["lr"]) for each in events(run, "step")], [
        path.read_bytes() for path in sorted(result.glob("*.safetensors"))
    ]


@pytest.mark.parametrize("seconds", [40, 75, 200, 1000, 10**5])
def test_a_search_is_the_longest_that_fits_its_time(seconds):
    pace = Pace(update_s=1, changeover_s=1)
    plan = fit_search(5e-4, 3000, pace, seconds)
    assert plan.rates[0] == 5e-4 and plan.rounds[-1] < plan.steps <= 3000
    assert plan.seconds(pace) <= seconds
    assert plan.steps == 3000 or plan.seconds(pace) > 0.85 * seconds
    assert plan.rounds[0] > 0.05 * plan.steps, "each rate gets past the warm-up"


def test_halving_counts_each_update_once():
    plan = SearchPlan((1, 2, 3, 4, 5), rounds=(10, 20, 40), steps=160)
    assert [plan.trials_in(index) for index in range(4)] == [5, 3, 2, 1]
    assert (plan.trial_updates, plan.changeovers) == (5 * 10 + 3 * 10 + 2 * 20, 11)


def test_less_time_or_slow_evaluations_mean_fewer_rates_and_then_none():
    pace = Pace(update_s=1, changeover_s=1)
    assert len(fit_search(5e-4, 100, pace, 1000).rates) == 5
    assert len(fit_search(5e-4, 100, Pace(update_s=1, changeover_s=40), 1000).rates) == 3
    assert len(fit_search(5e-4, 100, pace, least_seconds(pace)).rates) == 3
    assert fit_search(5e-4, 100, pace, least_seconds(pace) - 1) is None
    assert fit_search(5e-4, 10, pace, 1000) is None


def test_rates_are_ranked_only_against_those_that_came_as_far():
    planned = kinds.SearchPlanned(
        rates=(0.1, 0.2, 0.3), rounds=(2, 4), steps=16, held_out=20, untrained_loss=3, update_s=1, evaluation_s=1
    )
    standings = Standings().after(planned)
    assert (standings.ranking, standings.leader) == ([0.1, 0.2, 0.3], None)
    for rate, step, loss in ((0.1, 2, 2.5), (0.2, 2, 2.0), (0.3, 2, 2.1), (0.2, 4, 2.2)):
        standings = standings.after(kinds.TrialTested(lr=rate, step=step, loss=loss))
    assert standings.ranking == [0.2, 0.3, 0.1]
    assert "After 2 updates its held-out loss was 2.000, against 2.500 with 0.1" in standings.verdict_on(0.2)


@slow
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"holdout": 0}, "holds none out"),
        ({"steps": 10}, "needs a run of 16 updates or more"),
        ({"search_minutes": 0.1}, "too little time"),
        ({"processes": 2}, "works in one process"),
    ],
)
def test_a_search_that_cannot_work_is_refused_at_once(flags, tmp_path, changes, words):
    assume_speed_tested()
    _, *arguments = flags(tmp_path / "run", **changes)
    assert words in trickletune("train", *arguments, status=2).stderr
    assert words in trickletune("estimate", *arguments).stdout
    assert not (tmp_path / "run").exists()


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"dropout": 0.1},
        {"method": "qlora"},
        {"dtype": "int8"},
        {"method": "full"},
        {"method": "elevator", "elevator_blocks": 1, "sweeps": 4},
    ],
)
def test_the_result_is_that_of_a_plain_run_with_the_best_rate(flags, tmp_path, changes, windows_rules):
    found, plain = tmp_path / "found", tmp_path / "plain"
    trickletune(*flags(found, **changes))
    [chosen], tests = events(found, "rate_chosen"), events(found, "trial_eval")
    by_round = [sorted((each["loss"], each["lr"]) for each in tests if each["step"] == step) for step in (4, 8, 16)]
    assert list(map(len, by_round)) == [5, 3, 2]
    for earlier, later in zip(by_round, [*by_round[1:], [(0, chosen["lr"])]], strict=True):
        assert {rate for _, rate in later} == {rate for _, rate in earlier[: len(later)]}
    assert not (found / "trials").exists()
    assert (Run(found).settings.lr, Run(found).settings_as_given.lr) == (chosen["lr"], 0.002)

    trickletune(*flags(plain, search_minutes=None, lr=chosen["lr"], **changes))
    assert outcome(found) == outcome(plain)
    assert events(found, "eval")[0]["loss"] == events(plain, "eval")[0]["loss"]
    more = continuation(Run(found))
    for settings in (more.settings, more.settings_as_given):
        assert (settings.lr, settings.search_minutes, settings.minutes) == (chosen["lr"], None, None)


@slow
def test_kills_and_a_pause_during_the_search_change_nothing(flags, tmp_path, gate):
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    trickletune(*flags(unbroken, dropout=0.1))
    command = flags(run, dropout=0.1)
    for pattern in (
        "*/trials/0/checkpoints/*",  # while it times its updates
        "*/trials/3/checkpoints/.step-00000004*",  # in the first round
        "*/trials/*/checkpoints/step-00000008/.state*",  # between a checkpoint and its evaluation
        "*/trials/*/checkpoints/.step-00000016*",
        "*/run/.adapter.draft/*",  # when the winner has moved in, and the trials are still there
    ):
        gate.close_before_writing(pattern)
        with started(*command) as process:
            gate.wait_until_reached()
            if "16" in pattern:
                Run(run).request("pause")
                gate.open()
                assert process.wait() == 130
        assert (run / "trials").exists()
        command = ("resume", run)
    gate.open()
    trickletune(*command)
    assert outcome(run) == outcome(unbroken)
    tests = [[(each["lr"], each["step"], each["loss"]) for each in events(f, "trial_eval")] for f in (run, unbroken)]
    assert tests[0] == tests[1]
    assert not (run / "trials").exists()


@slow
def test_a_search_that_has_lost_its_trials_as_in_a_pack_trains_them_again(flags, tmp_path, gate):
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    trickletune(*flags(unbroken))
    gate.close_before_writing("*/trials/*/checkpoints/.step-00000016*")
    with started(*flags(run)):
        gate.wait_until_reached()
    gate.open()
    shutil.rmtree(run / "trials")
    trickletune("resume", run)
    assert outcome(run) == outcome(unbroken)


@slow
def test_a_stop_keeps_the_best_trial_so_far_and_no_other(flags, tmp_path, gate):
    run = tmp_path / "run"
    gate.close_before_writing("*/trials/3/checkpoints/*")
    with started(*flags(run)) as process:
        gate.wait_until_reached()
        Run(run).request("stop")
        gate.open()
        assert process.wait() == 130
    best = min(events(run, "trial_eval"), key=lambda each: each["loss"])
    assert (Run(run).settings.lr, Run(run).checkpoints.steps()) == (best["lr"], [4])
    assert Run(run).adapter and not (run / "trials").exists()
    trickletune("resume", run)
    assert [each["step"] for each in events(run, "step")] == list(range(1, 49))


@slow
def test_a_diverging_rate_is_dropped_before_its_round_ends(search_here, chat_model, tmp_path):
    model = scaled_copy(chat_model, tmp_path / "sharp", {"model.norm.weight": 30})  # so that a loss can rise far
    run = search_here(model=str(model), method="full", lr=0.1, steps=400, clip=0, weight_decay=0)
    standings = Standings.of(run)
    early = [each for each in standings.dropped.values() if each.diverged and each.step < standings.plan.rounds[0]]
    assert early and all(each.lr > standings.choice.lr for each in early)


@slow
def test_with_too_little_time_the_run_says_so_and_keeps_its_rate(search_here, monkeypatch):
    monkeypatch.setattr(search, "Pace", lambda *seconds: Pace(update_s=3600, changeover_s=1))
    run = search_here()
    assert "could not be compared. That takes" in Standings.of(run).choice.message
    assert (run.settings.lr, len(events(run.folder, "step")), events(run.folder, "trial_eval")) == (0.002, 48, [])


@slow
def test_a_search_that_falls_behind_leaves_the_rest_of_the_time_to_its_leader(search_here, monkeypatch):
    spent = property(lambda self: 600 * 60 - 0.001 if len(self._standings.losses) == 2 else 0)
    monkeypatch.setattr(search.Search, "_spent_s", spent)
    run = search_here()
    assert "cut short" in Standings.of(run).choice.message
    assert run.settings.lr == min(events(run.folder, "trial_eval"), key=lambda each: each["loss"])["lr"]
    assert len(events(run.folder, "trial_eval")) == 2
    assert run.settings.minutes < 1


@slow
def test_only_one_model_is_open_at_a_time(search_here, monkeypatch):
    opened, open_model = [], opening.StreamedModel

    def opening_alone(*arguments):
        assert not any(earlier() for earlier in opened)
        opened.append(weakref.ref(model := open_model(*arguments)))
        return model

    monkeypatch.setattr(opening, "StreamedModel", opening_alone)
    search_here()
    assert len(opened) == 12
