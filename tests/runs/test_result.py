"""A run has one result, which chat and every export use: the last update, unless another is clearly better."""

import json
import random

import pytest
from trickletune.engine.console import RunPrinter
from trickletune.engine.evaluation.choice import better_step
from trickletune.engine.events import Evaluated, RunFailed, TrainingStarted
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import rewind
from trickletune.engine.training.checkpoints import Checkpoints, State

from benchmarks import lessons
from tests.support.commands import EXACT, events, started, trickletune, write_jsonl
from tests.support.data import exchange
from tests.support.overfitting import scaled_copy, train_until_it_overfits
from tests.support.slow_tier import ENGINE, PLANNER, READERS
from tests.support.waiting import wait_until
from trickletune import Settings

slow = pytest.mark.slow(inputs=(*ENGINE, "benchmarks/lessons.py"), ignores=READERS + PLANNER)
WEIGHTS = "adapter_model.safetensors"


def evaluated(step, losses):
    parts = [loss / len(losses) for loss in losses]
    return Evaluated(step=step, loss=sum(parts), perplexity=1, seconds=0, parts=parts)


@pytest.mark.parametrize(
    ("early", "late", "chosen"),
    [
        ([2.0], [4.0], None),  # one fact, which could never be learned
        ([1.0, 1.2] * 10, [1.5, 1.8] * 10, 5),
        ([1.0] * 20, [0.9] * 19 + [9.0], None),  # one example got worse, and the others better
        ([0.001] * 20, [0.004] * 20, None),
        ([1.0] * 20, [1.03] * 20, None),
        ([1.5] * 20, [1.0] * 20, None),
    ],
)
def test_an_earlier_checkpoint_needs_real_evidence(early, late, chosen):
    evaluations = [evaluated(0, [9.0] * len(early)), evaluated(5, early), evaluated(10, late)]
    assert better_step(evaluations, saved=[5]) == chosen
    assert better_step(evaluations, saved=[]) is None


def test_noise_alone_seldom_picks_an_earlier_checkpoint():
    chance = random.Random(0)
    runs = [[evaluated(step, [chance.gauss(1, 0.3) for _ in range(20)]) for step in range(10)] for _ in range(200)]
    assert sum(better_step(run, range(9)) is not None for run in runs) <= 6


def test_a_checkpoint_that_is_held_is_not_pruned(tmp_path):
    checkpoints = Checkpoints(tmp_path)

    def save(steps):
        for step in steps:
            checkpoints.save(State(step=step), lambda folder: (folder / "weights").touch(), None)
        return checkpoints.steps()

    save([1, 2])
    with checkpoints.holding() as hold_only:
        assert save([3, 4, 5]) == [1, 2, 3, 4, 5]
        hold_only(2)
        assert save([6]) == [2, 4, 5, 6]
    assert save([7]) == [5, 6, 7]


@slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_chat_the_export_and_the_result_folder_all_mean_the_better_checkpoint(chat_model, tmp_path, method):
    run, said = train_until_it_overfits(chat_model, tmp_path / "run", "--method", method)
    best = min(events(run.folder, "eval")[1:], key=lambda event: event["loss"])["step"]
    words = f"update {best} of 120, which did clearly better"
    assert words in said
    asking = ("chat", run.folder, "--prompt", "Word 7?", "--max-new-tokens", 4)
    assert words in trickletune(*asking).stderr
    assert "update 120, the run's last" in trickletune(*asking, "--step", 120).stderr
    assert "already finished" in trickletune("resume", run.folder).stderr
    format = "adapter" if method == "lora" else "merged"
    assert words in trickletune("export", run.folder, "--format", format, "--out", tmp_path / "out").stdout
    if method == "lora":
        saved = (run.checkpoints.folder(best) / WEIGHTS).read_bytes()
        assert (run.adapter / WEIGHTS).read_bytes() == (tmp_path / "out" / WEIGHTS).read_bytes() == saved
        assert (
            json.loads((run.adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"] == chat_model.name
        )
    else:
        assert (run.model / "checkpoint.txt").read_text() == run.checkpoints.folder(best).name


@slow
def test_an_export_during_training_outlives_the_pruning_of_its_checkpoint(chat_model, questions, tmp_path, gate):
    run, flags = tmp_path / "run", ("--steps", 10**6, "--save-every", 1, "--holdout", 0)
    gate.close_before_writing(f"*/export/{WEIGHTS}")
    with started("train", "--model", chat_model, "--data", questions, "--out", run, *flags):
        wait_until(lambda: events(run, "saved"), "a checkpoint")
        with started("export", run, "--format", "adapter", "--out", tmp_path / "out") as export:
            gate.wait_until_reached()
            saves = len(events(run, "saved"))
            wait_until(lambda: len(events(run, "saved")) > saves + 5, "more checkpoints")
            gate.open()
            assert export.wait() == 0, export.printed()
            assert "It holds update" in export.printed()[0]


@slow
def test_recall_is_the_number_of_replies_that_chat_gives_word_for_word(chat_model, tmp_path):
    pairs, run = lessons.facts(12).taught, tmp_path / "run"
    data = write_jsonl(tmp_path / "facts.jsonl", [exchange(*pair) for pair in pairs])
    said = trickletune(
        "train", "--model", chat_model, "--data", data, "--out", run, "--lr", 0.01, "--epochs", 40, "--batch", 4, *EXACT
    )
    right = sum(trickletune("chat", run, "--prompt", q, "--max-new-tokens", 60).stdout == f"{a}\n" for q, a in pairs)
    assert [(event["asked"], event["recalled"]) for event in events(run, "recall")] == [(12, right)]
    assert right > 0
    assert f"it gives {right} of the replies word for word" in said.stderr
    assert not events(run, "eval")


def test_a_run_that_overflowed_in_fp16_resumes_in_fp32(chat_model, questions, tmp_path):
    run = Run.create(Settings(model=chat_model, data=questions, out=tmp_path / "run", dtype="fp16"))
    run.event_log.append(RunFailed(message="", expected=True, overflowed=True))
    assert "Its numbers overflowed in fp16, so it goes on in fp32." in rewind(run)
    assert run.settings.dtype == "fp32"


@slow
def test_a_real_overflow_is_cured_by_the_resume_that_it_advises(chat_model, questions, tmp_path):
    too_large = {f"model.layers.0.mlp.{part}.weight": 2000 for part in ("up_proj", "gate_proj")}
    model, run = scaled_copy(chat_model, tmp_path / "model", too_large), tmp_path / "run"
    failed = trickletune(
        "train", "--model", model, "--data", questions, "--out", run, "--dtype", "fp16", "--steps", 6, status=2
    )
    assert "Resume the run, which then goes on in fp32" in failed.stderr
    trickletune("resume", run)
    assert [event["loss"] is not None for event in events(run, "step")] == [True] * 6


def test_no_resume_is_advised_after_a_breakdown_that_it_would_repeat(tmp_path, capsys):
    printer = RunPrinter(Run(tmp_path))
    printer(TrainingStarted(steps=9, done=3, blocks=1, resident=[]))
    printer(RunFailed(message="", resumable=False))
    assert "resume" not in capsys.readouterr().err
    printer(RunFailed(message=""))
    assert "resume" in capsys.readouterr().err


@slow
def test_held_out_facts_never_choose_an_earlier_checkpoint(chat_model, tmp_path):
    model, run = scaled_copy(chat_model, tmp_path / "model", {"model.norm.weight": 3}), Run(tmp_path / "run")
    data = write_jsonl(tmp_path / "facts.jsonl", [exchange(*pair) for pair in lessons.facts(40).taught])
    flags = ("--method", "full", "--holdout", 0.5, "--steps", 120, "--eval-every", 10, "--batch", 8, "--lr", 0.003)
    said = trickletune("train", "--model", model, "--data", data, "--out", run.folder, *flags, *EXACT).stderr
    assert better_step(run.event_log.of(Evaluated), run.checkpoints.steps()) is not None
    assert "The result is update 120, the run's last" in said
