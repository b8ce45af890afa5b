import pytest
from trickletune.engine.inference.chat import RunChat, open_answerer
from trickletune.engine.runs.result import result_of

from tests.support.exports import save_chat_model, untrained_run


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
