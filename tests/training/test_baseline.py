"""The evaluation before training is reused by a run that would get the same result, and by no other."""

import shutil

from tests.support.commands import EXACT, events, trickletune, write_jsonl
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
