"""Hands a GGUF export to the Ollama on this computer, and has Ollama try it before it gets its name.

Ollama accepts a model that it cannot run, and says so only when the model is first loaded. So the model is created
under a draft's name, loaded, and asked to render some prompts. Only a draft that passes is copied to the user's name.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx
import psutil
from trickletune.engine.errors import UserError
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.modelfile import OllamaRecipe
from trickletune.engine.export.request import Exported, Findings, NoAdapter, OnStatus, Status
from trickletune.engine.files import file_digest
from trickletune.engine.hardware.ollama_server import ResponseError, is_running, local_address, ollama_client
from trickletune.engine.tasks import Publish, watch_task
from trickletune.engine.units import MIB

_LISTING_TIMEOUT = httpx.Timeout(15, connect=1)
_WORK_TIMEOUT = httpx.Timeout(900)
_DRAFT = re.compile(r"trickletune-draft-(\d+)-\w+")
_BLOB_NAME = re.compile(r"sha256-([0-9a-f]{64})")
_REFUSES_ADAPTERS = re.compile(r"\blora|adapter", re.IGNORECASE)
_LACKS_MEMORY = re.compile(r"memory", re.IGNORECASE)


def model_names() -> set[str] | None:
    """Return the names that are taken in Ollama, in lower case since it ignores case, or None if it is not running."""
    with suppress(UserError, ValueError, TypeError), ollama_client(_LISTING_TIMEOUT) as client:
        return {(model.model or "").lower().removesuffix(":latest") for model in client.list().models}
    return None


def _modelfile_of(name: str) -> str | None:
    """Return a model's Modelfile as Ollama shows it, or None if Ollama has no such model."""
    with ollama_client() as client:
        try:
            return client.show(name).modelfile or ""
        except ResponseError as error:
            if error.status_code == HTTPStatus.NOT_FOUND:
                return None
            raise


