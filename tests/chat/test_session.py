"""A session's replies against stock transformers + PEFT, which read each whole conversation anew."""

import contextlib
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from peft.helpers import rescale_adapter_scale
from transformers import AutoTokenizer
from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.generation import loaded
from trickletune.engine.inference.session import Session
from trickletune.engine.inference.turns import ChatOptions, TurnRequest
from trickletune.engine.planning import conversation
from trickletune.engine.runs.result import result_of

from tests.support.models import stock_base
from tests.support.slow_tier import ENGINE, EXPORT, READERS

pytestmark = pytest.mark.slow(inputs=(*ENGINE, "tests/chat/conftest.py"), ignores=READERS + EXPORT)

BRIEF = ChatOptions(max_new_tokens=20)


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@torch.no_grad()
def stock_reply(run, messages, options, side):
    weights, tokenizer = result_of(run, options.step).tuned_weights, AutoTokenizer.from_pretrained(run.settings.model)
    model, scaled = stock_base(run.settings.model), contextlib.nullcontext()
    if side == "tuned" and run.settings.training_method.trains_base_weights:
        model = stock_base(weights)
    elif side == "tuned":
        model = PeftModel.from_pretrained(model, weights)
        scaled = rescale_adapter_scale(model, options.strength)
    system = [{"role": "system", "content": options.system}] if options.system else []
    ids = tokenizer.apply_chat_template(system + messages, add_generation_prompt=True)["input_ids"]
    reply = []
    with scaled:
        while len(reply) < options.max_new_tokens:
            token = int(model(input_ids=torch.tensor([ids + reply]), use_cache=False).logits[0, -1].argmax())
            if token == tokenizer.eos_token_id:
                break
            reply.append(token)
    return tokenizer.decode(reply)


@pytest.fixture
def opened(monkeypatch):
    """List the tuned weights of each model that is opened."""
    monkeypatch.setattr("trickletune.engine.hardware.imports.prepare_for_torch", lambda: None)
    weights, open_model = [], loaded.open_model
    monkeypatch.setattr(loaded, "open_model", lambda *given: weights.append(given[0].checkpoint) or open_model(*given))
    return weights


def take_turn(session, run, messages, options=BRIEF, sides=("tuned",)):
    """Return the turn's last progress, having checked its replies."""
    request = TurnRequest(dict.fromkeys(sides, messages), options, result_of(run, options.step).tuned_weights)
    *_, done = session.answer(request)
    for side in sides:
        seen = messages[done.replies[side].messages_left_out :]
        assert done.replies[side].text == stock_reply(run, seen, options, side)
    return done


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_later_turn_computes_only_its_new_tokens(talker, opened, family):
    run = talker(family=family)
    session, messages = Session(run), said("What is 3?")
    computed = []
    for number in range(4, 8):
        done = take_turn(session, run, messages)
        computed.append(done.computed_tokens)
        messages = [*messages, *said("", done.replies["tuned"].text, f"What is {number}?")[1:]]
    assert max(computed[1:]) < computed[0]  # which includes the template's system prompt
    assert len(opened) == 1


def test_each_change_of_mind_gets_the_stock_reply_from_the_same_open_model(talker, opened):
    run = talker(lr=2e-4)
    session, messages = Session(run), said("What is 3?", "It is 3 or so.", "And what now?")
    usual = take_turn(session, run, messages, sides=("base", "tuned"))
    assert usual.replies["base"].text != usual.replies["tuned"].text
    assert take_turn(session, run, messages).computed_tokens <= BRIEF.max_new_tokens
    texts = {usual.replies["tuned"].text}
    for change in ({"system": "Be brief."}, {"strength": 0.4}, {"step": 20}):
        texts.add(take_turn(session, run, messages, replace(BRIEF, **change)).replies["tuned"].text)
    assert len(texts) == 4

    def stop():
        raise Stopped

    with pytest.raises(Stopped):
        list(session.answer(TurnRequest({"tuned": said("Another")}, BRIEF, run.adapter), stop))
    take_turn(session, run, said("Another"))
    assert take_turn(session, run, messages).replies["tuned"] == usual.replies["tuned"]
    assert len(opened) == 1


def test_trained_base_weights_take_turns_with_the_base_model_and_the_open_one_goes_first(talker, opened):
    run = talker(method="full")
    session = Session(run)
    for question in ("What is 3?", "What is 4?", "What is 5?"):
        done = take_turn(session, run, said(question), sides=("base", "tuned"))
        assert done.replies["base"].text != done.replies["tuned"].text
    assert opened == [run.model, None, run.model, None]


def test_the_cache_grows_with_the_history_and_at_the_context_the_oldest_turns_go(talker, opened, monkeypatch):
    monkeypatch.setattr(conversation, "_ROOMY_TOKENS", 256)
    run = talker(context=600)
    session, messages, turns = Session(run), said("What is 0?"), []
    for number in range(1, 18):
        turns.append(take_turn(session, run, messages))
        messages = [*messages, *said("", turns[-1].replies["tuned"].text, f"What is {number}?")[1:]]
    assert len(opened) == 3  # for 256, 512 and 600 tokens
    left_out = [turn.replies["tuned"].messages_left_out for turn in turns]
    assert left_out == sorted(left_out)
    assert 2 <= len(set(left_out)) <= 3
    assert sum(turn.computed_tokens > 100 for turn in turns) <= len(opened) + len(set(left_out)) - 1
    assert take_turn(session, run, said("A new chat")).replies["tuned"].messages_left_out == 0

    with pytest.raises(UserError, match="the model reads 600"):
        take_turn(session, run, said("why " * 600))
    assert len(opened) == 3
