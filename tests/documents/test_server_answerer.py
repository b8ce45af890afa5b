"""The client for OpenAI-compatible servers, against a mock that is busy, slow or broken."""

import json

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.inference.server_answerer import Server, ServerAnswerer

from tests.support.ports import UNUSED_PORT
from tests.support.waiting import wait_until
from tests.support.writer_server import completion, writer_server

HELLO = [{"role": "user", "content": "Hello"}]


def ask(server, key="", count=1, **options):
    answerer = ServerAnswerer(Server.at(server.address, key), "m", {"type": "object"}, backoff_s=0, **options)
    return answerer.answer([HELLO] * count, 10)


@pytest.mark.parametrize(
    ("typed", "address", "is_here"),
    [
        ("localhost:1234", "http://localhost:1234/v1", True),
        (" http://[::1]:8080/v1/chat/completions/ ", "http://[::1]:8080/v1", True),
        ("192.168.1.9:11434/", "http://192.168.1.9:11434/v1", False),
        ("llm.example/api/v1", "https://llm.example/api/v1", False),
        ("http://localhost.example", "http://localhost.example/v1", False),
    ],
)
def test_an_address_is_read_as_people_give_it(typed, address, is_here):
    server = Server.at(typed, "secret")
    assert (server.address, server.is_on_this_computer) == (address, is_here)
    assert "secret" not in repr(server)


@pytest.mark.parametrize("typed", ["", "file:///etc", "http://a:port", "http://me:secret@a", "http://a/?key=secret"])
def test_what_is_no_address_or_holds_a_key_is_refused_without_being_repeated(typed):
    with pytest.raises(UserError, match="address") as refusal:
        Server.at(typed)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_and_then_given_up_on(status):
    busy = status, '{"error": {"message": "Slow down"}}', ("Retry-After", "0")
    with writer_server(lambda body, number: busy if number < 4 else completion("Hi")) as server:
        assert ask(server) == ["Hi"]
    with writer_server(lambda body, number: busy) as server, pytest.raises(UserError, match=r"Slow down.*again later"):
        ask(server)
    assert len(server.bodies) == 6


def test_retry_after_is_heeded_up_to_a_limit(monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
    replies = {
        1: (429, "", ("Retry-After", "7")),
        2: (429, "", ("Retry-After", "86400")),
        3: (429, "", ("Retry-After", "0.5")),
        4: completion("Hi"),
    }
    with writer_server(lambda body, number: replies[number]) as server:
        assert ask(server) == ["Hi"]
    assert waits == [7, 120, 1]


def test_a_server_that_never_replies_times_out():
    with writer_server(lambda body, number: server.closing.wait() and None) as server:
        with pytest.raises(UserError, match=r"took over 0\.2 s"):
            ask(server, timeout_s=0.2)
        wait_until(lambda: len(server.bodies) == 3, "the server to have seen two more tries")


def test_a_server_that_is_down_is_named():
    with pytest.raises(UserError, match=f"127.0.0.1:{UNUSED_PORT} cannot be reached"):
        ServerAnswerer(Server.at(f"127.0.0.1:{UNUSED_PORT}"), "m", backoff_s=0).answer([HELLO], 10)


@pytest.mark.parametrize(
    "text", ["", "<html>", '{"choices": [', "[]", '{"choices": []}', '{"choices": [{"message": {"content": 3}}]}']
)
def test_a_response_without_a_reply_gives_an_empty_one(text):
    with writer_server(lambda body, number: (200, text)) as server:
        assert ask(server) == [""]


@pytest.mark.parametrize("field", ["response_format", "reasoning_effort", "max_tokens"])
def test_a_field_that_the_server_refuses_by_name_is_the_only_one_given_up(field):
    with writer_server(lambda body, n: (400, f"Unsupported: {field}") if field in body else completion("Hi")) as server:
        assert ask(server) == ["Hi"]
    first, second = server.bodies
    assert first.keys() - second.keys() == {field}
    assert second.get("max_tokens", second.get("max_completion_tokens")) == 10


def test_structured_output_outlasts_other_fields_when_the_server_does_not_say_which_it_refuses():
    with writer_server(lambda body, n: (400, "No") if "repeat_penalty" in body else completion("Hi")) as server:
        assert ask(server) == ["Hi"]
    assert server.bodies[-1]["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_one_rejected_request_neither_ends_the_work_nor_costs_the_others_a_field():
    with writer_server(lambda body, n: completion("Hi") if body["messages"] == HELLO else (400, "Filtered")) as server:
        answerer, rude = ServerAnswerer(Server.at(server.address), "m"), [{"role": "user", "content": "Bah"}]
        with pytest.raises(UserError, match="400: Filtered"):
            answerer.answer([rude], 10)
        assert (answerer.answer([rude, HELLO], 10), answerer.refused) == (["", "Hi"], set())


def test_a_model_that_spends_its_tokens_on_reasoning_gets_more():
    def reason(body, number):
        return completion("<think>Hm", "length") if body["max_tokens"] == 10 else completion("<think>Hm</think> Hi")

    with writer_server(reason) as server:
        assert ask(server) == ["Hi"]


def test_the_key_goes_to_the_server_alone_and_into_no_message(monkeypatch):
    with writer_server() as elsewhere:
        for variable in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(variable, elsewhere.address)
        replies = {1: (401, json.dumps({"error": "sk-1 is wrong"})), 2: (307, "", ("Location", elsewhere.address))}
        with writer_server(lambda body, number: replies[number]) as server:
            with pytest.raises(UserError, match=r"401: \[key\] is wrong\). Check the key"):
                ask(server, "sk-1")
            with pytest.raises(UserError, match="307"):
                ask(server, "sk-1")
    assert (server.keys, elsewhere.bodies) == ({"Bearer sk-1"}, [])
