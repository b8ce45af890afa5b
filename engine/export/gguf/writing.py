"""Writes a tuned model as one GGUF file and a Modelfile, a few rows at a time, and reads it back.

A model from a folder is described afresh in llama.cpp's terms. A model from a GGUF file keeps that file's metadata and
tokenizer, and every tensor that training left alone.
"""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from jinja2 import TemplateError
from trickletune.engine.export.gguf.architecture import Architecture, Converted
from trickletune.engine.export.gguf.file import Computed, Copied, GgufFile
from trickletune.engine.export.gguf.lora import adapter_obstacle, is_changed
from trickletune.engine.export.gguf.mixes import Mix
from trickletune.engine.export.gguf.prompt_template import conversation, trials
from trickletune.engine.export.gguf.quantising import stored_bytes
from trickletune.engine.export.gguf.recipes import Prompts
from trickletune.engine.export.gguf.templates import jinja_template
from trickletune.engine.export.gguf.vocabulary import describe_vocabulary
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.needs import Needs
from trickletune.engine.export.request import CannotWrite, Findings, misread
from trickletune.engine.export.rounding import loses_weight_change
from trickletune.engine.export.tuned import Piece, TunedModel
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.weights.gguf.header import Header
from trickletune.engine.weights.gguf.source import GgufSource
from trickletune.engine.weights.gguf.tokenizer import adds_space
from trickletune.engine.weights.meta_model import MetaModel

_TEMPLATE = "tokenizer.chat_template"
_GREEDY = {gguf.Keys.General.SAMPLING_TEMP: 0.0, gguf.Keys.General.SAMPLING_PENALTY_REPEAT: 1.0}
"""llama.cpp's programs take these as their defaults."""
_OF_THE_OLD_FILE = re.compile(r"split\.|quantize\.|general\.(architecture|alignment|uuid|quantized_by|(repo_)?url)$")
"""The keys that describe a file, or where it came from, and not the model in it."""


