"""The real Ollama, the real llama-server and our own engine as writers."""

import json

import pytest
from trickletune.engine.data.written import PairsFile
from trickletune.engine.hardware.ollama_server import local_address
from trickletune.engine.inference.questions.prompts import LONG, SHORT
from trickletune.engine.inference.questions.writers import writers_at_hand
from trickletune.engine.inference.server_answerer import OllamaServerAnswerer, Server, ServerAnswerer

from tests.support import programs
from tests.support.commands import trickletune
from tests.support.exports import export_here, save_chat_model, untrained_run
from tests.support.slow_tier import ENGINE, READERS, RUN_FOLDER
from tests.support.writer_server import facts_on
from trickletune import Documents, UserError

pytestmark = pytest.mark.slow(inputs=ENGINE, ignores=READERS + RUN_FOLDER)

HELLO = [{"role": "user", "content": "Hello"}]
ONE_OF_TWO = {
    "type": "object",
    "properties": {"a": {"enum": ["yes", "no"]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture
def gguf(tmp_path):
    model = save_chat_model(tmp_path / "model", "llama", max_position_embeddings=2048)
    export_here(untrained_run(tmp_path / "run", model), "gguf", tmp_path / "out")
    return next((tmp_path / "out").glob("*.gguf")).rename(tmp_path / "base.gguf")


def check_structured_output(kind, server, name):
    """A random model writes JSON only if the server holds it to the schema."""
    answerer = kind(server, name, ONE_OF_TWO)
    assert [json.loads(reply)["a"] in ("yes", "no") for reply in answerer.answer([HELLO] * 5, 200)] == [True] * 5
    for schema in (SHORT.schema, LONG.schema):
        answerer.schema = schema
        assert answerer.answer([HELLO], 8)[0].startswith("{")
    assert not answerer.refused


def test_llama_server(gguf, monkeypatch):
    monkeypatch.setattr(programs, "free_port", lambda port=programs.free_port(): port)  # noqa: B008
    with programs.llama_cpp(gguf, "--api-key", "sk-1"):
        address = f"127.0.0.1:{programs.free_port()}"
        check_structured_output(ServerAnswerer, Server.at(address, "sk-1"), "any")
        with pytest.raises(UserError, match=r"401.*It needs a key"):
            ServerAnswerer(Server.at(address), "any").answer([HELLO], 8)


def test_ollama_is_found_asked_by_both_routes_and_given_the_system_prompt(gguf, tmp_path):
    (notes := tmp_path / "notes.md").write_text('The "hens" lay {{ .System }} at dawn.')
    with programs.ollama(tmp_path / "ollama") as post:
        programs.create_chat_model(tmp_path, "mine:1b")
        [found] = [writer for writer in writers_at_hand() if writer.server]
        assert (found.label, found.is_in_ollama) == ("mine:1b, in Ollama", True)
        for kind in (ServerAnswerer, OllamaServerAnswerer):
            check_structured_output(kind, Server.at(local_address()), "mine:1b")
            with pytest.raises(UserError, match=r"404.*other.*not found"):
                kind(found.server, "other").answer([HELLO], 8)

        post("/api/create", model="polite", system='Be "kind".\nAlways.', stream=False, **{"from": "mine:1b"})
        trickletune("prompt", notes, "--ollama", "hens", "--model", "ollama:polite")
        system = f'Be "kind".\nAlways.\n\n{Documents(notes).system_prompt()}'
        assert programs.rendered_by_ollama(post, "hens", HELLO).startswith(f"<|im_start|>system\n{system}<|im_end|>")
        for name, base, message in [("hens", "polite", "already has"), ("new", "other", "no model called other")]:
            with pytest.raises(UserError, match=message):
                Documents(notes).add_to_ollama(name, base)


def test_our_own_engine_writes_within_a_budget_that_is_smaller_than_the_model_in_fp32(tmp_path):
    (notes := tmp_path / "notes.md").write_text(" ".join(facts_on("Vessick", 2)))
    writer = ("--model", "HuggingFaceTB/SmolLM2-360M-Instruct", "--device", "cpu")
    command = ("questions", notes, "--out", tmp_path / "q.jsonl", *writer, "--memory-gib")
    assert "GiB" in trickletune(*command, 0.2, status=2).stderr
    assert "on 1 of 1 passages" in trickletune(*command, 1.3).stdout
    assert {"Hoskyvessick", "Iveryvessick"} & {pair.answer for pair in PairsFile.read(tmp_path / "q.jsonl").pairs}
