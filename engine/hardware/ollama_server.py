"""Reaches the Ollama on this computer, and gets back the memory that its loaded models hold.

Ollama keeps a model in memory for minutes after its last reply, which is just when a user comes back to train.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.diagnoses import Diagnosis
from trickletune.engine.hardware.probing import forget_gpus
from trickletune.engine.hardware.proxies import without_proxies
from trickletune.engine.hardware.target import Target
from trickletune.engine.units import size_text

with without_proxies():  # importing it makes a client, so other modules take its names from here
    from ollama import Client
    from ollama import ResponseError as ResponseError

_PORT = 11434
_LOOPBACK = {
    "": "127.0.0.1",
    "0.0.0.0": "127.0.0.1",
    "localhost": "127.0.0.1",
    "127.0.0.1": "127.0.0.1",
    "::": "[::1]",
    "::1": "[::1]",
}
_WORK_TIMEOUT = httpx.Timeout(600)
_PROBE_TIMEOUT = httpx.Timeout(15, connect=1)
"""An Ollama that takes the connection is there, though a busy computer may keep it from answering at once."""
_UNLOADING_S, _POLL_S = 20, 0.2


@dataclass(frozen=True)
class LoadedModel:
    """A model that Ollama has in memory."""

    name: str
    gpu_bytes: int
    ram_bytes: int


def local_address() -> str:
    """Return the address of this computer's Ollama. OLLAMA_HOST may name another computer, which is never used."""
    named = os.environ.get("OLLAMA_HOST", "").strip()
    host, port = "127.0.0.1", _PORT
    with suppress(KeyError, ValueError):
        address = urlsplit(named if "://" in named else f"//{named}")
        host, port = _LOOPBACK[address.hostname or ""], address.port or _PORT
    return f"http://{host}:{port}"


@contextmanager
def ollama_client(timeout: httpx.Timeout = _WORK_TIMEOUT, **options: Any) -> Iterator[Client]:
    """Yield a client that no proxy or redirect can lead elsewhere, and put its errors into words for the user."""
    try:
        with Client(local_address(), timeout=timeout, follow_redirects=False, trust_env=False, **options) as client:
            yield client
    except (ConnectionError, httpx.HTTPError) as error:
        raise UserError("Ollama stopped answering. Start it again, and check that its drive has room.") from error
    except ResponseError as error:
        reason = str(error.error)[:300]
        raise UserError(
            f"Ollama refused the model ({reason}). Update Ollama, and check that its drive has room."
        ) from error


def _ask_for_loaded_models() -> list[LoadedModel] | None:
    """Return what Ollama has in memory, or None unless the program at its address answers as Ollama does."""
    with suppress(UserError, ValueError, TypeError), ollama_client(_PROBE_TIMEOUT) as client:
        return [
            LoadedModel(model.model or "", model.size_vram or 0, (model.size or 0) - (model.size_vram or 0))
            for model in client.ps().models
        ]
    return None


def is_running() -> bool:
    return _ask_for_loaded_models() is not None


def loaded_models() -> list[LoadedModel]:
    return _ask_for_loaded_models() or []


def ollama_in_the_way(target: Target) -> Diagnosis | None:
    """Say so if Ollama has a model in the memory that a run on this device would use."""
    traits, held = target.traits, {}
    for model in loaded_models():  # on a Mac, the GPU's memory and the RAM are the same
        held[model.name] = model.gpu_bytes * traits.is_gpu + model.ram_bytes * (not traits.has_own_memory)
    if not any(held.values()):
        return None
    names = " and ".join(name for name, size in held.items() if size)
    return Diagnosis(
        f"Ollama holds {size_text(sum(held.values()))} of the memory that training uses, for {names}.",
        "Unload it to train faster. Nothing is deleted, and Ollama loads it again when you next chat.",
    )


def unload_ollama() -> list[str]:
    """Have Ollama take its models out of memory, and return their names. It loads one again when it is next used."""
    names = [model.name for model in loaded_models()]
    with ollama_client(_PROBE_TIMEOUT) as client:
        for name in names:
            client.generate(name, keep_alive=0)
    deadline = time.monotonic() + _UNLOADING_S
    while still_loaded := [model.name for model in loaded_models() if model.name in names]:
        if time.monotonic() > deadline:
            raise UserError(f"Ollama is still using {still_loaded[0]}. Let it finish its reply, and try again.")
        time.sleep(_POLL_S)
    forget_gpus()
    return names
