"""The real llama.cpp and Ollama, each serving on a free port of loopback."""

import contextlib
import os
import shutil
import subprocess
import tempfile

import httpx2
import pytest

from tests.support.commands import ROOT
from tests.support.ports import free_port
from tests.support.waiting import wait_until

CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def program(package, name):
    found = shutil.which(name, path=ROOT / ".tools" / package / "bin") or shutil.which(name)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{package} is not installed; .ci/run installs it")
    return found


@contextlib.contextmanager
def _serving(command, port, ready, environment=None):
    """Start a server, and yield a function that posts JSON to a route."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (environment or {})) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):

        def logged():
            log.seek(0)
            return log.read()[-3000:]

        def post(route, **body):
            response = client.post(route, json=body)
            assert response.is_success, response.text + logged()
            return response.json()

        def is_ready():
            assert process.poll() is None, logged()
            with contextlib.suppress(httpx2.TransportError):
                return client.get(ready).is_success

        try:
            wait_until(is_ready, f"{command[0]} to answer")
            yield post
        finally:
            process.terminate()


def llama_cpp(path, *options):
    port = free_port()
    command = [program("llama.cpp", "llama-server"), "-m", path, "--host", "127.0.0.1", "--port", port, "--jinja"]
    command += ["-t", 1]  # tests run side by side, and threads that share a core crawl
    exact = ["-c", 512, "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "--offline"]
    return _serving(list(map(str, [*command, *exact, *options])), port, "/health")


@contextlib.contextmanager
def ollama(home):
    """Run an Ollama server, which this process and its children find through OLLAMA_HOST within the block."""
    port = free_port()
    home.mkdir(exist_ok=True)
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{port}")
        with _serving([program("ollama", "ollama"), "serve"], port, "/api/version", own) as post:
            yield post


def create_from_modelfile(folder, name):
    command = [program("ollama", "ollama"), "create", name, "-f", "Modelfile"]
    result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stderr


def create_chat_model(folder, name, **parameters):
    """Add a folder's `base.gguf` to Ollama. It and its tunes take one thread, since threads that share a core crawl."""
    given = {"stop": "<|im_end|>", "num_thread": 1} | parameters
    lines = ["FROM ./base.gguf", f'TEMPLATE """{CHATML}"""', *(f"PARAMETER {key} {given[key]}" for key in given)]
    (folder / "Modelfile").write_text("\n".join(lines))
    create_from_modelfile(folder, name)


def rendered_by_ollama(post, name, messages, **request):
    answer = post("/api/chat", model=name, messages=messages, stream=False, _debug_render_only=True, **request)
    return answer["_debug_info"]["rendered_template"]
