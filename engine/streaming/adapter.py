"""The LoRA adapter, whose parameters have the names and the initial values that PEFT would give them.

PEFT reads and writes an adapter's config. It is imported only then, so that a new run's first update does not wait.
"""

import copy
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from trickletune.engine.planning.adapters import (
    KEY_PREFIX,
    ROWS_KEY,
    WEIGHTS_FILE,
    is_attention,
    lora_keys,
    mismatch,
    require_target_names,
)
from trickletune.engine.planning.shapes import target_names
from trickletune.engine.streaming.embeddings import Lora, TrainedRows
from trickletune.engine.weights.checkpoint import read_header
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.meta_model import MetaModel, Unsupported, experts_in, linears_in


@dataclass(frozen=True, kw_only=True)
class AdapterSpec:
    """Describes an adapter to create or to load."""

    rank: int = 16
    alpha: float = 32
    targets: str = "all"
    rslora: bool = False
    dropout: float = 0.0
    seed: int = 0
    tokens: tuple[int, ...] = ()
    """The tokens whose rows of the embeddings and the head are trained too."""
    saved: Path | None = None
    """A saved adapter to start from. Its own rank, alpha, targets, scaling and tokens then apply."""


class Adapter:
    """A LoRA adapter's fp32 parameters. A `ForwardContext` says whether a pass applies them."""

    def __init__(self, meta_model: MetaModel, spec: AdapterSpec, device: torch.device) -> None:
        self.dropout, self._device = spec.dropout, device
        self.parameters: dict[str, nn.Parameter] = {}
        """The trainable parameters, under the names that they have in a saved adapter."""
        self.rows: dict[nn.Module, TrainedRows] = {}
        """The trained token rows, by the embedding table or head that they belong to."""
        self._loras: dict[str, Lora] = {}
        self._carried: dict[str, Tensor] = {}
        torch.manual_seed(spec.seed)
        self._config = self._continue(meta_model, spec.saved) if spec.saved else self._create(meta_model, spec)
        """PEFT's config of a continued adapter, or the arguments for a new one's."""
        if meta_model.tied and (shared := self.rows.get(meta_model.model.get_input_embeddings())):
            self.rows.setdefault(meta_model.head, shared)

    def _create(self, meta_model: MetaModel, spec: AdapterSpec) -> dict[str, Any]:
        """Make a new adapter's parameters, and return the arguments for its config."""
        linears = adapted_linears(meta_model, spec.targets)
        scale = spec.alpha / (math.sqrt(spec.rank) if spec.rslora else spec.rank)
        for name, linear in linears.items():
            location = meta_model.locate(linear)
            outputs, inputs = location.shape[::-1] if location.transposed else location.shape
            a, b = (nn.Parameter(each.to(self._device)) for each in _initial_values(inputs, outputs, spec.rank))
            self.parameters |= zip(lora_keys(name), (a, b), strict=True)
            self._loras[name] = Lora(a, b, scale)
        tables = [meta_model.model.get_input_embeddings(), *([] if meta_model.tied else [meta_model.head])]
        for table, name in meta_model.names.items():  # in the model's order, in which the gradients' norms are summed
            if spec.tokens and table in tables:
                stored, _ = meta_model.matrix(meta_model.locate(table))
                rows = nn.Parameter(stored.gather(list(spec.tokens)).to(self._device, torch.float32))
                self.parameters[KEY_PREFIX + name + ROWS_KEY] = rows
                self.rows[table] = TrainedRows(rows, spec.tokens, stored.shape[0])
        token_rows = {meta_model.names[table]: list(spec.tokens) for table in tables}
        return {
            "task_type": "CAUSAL_LM",
            "r": spec.rank,
            "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
            "use_rslora": spec.rslora,
            "target_modules": peft_target_modules(meta_model, linears),
            "fan_in_fan_out": any(isinstance(linear, Conv1D) for linear in linears.values()),
            "trainable_token_indices": token_rows if spec.tokens else None,
        }

    def _continue(self, meta_model: MetaModel, folder: Path) -> Any:
        """Take a saved adapter's parameters under its own keys, and return its config. It is saved as it came."""
        from trickletune.engine.streaming.saved_adapter import Placement

        placement = Placement(folder, meta_model)
        placement.require_the_models_tables()
        for layer in placement.layers:
            spans = dict(zip(layer.saved.keys, (layer.saved.a, layer.saved.b), strict=True))
            if layer.is_trained:
                a, b = (self._add_parameter(key, span.shape) for key, span in spans.items())
                self._loras[layer.name] = Lora(a, b, layer.scale)
            else:
                self._carried |= {key: read_span(span).float() for key, span in spans.items()}
        for key, table, ids in placement.rows:
            vocabulary, hidden = meta_model.locate(table).shape
            self.rows[table] = TrainedRows(self._add_parameter(key, (len(ids), hidden)), ids, vocabulary)
        self.load(folder)
        placement.config.init_lora_weights = True  # loading it needs none of the data that some others do
        return placement.config

    def _add_parameter(self, key: str, shape: tuple[int, ...]) -> nn.Parameter:
        self.parameters[key] = nn.Parameter(torch.empty(shape, device=self._device))
        return self.parameters[key]

    def lora(self, name: str) -> Lora | None:
        """Return the parameters for the layer of that name, or None if it is not adapted."""
        return self._loras.get(name)

    def frozen_copy(self, weights: Path | None = None) -> "Adapter":
        """Return an adapter of the same shape that is not trained, with the values in that file or else with these."""
        clones = {
            id(each): nn.Parameter(each.detach().clone(), requires_grad=False) for each in self.parameters.values()
        }
        frozen = copy.copy(self)
        frozen.parameters = {key: clones[id(each)] for key, each in self.parameters.items()}
        frozen._loras = {name: Lora(clones[id(a)], clones[id(b)], scale) for name, (a, b, scale) in self._loras.items()}
        frozen.rows = {table: copy.copy(rows) for table, rows in self.rows.items()}
        for rows in frozen.rows.values():
            rows.values = clones[id(rows.values)]
        if weights:
            frozen._load_weights(weights)
        return frozen

    def load(self, folder: Path) -> None:
        """Give the parameters the values in a saved adapter."""
        self._load_weights(folder / WEIGHTS_FILE)

    @torch.no_grad()
    def _load_weights(self, path: Path) -> None:
        spans = read_header(path)
        for key, parameter in self.parameters.items():
            if key not in spans or spans[key].shape != parameter.shape:
                raise mismatch(path.parent, f"it has no {key} of the shape {tuple(parameter.shape)}")
            parameter.copy_(read_span(spans[key]))

    def save(self, folder: Path, base_model: str) -> None:
        """Write the adapter as PEFT does, naming the model that it belongs to."""
        from peft import LoraConfig

        config = LoraConfig(**self._config) if isinstance(self._config, dict) else copy.copy(self._config)
        config.base_model_name_or_path, config.inference_mode, config.lora_dropout = base_model, True, self.dropout
        config.save_pretrained(str(folder))
        self.save_weights(folder / WEIGHTS_FILE)

    def save_weights(self, path: Path) -> None:
        tensors = {key: parameter.detach().cpu() for key, parameter in self.parameters.items()}
        save_file(tensors | self._carried, path, {"format": "pt"})


