"""Ollama's loaded models are noticed, and unloaded on request."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.hardware import ollama_server
from trickletune.engine.hardware.ollama_server import ollama_in_the_way
from trickletune.engine.hardware.target import Target
from trickletune.engine.units import GIB

import trickletune as package
from tests.support.commands import assume_speed_tested, trickletune

CPU = Target("cpu", "CPU", 1, 1, "fp32", 0)


@pytest.fixture
def server(monkeypatch):
    """A stub of Ollama with one model that is partly on the GPU. tests/ui has a test with the real one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"models": server.models, "response": ""}).encode())

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if request["keep_alive"] == 0 and not server.is_busy:
                server.models = [model for model in server.models if model["model"] != request["model"]]
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.is_busy = [{"model": "llama3:8b", "size": 5 * GIB, "size_vram": 3 * GIB}], False
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.mark.parametrize(("device", "held"), [("cpu", "2.0 GiB"), ("cuda:0", "3.0 GiB"), ("mps", "5.0 GiB")])
def test_only_the_memory_that_training_uses_is_counted(server, device, held):
    assert f"holds {held}" in ollama_in_the_way(replace(CPU, device=device)).problem


def test_a_model_that_is_all_on_the_gpu_is_not_in_the_cpus_way(server):
    server.models[0]["size"] = 3 * GIB
    assert ollama_in_the_way(CPU) is None


def test_without_ollama_there_is_nothing_to_unload():
    assert (ollama_in_the_way(CPU), package.unload_ollama()) == (None, [])


def test_the_command_offers_to_unload_and_does(server):
    assume_speed_tested()
    assert "trickletune hardware --unload-ollama" in trickletune("hardware").stdout
    result = trickletune("hardware", "--unload-ollama")
    assert ("unloaded llama3:8b" in result.stderr, "Ollama holds" in result.stdout, server.models) == (True, False, [])


def test_a_model_that_stays_loaded_is_reported(server, monkeypatch):
    server.is_busy = True
    monkeypatch.setattr(ollama_server, "_UNLOADING_S", 0)
    with pytest.raises(UserError, match="still using llama3:8b"):
        package.unload_ollama()
