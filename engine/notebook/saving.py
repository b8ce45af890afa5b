"""Writes a notebook's model as a merged model or as GGUF, with the code that exports a run."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from trickletune.engine.data.tokenizer_files import CONFIG_FILE, TEMPLATE_FILE, remove_templates
from trickletune.engine.errors import UserError
from trickletune.engine.export.destination import atomic_export, require_free
from trickletune.engine.export.gguf.writing import GgufModel
from trickletune.engine.export.merged import write_merged
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.needs import Needs
from trickletune.engine.export.prompting import write_tokenizer
from trickletune.engine.export.request import QUANT_BYTES, plain_name
from trickletune.engine.export.small_files import add_stop_token, copy_small_files
from trickletune.engine.export.tuned import TunedModel
from trickletune.engine.files import read_json_object, write_json
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.notebook.arguments import cannot_honour
from trickletune.engine.notebook.budgeted_model import BudgetedModel
from trickletune.engine.streaming.adapter import Adapter
from trickletune.engine.weights.meta_model import MetaModel
from trickletune.engine.weights.names import public_name
from trickletune.engine.weights.source import ModelSource

_UNSLOTHS_QUANTS = {"not_quantized": "f16", "fast_quantized": "q8_0", "quantized": "q4_k_m"}
_TOKEN_ROLES = ("eos_token", "pad_token", "bos_token")


@dataclass(frozen=True)
class Saver:
    """A model with its adapter, and the tokenizer as the notebook has left it."""

    streamed: BudgetedModel
    original: ModelSource
    name: str
    adapter: Adapter
    tokenizer: Any

    def merged(self, out: Path) -> Path:
        with atomic_export(out, is_file=False) as folder, self._tuned() as (model, prompter):
            write_merged(model, folder, Meter())
            write_tokenizer(prompter, folder)
            add_stop_token(folder, prompter.format.stop_id)
        return out

    def gguf(self, out: Path, methods: str | Sequence[str]) -> list[Path]:
        """Write a folder in `out` for each precision, with its GGUF file and a Modelfile, and return those files."""
        named = [methods] if isinstance(methods, str) else methods
        quants = list(dict.fromkeys(_UNSLOTHS_QUANTS.get(each, each).lower() for each in named))
        for quant in quants:
            if quant not in QUANT_BYTES:
                raise cannot_honour(f"the quantization_method {quant}", f"Choose from {', '.join(QUANT_BYTES)}.")
            require_free(out / quant, is_file=False)
        name = plain_name(out.name)
        with self._tuned() as (model, prompter):
            described = GgufModel(model.original, prompter, Needs())
            for quant in quants:
                with atomic_export(out / quant, is_file=False) as folder:
                    described.write(model, quant, folder / f"{name}-{quant}.gguf", name, Meter())
        return [out / quant / f"{name}-{quant}.gguf" for quant in quants]

    @contextmanager
    def _tuned(self) -> Iterator[tuple[TunedModel, Prompter]]:
        self.streamed.release()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            adapter, tokenizer = Path(scratch, "adapter"), Path(scratch, "tokenizer")
            self.adapter.save(adapter, public_name(self.name))
            self._copy_tokenizer(tokenizer)
            model = TunedModel(MetaModel(self.original), self.streamed.source, adapter)
            yield model, Prompter.of_tokenizer(tokenizer, self.name)

    def _copy_tokenizer(self, folder: Path) -> None:
        """Copy the model's own files, with the notebook's template and choice of special tokens."""
        tokenizer, source = self.tokenizer, self.original.small_files
        own = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if tokenizer.get_vocab() != own.get_vocab():
            raise UserError(
                "The tokenizer has other tokens than the model's own. Save it with the one that it came with."
            )
        folder.mkdir()
        copy_small_files(source, folder)
        config = read_json_object(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
        changed = {role: token for role in _TOKEN_ROLES if (token := getattr(tokenizer, role)) != getattr(own, role)}
        if (roles := folder / "special_tokens_map.json").exists():
            write_json(roles, read_json_object(roles) | changed)
        if tokenizer.chat_template != own.chat_template:
            remove_templates(folder)
            config.pop("chat_template", None)
            if tokenizer.chat_template:
                (folder / TEMPLATE_FILE).write_text(tokenizer.get_chat_template(), encoding="utf-8", newline="\n")
        write_json(folder / CONFIG_FILE, config | changed)


def destination(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()
