"""Hands a GGUF export to the Ollama on this computer, through Ollama's own client."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import httpx
from trickletune.engine.errors import UserError
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.request import Exported, OnStatus, Status
from trickletune.engine.hardware.ollama_server import ResponseError, is_running, ollama_client
from trickletune.engine.tasks import Publish, watch_task

_LISTING_TIMEOUT = httpx.Timeout(15, connect=1)


def model_names() -> set[str] | None:
    """Return the names that are taken in Ollama, in lower case since it ignores case, or None if it is not running."""
    with suppress(UserError, ValueError, TypeError), ollama_client(_LISTING_TIMEOUT) as client:
        return {(model.model or "").lower().removesuffix(":latest") for model in client.list().models}
    return None


def require_new(name: str) -> None:
    """Refuse to go on unless Ollama is running and has no model of this name."""
    if not is_running():
        raise UserError("Ollama is not running on this computer. Start it, or get it from ollama.com, and try again.")
    with ollama_client() as client:
        try:
            client.show(name)
        except ResponseError as error:
            if error.status_code == HTTPStatus.NOT_FOUND:
                return
            raise
    raise UserError(f"Ollama already has a model called {name}, and it stays. Choose another name.")


def add_to_ollama(exported: Exported, name: str, on_status: OnStatus = lambda status: None) -> str:
    """Create the model in Ollama, and return a sentence on what was checked.

    The client cannot be cancelled while it hashes the file, so the work is a task.
    """
    require_new(name)
    watch_task(lambda status: on_status(status or Status("Starting")), create_model, exported, name)
    return f"Ollama has it as {name}, with the training template."


def create_model(publish: Publish[Status], exported: Exported, name: str) -> None:
    """Upload the GGUF, create a model from it, and check that Ollama has kept its prompt format."""
    assert exported.ollama
    model, meter = dict(exported.ollama), Meter(publish)
    path = exported.path / model.pop("file")

    def report_upload(request: httpx.Request) -> None:
        meter.begin("Handing it to Ollama", path.stat().st_size)
        request.stream = _CountedBody(request.stream, meter.advance)

    meter.begin("Working out the file's checksum")
    with ollama_client(event_hooks={"request": [report_upload]}) as client:
        digest = client.create_blob(path)
    meter.begin("Waiting for Ollama")
    require_new(name)  # again, since the upload can take minutes and `create` would replace a model
    with ollama_client() as client:
        client.create(name, files={path.name: digest}, **model)
        shown = client.show(name)
    if shown.template != model["template"] or model["system"] not in (shown.modelfile or ""):
        raise UserError(f"Ollama added {name}, but not with its prompt format. Update Ollama, and add it again.")


class _CountedBody(httpx.SyncByteStream):
    """A request's body that reports the size of each piece as it is sent."""

    def __init__(self, body: Any, on_sent: Callable[[int], None]) -> None:
        self._body, self._on_sent = body, on_sent

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._body:
            self._on_sent(len(piece))
            yield piece
