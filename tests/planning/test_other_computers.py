"""The setting `computer` chooses what an estimate is for, and nothing else."""

import json
from dataclasses import replace

import pytest
from trickletune.engine.api.recipes import as_file
from trickletune.engine.cli import main
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.data_sheets import OtherComputer, data_sheets, described_target
from trickletune.engine.planning.estimate import exact_planner, planner_for
from trickletune.engine.units import GIB

from trickletune import Settings, TrainingJob

CARD, MODEL = "GeForce RTX 3060, 12 GiB", "Qwen/Qwen3-8B"


def test_every_spelling_is_read_back_as_it_was_written():
    typed = ["NVIDIA card, 8 GiB, 25 TFLOPS, 32 GiB of RAM", "AMD card, 7.5 GiB, 0.25 TFLOPS", "Mac, 16 GiB, 4 TFLOPS"]
    for text in (*data_sheets(), f"{CARD}, 16 GiB of RAM", *typed):
        assert str(OtherComputer.parse(text)) == text
    assert str(OtherComputer.parse(" nvidia  card,8GB ,25 tflops, 32gb RAM")) == typed[0]
    assert described_target(None) is None
    assert described_target(CARD) == data_sheets()[CARD].target(32)
    assert described_target(f"{CARD}, 16 GiB of RAM") == data_sheets()[CARD].target(16)


@pytest.mark.parametrize(
    ("computer", "message"),
    [
        ("rtx 3060", f'such as "{CARD}"\\. Or describe it'),
        ("NVIDIA card", "is not known"),
        ("NVIDIA card, 0 GiB, 25 TFLOPS", "memory in GiB must be a number from 1 to 4096"),
        ("NVIDIA card, 8 GiB, -1 TFLOPS", "speed in TFLOPS must be"),
        (f"{CARD}, 0 GiB of RAM", "RAM in GiB must be"),
        ("Mac M2, 16 GiB, 8 GiB of RAM", "is its RAM"),
    ],
)
def test_a_computer_that_makes_no_sense_is_refused(computer, message):
    with pytest.raises(UserError, match=message):
        TrainingJob(Settings(model=MODEL, computer=computer)).plan()


def test_a_flag_a_file_and_python_give_the_same_estimate_whatever_this_disk_holds(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trickletune.engine.files.disk_usage", lambda path: (500 * GIB, GIB))
    settings = Settings(model=MODEL, computer=CARD, device="cpu", seq_len=256)
    plan = TrainingJob(settings).plan()
    assert (plan.fits, plan.device, plan.speed_source) == (True, "cuda:0", "data sheet")
    assert not TrainingJob(replace(settings, computer=None)).plan().fits
    (file := tmp_path / "settings.json").write_text(as_file(settings), encoding="utf-8")
    for flags in (["--settings", str(file)], ["--model", MODEL, "--seq-len", "256", "--computer", CARD]):
        assert main(None, ["estimate", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["verdict"] == plan.verdict
    assert main(None, ["estimate", "--json", "--stack", "peft", "--model", MODEL, "--computer", CARD]) == 0
    assert json.loads(capsys.readouterr().out)["fits"] is False


def test_training_plans_for_this_computer_and_shares_its_tokens_with_the_estimate(chat_model, questions):
    settings = Settings(model=chat_model, data=questions, device="cpu")
    planner, store, _ = exact_planner(replace(settings, computer="no such computer"))
    assert planner.target.device == "cpu"
    elsewhere, guesses = planner_for(replace(settings, computer=CARD), tokenise=False)
    assert (elsewhere.target.name, guesses) == (CARD, [])
    assert list(store.folder.parent.glob("[!.]*/")) == [store.folder]
