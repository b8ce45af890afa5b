import pytest
from trickletune.engine.api.job import TrainedRun
from trickletune.engine.generation.options import Sampling
from trickletune.engine.inference.chat import LocalAnswerer, RunChat
from trickletune.engine.planning import fitting
from trickletune.engine.runs.result import result_of

from tests.support.commands import trickletune
from tests.support.exports import save_chat_model, untrained_run


def open_answerer(run, result):
    return LocalAnswerer(RunChat(run, result and result.tuned_weights), base=result is None)


def asked(question):
    return [{"role": "user", "content": question}]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.imports.prepare_for_torch", lambda: None)
    model = save_chat_model(tmp_path / "model", tie_word_embeddings=False)
    return untrained_run(tmp_path / "run", model, system_prompt="Be brief.", dtype="fp32", device="cpu")


def test_conversations_answered_together_get_the_replies_that_they_get_alone(run):
    conversations = [asked("Who keeps the light?"), asked("Why?")]
    tuned, base = (open_answerer(run, result) for result in (result_of(run), None))
    together = tuned.answer(conversations, 6)
    assert together == [tuned.answer([conversation], 6)[0] for conversation in conversations]
    assert len({*together, *base.answer(conversations, 6)}) == 4
    assert tuned.answer([], 6) == []


def test_a_conversations_own_system_prompt_replaces_the_runs(run):
    prompter = RunChat(run, run.tuned_weights).prompter
    own = prompter.ids([{"role": "system", "content": "Shout."}, *asked("Hi")])
    assert own == prompter.ids(asked("Hi"), system="Shout.") != prompter.ids(asked("Hi"))


def test_more_conversations_than_rows_get_their_replies_in_order(run, monkeypatch):
    conversations = [asked(f"Who keeps {'the light ' * count}?") for count in (2, 5, 1, 4, 3)]
    tuned = open_answerer(run, result_of(run))
    at_once = tuned.answer(conversations, 4)
    monkeypatch.setattr(fitting, "_MOST_ROWS_ON_A_CPU", 2)
    assert tuned.answer(conversations, 4) == at_once
    assert len(set(at_once)) >= 4


def test_a_seeded_sample_does_not_depend_on_the_other_conversations(run):
    tuned, sampling = open_answerer(run, result_of(run)), Sampling(temperature=1, seed=5)
    first, other, second = tuned.answer([asked("Why?"), asked("Who keeps the light?"), asked("Why?")], 6, sampling)
    assert first != second
    assert tuned.answer([asked("Why?")] * 2, 6, sampling) == [first, second]
    assert tuned.answer([asked("Who keeps the light?")], 6, sampling) == [other]


def test_the_command_and_the_python_api_sample_alike(run):
    sampling = Sampling(temperature=0.8, top_p=0.5, seed=3)
    tuned = open_answerer(run, result_of(run))
    [expected] = tuned.answer([asked("Why?")], 8, sampling)
    assert [expected] != tuned.answer([asked("Why?")], 8)
    flags = ["--temperature", 0.8, "--top-p", 0.5, "--seed", 3, "--max-new-tokens", 8]
    assert trickletune("chat", run.folder, "--prompt", "Why?", *flags).stdout == expected + "\n"
    assert TrainedRun(run.folder).chat("Why?", temperature=0.8, top_p=0.5, seed=3, max_new_tokens=8) == expected
