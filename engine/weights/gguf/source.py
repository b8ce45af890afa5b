"""A GGUF file as a model source. The weights are streamed from the file as it is, and nothing is written beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trickletune.engine.cache import build_once, cache_folder
from trickletune.engine.files import file_digests, versions_of
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.gguf.config import gguf_config
from trickletune.engine.weights.gguf.header import Header, model_files, read_gguf
from trickletune.engine.weights.gguf.small_files import SMALL_FILES_VERSION, write_small_files
from trickletune.engine.weights.gguf.tensors import tensor_spans
from trickletune.engine.weights.ollama_store import OllamaModel, is_manifest

_PROMPT_LAYERS = ("template", "system", "messages")
"""The layers of a model in Ollama that decide its prompts, and so what an adapter learns."""


@dataclass(frozen=True)
class GgufSource:
    """A GGUF file, the first file of a split model, or the manifest of a model in Ollama's store."""

    path: Path

    @property
    def ollama(self) -> OllamaModel | None:
        return OllamaModel(self.path) if is_manifest(self.path) else None

    @property
    def name(self) -> str:
        """What messages call the model."""
        return self.ollama.name if self.ollama else self.path.name

    @property
    def files(self) -> Sequence[Path]:
        """The GGUF files that hold the weights."""
        return self.ollama.weights() if self.ollama else model_files(self.path)

    def header(self, vocabulary: bool = False) -> Header:
        return read_gguf(self.files, vocabulary)

    @property
    def small_files(self) -> Path:
        """A folder in the app's cache with the header's config, tokenizer and template, as transformers keeps them."""
        self.config()  # which refuses a file that is no language model
        files = versions_of(self._named_files().values())
        # Ollama prompts some models by their name, so copies that share all their files can still differ.
        settings = self.ollama and [self.name, self.ollama.parameters, self.ollama.description]
        folder = cache_folder("gguf", [SMALL_FILES_VERSION, files, settings])
        return build_once(folder, lambda into: write_small_files(self.header(True), self.name, into, self.ollama))

    def config(self) -> dict[str, Any]:
        return gguf_config(self.header(), self.name)

    def tensors(self) -> dict[str, Span]:
        return tensor_spans(self.header(), self.config())

    def fingerprint(self, on_progress: Progress = no_progress) -> dict[str, str]:
        return file_digests(self._named_files(), on_progress)

    def _named_files(self) -> dict[str, Path]:
        """Name each file by its role, so that the model is still the same after it has been renamed."""
        weights = {f"weights {number}" if number > 1 else "weights": path for number, path in enumerate(self.files, 1)}
        if not (model := self.ollama):
            return weights
        return weights | {kind: path for kind in _PROMPT_LAYERS for path in model.layers(kind)}
