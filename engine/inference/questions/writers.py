"""Describes a writer, and finds those that are at hand: in Ollama, in LM Studio, and on this computer's disk."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import requests
from trickletune.engine.data.tokenizer_files import template_in
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.computer import ram
from trickletune.engine.hardware.ollama_server import local_address
from trickletune.engine.inference.server_answerer import Server
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.model_facts import found_facts
from trickletune.engine.weights.discovery import LM_STUDIO, OLLAMA, find_models
from trickletune.engine.weights.finding import is_on_disk, recorded_name
from trickletune.engine.weights.names import model_label
from trickletune.engine.weights.other_apps import lm_studio_port
from trickletune.engine.weights.source import open_source

WRITER_TO_DOWNLOAD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
"""The smallest model that has been measured to write well."""
_FEWEST_PARAMETERS, _SMALL_BELOW = 1e9, 4e9
_MOST_PARAMETERS = {True: 15e9, False: 5e9}
"""For a server's model, and for one in our own engine. A larger one takes far longer, and the work is simple."""
_LISTING_S = 5
_MEMORY_SHARE = 0.6
_SIZE_IN_A_NAME = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)([bm])(?![a-z])", re.IGNORECASE)
_IN_THE_CLOUD = re.compile(r"[-:]cloud$")
_NOT_FOR_WRITING = re.compile(r"embed|rerank|guard|\bbge\b|minilm|[-:](base|text)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Writer:
    """A model that writes questions: on a server or, without one, in our own engine."""

    model: str
    server: Server | None = None
    app: str = field(default="", compare=False)
    """The app on this computer that the server is, if that is known."""
    is_in_the_cloud: bool = field(default=False, compare=False)
    """Whether Ollama only passes its requests on, whatever it is called."""
    parameters: float = field(default=0, compare=False)
    size: int = field(default=0, compare=False)
    """The bytes of its weights. This and `parameters` are 0 if they are unknown."""

    @property
    def name(self) -> str:
        """Its name without any folder, which may be shown and stored."""
        return model_label(self.model) if not self.server else re.split(r"[/\\]", self.model)[-1]

    @property
    def is_in_ollama(self) -> bool:
        """Whether its server is this computer's Ollama, or has Ollama's port."""
        return self.server is not None and (self.app == OLLAMA or self.server.address.endswith(":11434/v1"))

    @property
    def is_small(self) -> bool:
        return 0 < self.parameters < _SMALL_BELOW

    @property
    def label(self) -> str:
        if self.server:
            return f"{self.name}, in {self.app}" if self.app else f"{self.name}, at {self.server.host}"
        return self.name if is_on_disk(self.model) else f"{self.name}, once it is downloaded"

    @property
    def identity(self) -> list[str]:
        """What its replies and its pace are remembered under."""
        return [self.model, self.server.address] if self.server else [recorded_name(self.model)]

    @property
    def sends_text_to(self) -> str:
        """Where the documents would go, or nothing if they stay on this computer."""
        if self.server and not self.server.is_on_this_computer:
            return self.server.host + ("" if self.server.address.startswith("https:") else ", unencrypted")
        return "Ollama's cloud" if self.server and (self.is_in_the_cloud or _IN_THE_CLOUD.search(self.model)) else ""


def writer_named(model: str | None, server: str | None, server_model: str | None, key: str = "") -> Writer:
    """Return the writer that the user chose or, if they chose none, the best at hand."""
    if model and (server or server_model):
        raise UserError("Give either a model, or a server with its model's name, and not both.")
    if bool(server) != bool(server_model):
        raise UserError("A server needs both its address and the name of one of its models.")
    if server and server_model:
        chosen = Writer(server_model.strip(), Server.at(server, key), parameters=_parameters(server_model))
        assert chosen.server
        is_ollama = chosen.server.is_on_this_computer and chosen.server.address.endswith(
            f":{local_address().rpartition(':')[2]}/v1"
        )
        for listed in _in_ollama() if is_ollama else ():
            if listed.model.lower() in (chosen.model.lower(), f"{chosen.model.lower()}:latest"):
                return replace(listed, server=chosen.server)
        return chosen
    return Writer(model, parameters=load_shape(model).parameters) if model else writers_at_hand()[0]


def writers_at_hand() -> list[Writer]:
    """Return every writer that keeps the text on this computer, starting with the best.

    A running app beats our own engine, since it is made for generating. Then the largest that is not too large wins.
    """
    found = list(
        dict.fromkeys([*_in_ollama(), *_in_lm_studio(), *_on_disk(), Writer(WRITER_TO_DOWNLOAD, parameters=1.7e9)])
    )
    memory = _MEMORY_SHARE * ram()[0]

    def merit(writer: Writer) -> tuple[bool, bool, bool, float]:
        is_served = writer.server is not None
        suits = _FEWEST_PARAMETERS <= writer.parameters <= _MOST_PARAMETERS[is_served] and writer.size <= memory
        return suits, is_served, is_served or is_on_disk(writer.model), writer.parameters * (1 if suits else -1)

    return sorted((each for each in found if not each.sends_text_to), key=merit, reverse=True)


def _ollama() -> Server:
    return Server(f"{local_address()}/v1")


def _in_ollama() -> Iterator[Writer]:
    """Yield Ollama's own models, the oldest first, so that a model comes before the tunes that were made of it."""
    with suppress(requests.RequestException, ValueError, LookupError, TypeError):
        for listed in reversed(_ollama().request(f"{local_address()}/api/tags", None, _LISTING_S).json()["models"]):
            name, details = listed["name"], listed["details"]
            if not (_NOT_FOR_WRITING.search(name) or "bert" in details["family"]) or listed.get("remote_host"):
                sizes = _parameters(details["parameter_size"]), listed["size"]
                yield Writer(name, _ollama(), OLLAMA, bool(listed.get("remote_host")), *sizes)


def _in_lm_studio() -> Iterator[Writer]:
    if (port := lm_studio_port()) is None:
        return
    server = Server(f"http://127.0.0.1:{port}/v1")
    with suppress(requests.RequestException, ValueError, LookupError, TypeError):
        for listed in server.request(f"{server.address}/models", None, _LISTING_S).json()["data"]:
            if not _NOT_FOR_WRITING.search(name := listed["id"]):
                yield Writer(name, server, LM_STUDIO, parameters=_parameters(name))


def _on_disk() -> Iterator[Writer]:
    """Yield the chat models that our own engine can run."""
    for found in find_models():
        with suppress(UserError, OSError):
            facts = found_facts(found)
            may_write = not (facts.problem or _NOT_FOR_WRITING.search(facts.name))
            if may_write and found.path and template_in(open_source(found.path).small_files):
                yield Writer(found.model, parameters=facts.parameters or 0)


def _parameters(text: str) -> float:
    """Read a size such as 1.7B, which a model's name may have too."""
    found = _SIZE_IN_A_NAME.search(text)
    return float(found[1]) * (1e9 if found[2].lower() == "b" else 1e6) if found else 0
