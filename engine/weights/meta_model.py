"""The meta model: a model's own transformers class, built without weights, and matched to the tensors on disk."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from trickletune.engine.errors import UserError
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.matrices import DenseMatrix, StoredMatrix, read_matrix, stored_matrix, stored_tensor
from trickletune.engine.weights.source import ModelSource, open_source, wrong_weights

_EXPERT = re.compile(r"(?P<owner>.+)\.(?P<number>\d+)\.(?P<part>\w+)\.weight")
_MIXTRAL_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Unsupported(UserError):
    """The engine would train this model wrongly, or not at all."""

    def __init__(self, model_type: str, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"Trickletune cannot train this {model_type} model: {reason}. Choose a model of a supported family, "
            "such as Llama, Qwen, Mistral, Phi, Gemma or SmolLM."
        )


def load_config(source: ModelSource) -> Any:
    """Return the config as one of transformers' own classes. Code that comes with a model is never run."""
    folder, model_type = source.small_files, str(source.config().get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise Unsupported(model_type, "it needs code of its own, and downloaded code is never run")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the config classes raise their own validation errors
        raise UserError(f"{folder / 'config.json'} is not a valid config ({error}). Download it again.") from error
    writes_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not writes_text or config.is_encoder_decoder:
        raise Unsupported(model_type, "it is not a model that continues text")
    config.return_dict = config.get_text_config().return_dict = True
    if getattr(config, "output_router_logits", False):  # for a loss that balances the experts, which is never added
        config.output_router_logits = False
    return config


def auto_class(config: Any) -> Any:
    """Return the class that builds the model. Most of those that also see pictures have no class for text alone."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


class _WithoutRandomValues(TorchFunctionMode):
    """Skips filling meta tensors with random values. They hold none, and torch emulates that slowly, in Python."""

    FILLS = (
        "normal_",
        "kaiming_uniform_",
        "log_",
    )  # by name, since transformers swaps the functions of `torch.nn.init`

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self.FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs)


def build_empty(config: Any, dtype: torch.dtype, attention: str) -> Any:
    """Build the model with its parameters on the meta device. Buffers, such as rotary frequencies, are real."""
    chosen: str | dict[str, str] = attention
    if "text_config" in config.sub_configs:  # some vision towers know only transformers' own kinds of attention
        by_part = {name: "eager" for name in config.sub_configs if getattr(config, name, None)}
        chosen = by_part | {"": attention, "text_config": attention}
    with init_empty_weights(include_buffers=False), _WithoutRandomValues():
        model = auto_class(config).from_config(config, dtype=dtype, attn_implementation=chosen, trust_remote_code=False)
    return model.eval().requires_grad_(False)


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """Return the name of the list of decoder blocks, and that list."""
    count = model.config.get_text_config().num_hidden_layers
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise Unsupported(model.config.model_type, "it is not built as one stack of decoder blocks")


def linears_in(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the linear layers and their names. Subclasses are left out, since they may do more than multiply."""
    return ((name, child) for name, child in module.named_modules(prefix=prefix) if type(child) in (nn.Linear, Conv1D))


def experts_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that hold a block's gated experts, all in two tensors and with no biases."""
    for child in module.modules():
        shapes = {name: weight.ndim for name, weight in child.named_parameters(recurse=False)}
        if shapes == {"gate_up_proj": 3, "down_proj": 3} and hasattr(child, "act_fn"):
            yield child


class MatrixLocation(NamedTuple):
    """Where a matrix is among the model's tensors."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    """True if it is (inputs, outputs), as GPT-2's are."""
    first_row: int | None = None
    """Where it starts, if it lies in a tensor that holds all of a block's experts one after another."""


class MetaModel:
    """A model without weights, and the place on disk of each of its tensors, under the model's own names.

    Experts that are stored one by one are named so, as in `experts.3.up_proj.weight`, though the module fuses them.
    """

    def __init__(
        self, source: Path | ModelSource, dtype: torch.dtype = torch.float32, attention: str = "eager"
    ) -> None:
        self.source = open_source(source)
        self.model = build_empty(load_config(self.source), dtype, attention)
        self.model_type: str = self.model.config.model_type
        self.blocks_name, self.blocks = find_blocks(self.model)
        self.names: dict[nn.Module, str] = {module: name for name, module in self.model.named_modules()}
        self.head: nn.Module = self.model.get_output_embeddings()
        self._own_names = self.model.state_dict()
        self.files = self.source.tensors()
        """The stored tensors, by the keys that the files give them."""
        self.keys = self._match(self.files)
        """The key in the files for each of the model's names. The two differ in many checkpoints."""
        self.stored = {name: self.files[key] for name, key in self.keys.items()}
        """The stored tensors, by the model's names."""
        tied = self.model.all_tied_weights_keys
        self.tied: dict[str, str] = {**tied, **{source: target for target, source in tied.items()}}
        """Each name of a tied pair, and its partner. Either one may be the stored one."""
        self.spans = self._with_tied(self.stored)
        """Like `stored`, but with both names of a tied pair."""

    @cached_property
    def _renamings(self) -> list[WeightRenaming]:
        """transformers' renamings for this model. Few checkpoints need any, and asking builds every family's."""
        return [each for each in get_model_conversion_mapping(self.model) if isinstance(each, WeightRenaming)]

    def _with_tied(self, spans: dict[str, Span]) -> dict[str, Span]:
        return {partner: spans[name] for name, partner in self.tied.items() if name in spans} | spans

    def own_name(self, key: str) -> str:
        """Return the model's name for a tensor that a file spells as another class, or an older transformers, did."""
        if key in self._own_names:
            return key
        return str(rename_source_key(key, self._renamings, [], self.model.base_model_prefix, self._own_names)[0])

    def _match(self, spans: Mapping[str, Span]) -> dict[str, str]:
        names, owners = self._own_names, {self.names[module] for module in experts_in(self.blocks)}
        keys = {}
        for key in spans:
            stem, found, companion = key.partition(".weight.")  # as in q_proj.weight.absmax
            name = self.own_name(f"{stem}.weight" if found else key)
            if (expert := _EXPERT.fullmatch(name)) and expert["owner"] in owners:
                part = _MIXTRAL_PARTS.get(expert["part"], expert["part"])
                name = f"{expert['owner']}.{expert['number']}.{part}.weight"
            elif name not in names:
                continue
            keys[f"{name}.{companion}" if found else name] = key
        return keys

    def overlay(self, tuned: Mapping[str, Span]) -> None:
        """From now on, find these tensors in place of those that the source has under the same keys."""
        newer = {name: tuned[key] for name, key in self.keys.items() if key in tuned}
        for name, span in newer.items():
            self._check_shape(name, span.shape, self.stored[name].shape)
        self.spans |= self._with_tied(newer)
        self.stored = {name: self.spans[name] for name in self.stored}

    def trainable_in(self, *modules: nn.Module) -> list[str]:
        """Return the names of these modules' stored parameters."""
        prefixes, buffers = tuple(f"{self.names[module]}." for module in modules), dict(self.model.named_buffers())
        return [name for name in self.stored if name.startswith(prefixes) and name not in buffers]

    def span(self, name: str, shape: tuple[int, ...]) -> Span:
        span = self._find(name)
        self._check_shape(name, span.shape, shape)
        return span

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Read a small tensor whole, as fp32."""
        return read_matrix(stored_tensor(self.span(name, shape)))

    def locate(self, linear: nn.Module) -> MatrixLocation:
        shape = tuple(linear.get_parameter("weight").shape)
        return MatrixLocation(f"{self.names[linear]}.weight", shape, isinstance(linear, Conv1D))

    def locate_experts(self, experts: nn.Module) -> list[tuple[MatrixLocation, MatrixLocation, MatrixLocation]]:
        """Return where each expert's gate, up and down projections are."""
        owner, (count, hidden, width) = self.names[experts], experts.get_parameter("down_proj").shape
        inward, outward = (width, hidden), (hidden, width)
        if f"{owner}.down_proj" not in self.spans:
            return [
                (
                    MatrixLocation(f"{owner}.{number}.gate_proj.weight", inward),
                    MatrixLocation(f"{owner}.{number}.up_proj.weight", inward),
                    MatrixLocation(f"{owner}.{number}.down_proj.weight", outward),
                )
                for number in range(count)
            ]
        self.span(f"{owner}.gate_up_proj", (count, 2 * width, hidden))
        self.span(f"{owner}.down_proj", (count, hidden, width))
        return [
            (
                MatrixLocation(f"{owner}.gate_up_proj", inward, first_row=2 * number * width),
                MatrixLocation(f"{owner}.gate_up_proj", inward, first_row=(2 * number + 1) * width),
                MatrixLocation(f"{owner}.down_proj", outward, first_row=number * hidden),
            )
            for number in range(count)
        ]

    def matrix(self, location: MatrixLocation) -> tuple[StoredMatrix, bool]:
        """Return the matrix as it is stored, and whether that is as (inputs, outputs)."""
        span, shape, transposed = self._find(location.name), location.shape, location.transposed
        if location.first_row is not None:
            flat = replace(span, shape=(math.prod(span.shape[:-1]), shape[1]))
            return stored_tensor(flat).rows(location.first_row, location.first_row + shape[0]), False
        matrix = stored_matrix(self.spans, location.name)
        if transposed and not isinstance(matrix, DenseMatrix):  # bitsandbytes and GGUF always store (outputs, inputs)
            shape, transposed = shape[::-1], False
        self._check_shape(location.name, matrix.shape, shape)
        return matrix, transposed

    def _find(self, name: str) -> Span:
        if name not in self.spans:
            raise wrong_weights(self.source, f"they lack {name}")
        return self.spans[name]

    def _check_shape(self, name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if stored != wanted:
            raise wrong_weights(self.source, f"{name} has the shape {stored}, not {wanted}")
