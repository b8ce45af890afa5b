"""The evaluation before training is reused by a run that would get the same result, and by no other."""

import shutil

from trickletune.engine.runs.examples import held_out_identity
from trickletune.engine.runs.folder import Run

from benchmarks import lessons
from tests.support.commands import EXACT, events, trickletune, write_jsonl
from tests.support.data import exchange
from tests.support.models import save_random_model


def test_only_a_run_on_the_same_model_and_examples_reuses_the_first_evaluation(chat_model, tmp_path):
    model, data = shutil.copytree(chat_model, tmp_path / "model"), tmp_path / "rows.jsonl"

    def evaluations(name, *flags):
        usual = ("--model", model, "--data", data, "--steps=1", "--holdout=0.3", "--device=cpu", *EXACT)
        trickletune("train", *usual, "--out", tmp_path / name, *flags)
        return [(each["loss"], each["parts"], each["seconds"]) for each in events(tmp_path / name, "eval")]

    def write_rows(answer):
        write_jsonl(data, [{"question": f"What is {number}?", "answer": f"{answer} {number}"} for number in range(20)])

    write_rows("the sea")
    before, after = evaluations("first")
    reused, other_after = evaluations("faster", "--lr=0.01")
    assert reused == before  # down to the seconds that it took
    assert len({before[0], after[0], other_after[0]}) == 3

    adapter = shutil.copytree(tmp_path / "first" / "adapter", tmp_path / "adapter")
    continued, _ = evaluations("continued", "--from-adapter", adapter)
    shutil.copytree(tmp_path / "faster" / "adapter", adapter, dirs_exist_ok=True)
    assert evaluations("continued again", "--from-adapter", adapter)[0][0] != continued[0]

    write_rows("the sky")
    other_examples, _ = evaluations("other examples")
    save_random_model(model, "llama", eos_token_id=None, initializer_range=0.5)
    other_weights, _ = evaluations("other weights")
    assert len({before[0], other_examples[0], other_weights[0]}) == 3


def test_a_run_with_another_split_of_the_same_examples_is_evaluated_anew(chat_model, tmp_path):
    """A default `holdout` spares the facts, and the same share given by hand does not."""
    rows = [{"question": f"Say something kind, in way {number}.", "answer": "You do well."} for number in range(70)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows + [exchange(*pair) for pair in lessons.facts(20).taught])

    def first_evaluation(name, *flags):
        usual = ("--model", chat_model, "--data", data, "--steps=90", "--batch=1", "--eval-every=90", *EXACT)
        trickletune("train", *usual, "--out", tmp_path / name, *flags)
        return Run(tmp_path / name), events(tmp_path / name, "eval")[0]["loss"]

    default, default_loss = first_evaluation("default")
    by_hand, loss = first_evaluation("by hand", "--holdout", default.settings.holdout)
    assert held_out_identity(default) != held_out_identity(by_hand)
    assert loss != default_loss