def require_new(name: str) -> None:
    """Refuse to go on unless Ollama is running and has no model of this name."""
    if not re.fullmatch(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", name, re.ASCII):
        raise UserError(f"{name!r} cannot name a model in Ollama. Use English letters, digits and hyphens.")
    if not is_running():
        raise UserError("Ollama is not running on this computer. Start it, or get it from ollama.com, and try again.")
    if _modelfile_of(name) is not None:
        raise UserError(f"Ollama already has a model called {name}, and it stays. Choose another name.")


def add_to_ollama(exported: Exported, name: str, on_status: OnStatus = lambda status: None) -> Findings:
    """Create the model in Ollama, and return what was checked. Raise `NoAdapter` if Ollama cannot run an adapter.

    A request to Ollama cannot be cancelled, so the work is a task. This side removes the draft, however that ends.
    """
    assert exported.ollama
    require_new(name)
    for taken in model_names() or ():
        if (found := _DRAFT.fullmatch(taken)) and not psutil.pid_exists(int(found[1])):  # as after a power cut
            _remove(taken)
    draft = f"trickletune-draft-{os.getpid()}-{secrets.token_hex(4)}"
    try:
        findings = watch_task(
            lambda status: on_status(status or Status("Starting")), create_draft, exported.ollama, exported.path, draft
        )
        require_new(name)  # again, since the upload can take minutes and `copy` would replace a model
        with ollama_client() as client:
            client.copy(draft, name)
    finally:
        _remove(draft)
    return findings


def unload(name: str) -> None:
    """Have Ollama take a model out of memory, if it still answers."""
    with suppress(UserError), ollama_client(_LISTING_TIMEOUT) as client:
        client.generate(name, keep_alive=0)


def _remove(draft: str) -> None:
    """Unload and delete a draft. Ollama keeps each file that another model still uses."""
    unload(draft)
    with suppress(UserError), ollama_client(_LISTING_TIMEOUT) as client:
        client.delete(draft)


def create_draft(publish: Publish[Status], recipe: OllamaRecipe, folder: Path, draft: str) -> Findings:
    """Create the draft with the user's own template or, if that prompts otherwise than training, with the run's."""
    meter = Meter(publish)
    with _api() as api:
        handover = _Handover(api, recipe, folder / recipe.file, meter)
        for own_template in [True] * recipe.keeps_template + [False] * bool(recipe.written) or [False]:
            request = handover.request(own_template)
            meter.begin("Waiting for Ollama")
            _post(api, "/api/create", model=draft, **request)
            meter.begin("Having Ollama load it")
            if findings := _try(api, recipe, draft):
                findings.checks.insert(0, handover.describe(request, own_template))
                return findings
    raise UserError(
        "Ollama would not prompt this model as training did, so it was not added. The run is safe, and llama.cpp and "
        "LM Studio can run its export. For Ollama, train with the model's own chat template."
    )


@contextmanager
def _api() -> Iterator[httpx.Client]:
    """Yield a client for the requests that Ollama's own lacks. That one is opened to put any error into words."""
    options: dict[str, Any] = {"timeout": _WORK_TIMEOUT, "follow_redirects": False, "trust_env": False}
    with ollama_client(), httpx.Client(base_url=local_address(), **options) as api:
        yield api


def _post(api: httpx.Client, route: str, **body: Any) -> dict[str, Any]:
    return _content(api.post(route, json={**body, "stream": False}))


def _content(response: httpx.Response) -> dict[str, Any]:
    if not response.is_success:
        raise ResponseError(response.text, response.status_code)
    return dict(response.json()) if response.content else {}


class _Handover:
    """Sends Ollama the files that it lacks, and words the request that makes a model of them."""

    def __init__(self, api: httpx.Client, recipe: OllamaRecipe, path: Path, meter: Meter) -> None:
        self._api, self._recipe, self._meter = api, recipe, meter
        self._sent: list[Path] = []
        self._digests: dict[Path, str] = {}
        self._path = path

    def request(self, own_template: bool) -> dict[str, Any]:
        recipe, own = self._recipe, self._recipe.own
        request = recipe.own_settings() if own_template else recipe.written_settings() if recipe.written else {}
        if recipe.is_greedy:
            request.setdefault("parameters", recipe.task_parameters)
        if recipe.parser and recipe.system:  # a renderer needs it, even where a Modelfile could not quote it
            request["system"] = recipe.system
        weights = [self._path]
        if recipe.is_adapter:
            if not recipe.base or len(recipe.base.files) > 1:
                raise NoAdapter("Ollama can put an adapter only on a model that is one GGUF file")
            weights, request["adapters"] = list(recipe.base.files), {"adapter.gguf": self._blob(self._path)}
        if own and recipe.is_adapter and self._has_unchanged(own.name, weights[0]):
            if own_template:
                parameters = {"parameters": recipe.task_parameters} if recipe.is_greedy else {}
                return {"from": own.name, "adapters": request["adapters"], "system": recipe.system} | parameters
            if recipe.can_override(request.get("system", "")):
                return request | {"from": own.name}
        if own:
            weights += own.layers("projector")
            request["license"] = [path.read_bytes().decode(errors="replace") for path in own.layers("license")]
        return request | {"files": {f"{number}.gguf": self._blob(path) for number, path in enumerate(weights)}}

    @staticmethod
    def _has_unchanged(name: str, weights: Path) -> bool:
        """Return whether the running Ollama has the model that was trained on. If not, `from` would download one."""
        return weights.name in (_modelfile_of(name) or "")

    def _blob(self, path: Path) -> str:
        """Make sure that Ollama has a file, and return the digest by which it knows it."""
        if path not in self._digests:
            self._digests[path] = digest = f"sha256:{self._checksum(path)}"
            if not self._api.head(f"/api/blobs/{digest}").is_success:
                self._meter.begin(f"Handing {self._title(path)} to Ollama", path.stat().st_size)
                _content(self._api.post(f"/api/blobs/{digest}", content=self._pieces(path)))
                self._sent.append(path)
        return self._digests[path]

    def _title(self, path: Path) -> str:
        return "the export" if path == self._path else "the base model"

    def _checksum(self, path: Path) -> str:
        if self._recipe.own and (found := _BLOB_NAME.fullmatch(path.name)):
            return found[1]
        self._meter.begin(f"Working out the checksum of {self._title(path)}", path.stat().st_size)
        return file_digest(path, self._meter.advance)

    def _pieces(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while piece := file.read(MIB):
                self._meter.advance(len(piece))
                yield piece

    def describe(self, request: dict[str, Any], own_template: bool) -> str:
        own = self._recipe.own
        template = f"the template of {own.name}" if own and own_template else "the training template"
        if not self._recipe.is_adapter:
            return f"Ollama has its own copy of the model, with {template}."
        base = own.name if own else "the base model's file"
        sent = "Both were sent." if set(self._sent) - {self._path} else "Only the adapter was sent."
        return f"Ollama runs the adapter on top of {base}, with {template}. {sent}"


def _try(api: httpx.Client, recipe: OllamaRecipe, draft: str) -> Findings | None:
    """Load the draft. Return None if its prompts are not training's, and raise if Ollama cannot run it."""
    try:
        rendered = [_render(api, draft, messages) for messages, _ in recipe.trials]
    except ResponseError as error:
        reason = " ".join(str(error.error).replace(draft, "the model").split())[:300]
        if recipe.is_adapter and _REFUSES_ADAPTERS.search(reason):
            raise NoAdapter("Ollama's engine for this family of models takes no adapter") from error
        if _LACKS_MEMORY.search(reason) and not recipe.is_adapter:
            return Findings(notes=[f"Ollama could not try it just now ({reason})."])
        remedy = "Close other programs" if _LACKS_MEMORY.search(reason) else "Update Ollama"
        raise UserError(
            f"Ollama could not load the model ({reason}), so it was not added. The run is safe. {remedy}, and add it "
            "again."
        ) from error
    if None in rendered:
        return Findings(["Ollama has loaded it."], ["This version of Ollama cannot show its prompts, to compare them."])

    def are_rendered(prompts: list[str]) -> bool:
        return any(rendered == [start + prompt for prompt in prompts] for start in ("", recipe.start))

    findings = Findings([f"Ollama has loaded it, and renders {len(rendered)} trial prompts exactly as training did."])
    if are_rendered(recipe.prompts_of_last_questions):
        return findings
    if recipe.prompts_of_last_questions:  # as when a family has a built-in renderer, which beats any template
        findings.notes.append("Ollama shows this model a chat's earlier messages all the same. Ask each in a new chat.")
    return findings if are_rendered([prompt for _, prompt in recipe.trials]) else None


def _render(api: httpx.Client, name: str, messages: list[Any]) -> str | None:
    """Return the prompt that Ollama would give the model. One too old to tell would reply instead, with one token."""
    options: dict[str, Any] = {"options": {"num_predict": 1}, "truncate": False, "_debug_render_only": True}
    answer = _post(api, "/api/chat", model=name, messages=messages, **options)
    rendered: str | None = answer.get("_debug_info", {}).get("rendered_template")
    return rendered