def _initial_values(inputs: int, outputs: int, rank: int) -> tuple[Tensor, Tensor]:
    """Return a layer's A, (rank, inputs), and its B, (outputs, rank), with PEFT's values for the generator's state.

    PEFT builds both as linear layers, which draws random values for each. It then draws A again, and zeroes B.
    """
    a, b = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
    a.reset_parameters()
    return a.weight.detach(), b.weight.detach().zero_()


def _inside_block(meta_model: MetaModel, name: str) -> str:
    return name.removeprefix(f"{meta_model.blocks_name}.").partition(".")[2]


def adapted_linears(meta_model: MetaModel, targets: str) -> dict[str, nn.Module]:
    """Return the linear layers that a new adapter changes, by name and in the model's order."""
    # To PEFT, the names of an MLP's layers would mean the fused experts too.
    has_experts = any(experts_in(meta_model.blocks))
    everywhere = targets != "attention" and not has_experts
    linears = linears_in(meta_model.blocks, meta_model.blocks_name)
    wanted = {name: linear for name, linear in linears if everywhere or is_attention(_inside_block(meta_model, name))}
    if names := target_names(targets):
        require_target_names(names, {name.rpartition(".")[2] for name in wanted}, has_experts)
        wanted = {name: linear for name, linear in wanted.items() if name.rpartition(".")[2] in names}
    if not wanted:
        raise Unsupported(meta_model.model_type, "it has no linear layers of the chosen kind")
    return wanted


def peft_target_modules(meta_model: MetaModel, linears: dict[str, nn.Module]) -> list[str] | str:
    """Return the `target_modules` with which PEFT finds exactly these layers.

    Plain names, such as q_proj, are what other tools expect. A pattern is for when they would match too much.
    """
    leaves = {name.rpartition(".")[2] for name in linears}
    if {name for name in meta_model.names.values() if name.rpartition(".")[2] in leaves} == linears.keys():
        return sorted(leaves)
    paths = sorted({_inside_block(meta_model, name) for name in linears})
    return rf"{re.escape(meta_model.blocks_name)}\.\d+\.({'|'.join(map(re.escape, paths))})"
