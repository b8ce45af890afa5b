"""The checkpoint's own transformers class, built without weights, and matched to the tensors on disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from engine.errors import UserError
from engine.files import read_json_object
from engine.weights.checkpoint import Span, read_checkpoint
from engine.weights.matrices import Matrix, QuantisedMatrix, stored_matrix


class Unsupported(UserError):
    """The engine would train this model wrongly, or not at all."""

    def __init__(self, model_type: str, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"Trickletune cannot train this {model_type} model: {reason}. Choose a model of a supported family, "
            "such as Llama, Qwen, Mistral, Phi, Gemma or SmolLM."
        )


def load_config(folder: Path) -> Any:
    """The config as one of transformers' own classes. Code that comes with a model is never run."""
    model_type = str(read_json_object(folder / "config.json").get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise Unsupported(model_type, "it needs code of its own, and downloaded code is never run")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the config classes raise their own validation errors
        raise UserError(f"{folder / 'config.json'} is not a valid config ({error}). Download it again.") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise Unsupported(model_type, "it is not a model that continues text")
    config.return_dict = config.get_text_config().return_dict = True
    return config


def build_empty(config: Any, dtype: torch.dtype, attention: str) -> Any:
    """Parameters land on the meta device; buffers, such as rotary frequencies, are computed as usual."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of decoder blocks, and its name."""
    count = model.config.get_text_config().num_hidden_layers
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise Unsupported(model.config.model_type, "it is not built as one stack of decoder blocks")


def linears_in(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Exact types only: a subclass may do more than multiply."""
    return ((name, child) for name, child in module.named_modules(prefix=prefix) if type(child) in (nn.Linear, Conv1D))


class Skeleton:
    """An empty model and the place on disk of each of its tensors, under the model's own names."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32, attention: str = "eager") -> None:
        self.folder = folder
        self.model = build_empty(load_config(folder), dtype, attention)
        self.model_type: str = self.model.config.model_type
        self.blocks_name, self.blocks = find_blocks(self.model)
        self.names: dict[nn.Module, str] = {module: name for name, module in self.model.named_modules()}
        self.head: nn.Module = self.model.get_output_embeddings()
        self.stored = self._rename(read_checkpoint(folder))
        self.spans = dict(self.stored)
        for pair in self.model.all_tied_weights_keys.items():  # either side of a tied pair may be the stored one
            for missing, present in (pair, pair[::-1]):
                if missing not in self.spans and present in self.spans:
                    self.spans[missing] = self.spans[present]

    def _rename(self, spans: dict[str, Span]) -> dict[str, Span]:
        renamings = [rule for rule in get_model_conversion_mapping(self.model) if isinstance(rule, WeightRenaming)]
        own = self.model.state_dict()
        renamed = {}
        for key, span in spans.items():
            stem, found, companion = key.partition(".weight.")  # as in q_proj.weight.absmax
            name = f"{stem}.weight" if found else key
            if name not in own:
                name, _ = rename_source_key(name, renamings, [], self.model.base_model_prefix, own)
            if name in own:
                renamed[f"{name}.{companion}" if found else name] = span
        return renamed

    def span(self, name: str, shape: tuple[int, ...]) -> Span:
        span = self._find(name)
        self._check_shape(name, span.shape, shape)
        return span

    def matrix(self, linear: nn.Module) -> tuple[Matrix, bool]:
        """A linear layer's weight, and whether it is stored as (inputs, outputs), as GPT-2's are."""
        name = f"{self.names[linear]}.weight"
        self._find(name)
        matrix = stored_matrix(self.spans, name)
        shape = tuple(linear.get_parameter("weight").shape)
        flipped = isinstance(linear, Conv1D)
        if flipped and isinstance(matrix, QuantisedMatrix):  # bitsandbytes stores every matrix as (outputs, inputs)
            shape, flipped = shape[::-1], False
        self._check_shape(name, matrix.shape, shape)
        return matrix, flipped

    def _find(self, name: str) -> Span:
        if name not in self.spans:
            raise UserError(f"The weights in {self.folder} lack {name}. Download the model again.")
        return self.spans[name]

    def _check_shape(self, name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if stored != wanted:
            raise UserError(
                f"In {self.folder}, {name} has the shape {stored} but config.json asks for {wanted}. "
                "The two come from different models; download the model again."
            )
