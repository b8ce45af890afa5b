"""Times greedy replies from an Ollama server of the benchmark's own, on a free port of loopback.

Ollama carries llama.cpp's kernels for each generation of CPU, whereas a packaged llama.cpp may use only the oldest.
"""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

_START_S = 30


def ollama_tokens_per_s(program: str, gguf: Path, prompts: Sequence[str], new_tokens: int, context: int) -> float:
    """Ask for all the replies at once, with the model loaded, and return their tokens over the time for them all."""
    import torch

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": new_tokens, "num_ctx": context, "num_gpu": 0}
    options["num_thread"] = torch.get_num_threads()
    with (
        tempfile.TemporaryDirectory(dir=gguf.parents[1]) as home,
        httpx.Client(base_url=f"http://{address}", timeout=None, trust_env=False) as client,
    ):
        own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        environment = os.environ | own | {"OLLAMA_NUM_PARALLEL": str(len(prompts))}

        def reply_tokens(prompt: str) -> int:
            body = {"model": "tuned", "prompt": prompt, "raw": True, "stream": False, "options": options}
            return int(client.post("/api/generate", json=body).raise_for_status().json().get("eval_count", 0))

        quiet = subprocess.DEVNULL
        with subprocess.Popen([program, "serve"], env=environment, stdout=quiet, stderr=quiet) as server:
            try:
                _wait_for(client)
                create = [program, "create", "tuned", "-f", "Modelfile"]
                subprocess.run(create, cwd=gguf.parent, env=environment, capture_output=True, check=True)
                reply_tokens("")  # an empty prompt only loads the model
                started = time.perf_counter()
                with ThreadPoolExecutor(len(prompts)) as pool:
                    return sum(pool.map(reply_tokens, prompts)) / (time.perf_counter() - started)
            finally:
                server.terminate()


def _wait_for(client: httpx.Client) -> None:
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            client.get("/api/version")
            return
        time.sleep(0.1)
    raise SystemExit(f"Ollama did not answer within {_START_S} seconds.")
