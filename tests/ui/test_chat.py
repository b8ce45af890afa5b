"""The Try tab's chat without a page or a model: what each model is told, and what is kept when work is broken off."""

import threading

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.inference.turns import ChatOptions, ReplySoFar, TurnProgress
from trickletune.engine.runs.folder import Run
from trickletune.ui.trying import chat as chats
from trickletune.ui.trying.chat import Chat, Choices
from trickletune.ui.trying.markdown import safe_html

from tests.support.waiting import wait_until

BOTH = Choices(both=True)


class Model:
    """Stands in for the chat server. Its replies are numbered, and go on while `may_end` is clear."""

    def __init__(self):
        self.may_end, self.asked, self.refusal, self.closed = threading.Event(), [], None, 0
        self.may_end.set()

    def ask(self, conversations, options):
        self.asked.append(({side: [turn["content"] for turn in each] for side, each in conversations.items()}, options))
        try:
            if self.refusal:
                raise UserError(self.refusal)
            while not self.may_end.wait(0.01):
                yield TurnProgress("replying", dict.fromkeys(conversations, ReplySoFar("So f")))
            replies = {side: ReplySoFar(f"{side} {len(self.asked)}", "finished") for side in conversations}
            yield TurnProgress("done", replies)
        finally:
            self.closed += 1


@pytest.fixture
def model(monkeypatch):
    model = Model()
    monkeypatch.setattr(chats, "ChatClient", lambda *_: model)
    return model


@pytest.fixture
def chat(model, tmp_path):
    return Chat(Run(tmp_path))


def finish(chat, action, *arguments):
    action(*arguments)
    wait_until(lambda: chat.work is None, "the replies")


def test_each_model_sees_its_own_replies_or_else_the_tuned_models(chat, model):
    for question, choices in (("Who?", Choices()), ("Why?", BOTH), ("How?", BOTH)):
        finish(chat, chat.ask, question, choices)
    assert model.asked[-1][0] == {
        "base": ["Who?", "tuned 1", "Why?", "base 2", "How?"],
        "tuned": ["Who?", "tuned 1", "Why?", "tuned 2", "How?"],
    }
    finish(chat, chat.ask, "Alone?", Choices(remembers=False))
    assert model.asked[-1][0] == {"tuned": ["Alone?"]}


def test_retry_samples_unless_a_choice_has_changed_and_the_chat_goes_on_from_the_preferred_try(chat, model):
    finish(chat, chat.ask, "Who?", BOTH)
    finish(chat, chat.retry, BOTH)
    finish(chat, chat.retry, Choices(ChatOptions(strength=0.5), both=True))
    asked = [(list(sides), options.sampling.is_greedy) for sides, options in model.asked[1:]]
    assert asked == [(["tuned"], False), (["base", "tuned"], True)]
    [turn] = chat.turns
    assert [reply.text for reply in turn.replies] == ["base 3", "tuned 2", "tuned 3"]
    assert [turn.rival_of(reply).text for reply in turn.replies] == ["tuned 3", "tuned 3", "tuned 2"]
    turn.preferred = turn.tries[0]
    finish(chat, chat.ask, "Why?", Choices())
    assert model.asked[-1][0] == {"tuned": ["Who?", "tuned 2", "Why?"]}


def test_stop_keeps_the_text_so_far_and_ends_the_models_turn(chat, model):
    model.may_end.clear()
    chat.ask("Who?", Choices())
    wait_until(lambda: chat.turns[0].tries[0].text, "the reply to begin")
    chat.stop()
    wait_until(lambda: model.closed, "the turn to be closed")
    model.may_end.set()
    finish(chat, chat.ask, "Why?", Choices())
    assert model.asked[-1][0] == {"tuned": ["Who?", "So f", "Why?"]}


def test_a_failure_gives_a_new_question_back_and_loses_no_earlier_reply(chat, model):
    finish(chat, chat.ask, "Who?", BOTH)
    model.refusal = "Shorten it."
    finish(chat, chat.retry, Choices(ChatOptions(system="Very long"), both=True))
    assert chat.take_back_question() is None
    finish(chat, chat.ask, "Too long", BOTH)
    assert (chat.take_back_question(), chat.take_back_question()) == ("Too long", None)
    assert [[reply.text for reply in turn.replies] for turn in chat.turns] == [["base 1", "tuned 1"]]
    assert "Shorten it." in chat.notice


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        '<img src="https://example.com/a.png">',
        "![a](data:image/png;base64,AAAA)",
        "[a](javascript:alert(1))",
        "[a](JaVa&#x53;cript:alert(1))",
        "[a](?project=other) [b](/gradio_api/file=a) [c](//example.com) <file:///etc/hosts>",
        "[a]\n\n[a]: vbscript:run",
        '<button data-action="keep">',
    ],
)
def test_markdown_makes_no_element_of_markup_or_of_an_unsafe_link(text):
    assert "<" not in safe_html(text).replace("<p>", "").replace("</p>", "")


def test_markdown_draws_code_and_tables_and_turns_an_image_into_a_link():
    html = safe_html('```"><i>\n<b>\n```\n\n| a |\n|---|\n| ![cat](https://example.com/c.png "Trust me") |')
    assert "&lt;b&gt;\n</code></pre>" in html
    assert "<i>" not in html
    address = "https://example.com/c.png"
    assert f'<td>!<a href="{address}" title="{address}" target="_blank" rel="noopener noreferrer nofollow">' in html