class GgufModel:
    """A model's GGUF metadata, which is worked out before any weights are read."""

    def __init__(self, source: MetaModel, prompter: Prompter, needs: Needs) -> None:
        """Refuse a family, a tokenizer or a template that cannot be written correctly."""
        base = source.source if isinstance(source.source, GgufSource) else None
        self._architecture, self._format = Architecture(source), prompter.format
        self._base = base.header(vocabulary=True) if base else None
        metadata = self._inherited(self._base) if self._base else self._described()
        self._prompts = prompts = Prompts(prompter, base, needs)
        if prompts.problem and not (base and self._format.name == "template"):
            raise prompts.problem
        if not base:
            metadata |= self._special_tokens()
        own = metadata.get(_TEMPLATE)
        if prompts.template and not (own and self._renders_as_trained(own)):
            metadata = {key: value for key, value in metadata.items() if not key.startswith(_TEMPLATE)}
            metadata[_TEMPLATE] = jinja_template(prompts.template)
        self._metadata = metadata | (_GREEDY if needs.is_greedy else {})

    @staticmethod
    def _inherited(base: Header) -> dict[str, Any]:
        """Return the base file's metadata. The gguf package cannot write an empty array, which says nothing anyway."""
        kept = {key: value for key, value in base.metadata.items() if value != [] and not _OF_THE_OLD_FILE.match(key)}
        return kept | {"tokenizer.ggml.add_space_prefix": adds_space(base)}  # which the programs assume differently

    def _described(self) -> dict[str, Any]:
        architecture, encoder = self._architecture, self._format.encoder
        vocabulary = describe_vocabulary(encoder, int(architecture.settings["vocab_size"]), architecture.name)
        metadata = {f"{architecture.name}.{key}": value for key, value in architecture.settings.items()}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        if self._format.name == "template":  # the model's own is kept where it is right
            metadata[_TEMPLATE] = encoder.tokenizer.get_chat_template()
        return metadata

    def _special_tokens(self) -> dict[str, Any]:
        encoder, prompt, stop = self._format.encoder, self._prompts.template, self._format.stop_id
        assert prompt
        if len(encoder.start_ids) > 1 and prompt.start:
            raise CannotWrite("its tokenizer starts a text with several tokens")
        special = {
            "bos": encoder.start_ids[0] if encoder.start_ids else encoder.tokenizer.bos_token_id,
            "eos": stop,
            "eot": min(self._format.stop_ids - {stop}, default=None),
            "unknown": encoder.tokenizer.unk_token_id,
            "padding": encoder.tokenizer.pad_token_id,
        }
        special["bos"] = stop if special["bos"] is None else special["bos"]  # or llama.cpp would pick an ordinary one
        values = {f"{role}_token_id": index for role, index in special.items() if index is not None}
        # llama.cpp can add SentencePiece's space only after every control token, so the templates spell out their own.
        values |= {"add_bos_token": bool(prompt.start), "add_eos_token": False, "add_space_prefix": False}
        return {f"tokenizer.ggml.{key}": value for key, value in values.items()}

    def _renders_as_trained(self, template: str) -> bool:
        prompt = self._prompts.template
        assert prompt

        def rendered(turns: list[str], system: str) -> str:
            messages = conversation(turns)
            if system:
                messages.insert(0, {"role": "system", "content": system})
            apply = self._format.encoder.tokenizer.apply_chat_template
            text = str(apply(messages, chat_template=template, tokenize=False, add_generation_prompt=True))
            return prompt.start + text.removeprefix(prompt.start)  # llama.cpp adds it where a template does not

        try:
            return all(rendered(*trial) == prompt.render(*trial) for trial in trials())
        except (TemplateError, TypeError, ValueError):
            return False

    def takes_adapter(self, model: TunedModel) -> bool:
        """Return whether the base is a GGUF on which llama.cpp could apply the run as an adapter."""
        return bool(self._base) and adapter_obstacle(model, self._architecture.tensors(model)) is None

    def file(self, model: TunedModel, quant: str, name: str) -> GgufFile:
        """Return the content of the file at that precision. No weights are quantised until it is written."""
        converted = self._architecture.tensors(model)
        stochastic = quant == "f16" and loses_weight_change(
            (weight for each in converted.values() for weight in each.weights), lambda _: torch.float16
        )
        rounding_generator = torch.Generator().manual_seed(0) if stochastic else None
        mix, tensors = Mix(quant, {key: each.shape for key, each in converted.items()}), self._given_tensors()
        for key, each in converted.items():
            if not self._is_copied(key, each, mix.kind(key)):
                tensors[key] = Computed(each.shape, mix.kind(key), each.pieces, rounding_generator)
        # On seeing "phi3" in the name, llama.cpp tokenises otherwise. So a GGUF base keeps the name that it had.
        metadata = {
            **({} if self._base else {"general.name": re.sub(r"phi-?3", "phi_3", name)}),
            **self._metadata,
            "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        return GgufFile(self._architecture.name, metadata, tensors, self._base.types if self._base else {})

    def _given_tensors(self) -> dict[str, Computed | Copied]:
        """Return the tensors that the base file has, such as those that see pictures, or else the rotary tables."""
        if self._base:
            return {key: Copied(**vars(info)) for key, info in self._base.tensors.items()}
        return {
            f"{key}.weight": Computed(tuple(table.shape), Kind.F32, partial(iter, [Piece(table)]))
            for key, table in self._architecture.rope_tables.items()
        }

    def _is_copied(self, key: str, tensor: Converted, wanted: Kind) -> bool:
        """Return whether the base file's own bytes will do: quantising them again could only add error or size."""
        stored = self._base.tensors.get(key) if self._base else None
        if stored is None or is_changed(tensor):
            return False
        return stored.nbytes <= stored_bytes(wanted, math.prod(stored.shape))

    def write(self, model: TunedModel, quant: str, path: Path, name: str, meter: Meter) -> Findings:
        """Write the GGUF file and a Modelfile beside it, and read the file back."""
        file, prompt = self.file(model, quant, name), self._prompts.template
        meter.begin_writing(path.parent, file.nbytes)
        file.write(path, meter)
        recipe = self._prompts.write_modelfile(path, is_adapter=False, architecture=self._architecture)
        fidelity = file.read_back(path, meter)
        findings = Findings([], [] if self._base else list(self._architecture.notes), recipe)
        findings.checks += [
            f"All {len(file.tensors):,} tensors equal the base model plus its tuning, to within rounding.",
            f"The saved weights hold {fidelity.kept:.1%} of the change that training made."
            if quant == "f16"
            else f"Rounding moves the weights by {fidelity.error:.1%} of their size.",
            f"The vocabulary has the tokenizer's {len(file.metadata['tokenizer.ggml.tokens']):,} tokens, in order.",
        ]
        if prompt:
            if not self._renders_as_trained(file.metadata[_TEMPLATE]):
                raise misread("the chat template")
            findings.checks.append(
                f"The chat template writes {len(trials())} trial conversations exactly as training would."
            )
        else:
            findings.notes.append(
                "It has the base file's chat template. Give it any system prompt that you trained on."
            )
        if copied := sum(isinstance(tensor, Copied) for tensor in file.tensors.values()):
            findings.checks.append(f"{copied:,} tensors that training left alone are the base file's, byte for byte.")
        if any(isinstance(tensor, Computed) and tensor.rounding_generator for tensor in file.tensors.values()):
            findings.notes.append("The tuning is finer than F16's steps, so it was rounded at random to keep it.")
        if prompt and not (prompt.tools or prompt.continues or self._prompts.keeps_own):
            findings.notes.append("In Ollama, a program cannot pass tools to it: its format for them is too irregular.")
        if prompt and any(token in prompt.system for token in self._format.encoder.special):
            findings.notes.append("The system prompt spells a control token. Other programs will read it as one.")
        return findings
