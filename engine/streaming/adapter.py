"""The LoRA adapter. PEFT creates, names and saves its parameters; the engine only computes with them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.other import TrainableTokensWrapper
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from trickletune.engine.errors import UserError
from trickletune.engine.planning.adapters import ROWS_KEY, WEIGHTS_FILE, describe_adapter, is_attention, without_aliases
from trickletune.engine.streaming.embeddings import TrainedRows
from trickletune.engine.weights.meta_model import MetaModel, Unsupported, experts_in, linears_in

_NAME = "default"


class Lora(NamedTuple):
    """PEFT's parameters for one linear layer."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float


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
        linears = dict(linears_in(meta_model.blocks, meta_model.blocks_name))
        config = _saved_config(spec.saved) if spec.saved else _new_config(meta_model, spec, list(linears))
        config.lora_dropout = spec.dropout
        config.fan_in_fan_out = any(isinstance(linear, Conv1D) for linear in linears.values())
        torch.manual_seed(spec.seed)
        try:
            self._peft = get_peft_model(meta_model.model, config)
        except (ValueError, IndexError) as error:
            if spec.saved:
                raise _mismatch(spec.saved, "none of its layers is in the model") from error
            raise
        self._peft.eval()
        self.dropout = spec.dropout
        self._layers = {name: layer for name, layer in meta_model.model.named_modules() if isinstance(layer, LoraLayer)}
        self.parameters: dict[str, nn.Parameter] = {}
        """The trainable parameters, under the names that they have in a saved adapter."""
        for name, layer in self._layers.items():
            if name not in linears:
                raise UserError(
                    f"The adapter in {spec.saved} adapts {name}, which is outside the model's decoder blocks. "
                    "Choose an adapter of the blocks alone."
                )
            for part in ("lora_A", "lora_B"):
                weight = getattr(layer, part)[_NAME].to(device, torch.float32).weight
                self.parameters[f"base_model.model.{name}.{part}.weight"] = weight.requires_grad_()
        self.rows: dict[nn.Module, TrainedRows] = {}
        """The trained token rows, by the embedding table or head that they belong to."""
        for name, wrapper in meta_model.model.named_modules():
            if isinstance(wrapper, TrainableTokensWrapper):
                self._take_rows(meta_model, name, wrapper, device)
        if spec.saved:
            self.load(spec.saved)

    def _take_rows(self, meta_model: MetaModel, name: str, wrapper: Any, device: torch.device) -> None:
        """Start a table's trainable rows from their stored values, which PEFT took from the placeholder."""
        layer = wrapper.token_adapter
        table, values, ids = layer.base_layer, layer.trainable_tokens_delta[_NAME], layer.token_indices[_NAME]
        wrapper.forward = table.__call__  # PEFT's own would copy the whole table
        if not layer.tied_adapter:
            stored, _ = meta_model.matrix(meta_model.locate(table))
            rows = nn.Parameter(stored.gather(ids).to(device, torch.float32))
            values = layer.trainable_tokens_delta[_NAME] = self.parameters[f"base_model.model.{name}{ROWS_KEY}"] = rows
        self.rows[table] = TrainedRows(values, ids, len(table.weight))

    def lora(self, name: str) -> Lora | None:
        """Return the parameters for the linear layer of that name, or None if it is not adapted."""
        layer = self._layers.get(name)
        if layer is None:
            return None
        return Lora(layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight, layer.scaling[_NAME])

    def load(self, folder: Path) -> None:
        """Load saved values, refusing any mismatch. PEFT's loader would only warn, and leave the adapter untrained."""
        with safe_open(folder / WEIGHTS_FILE, "pt") as file, torch.no_grad():
            if odd := sorted(without_aliases(file.keys()) ^ self.parameters.keys()):
                raise _mismatch(folder, f"{len(odd)} tensors have no partner, such as {odd[0]}")
            for name, parameter in self.parameters.items():
                saved = file.get_tensor(name)
                if saved.shape != parameter.shape:
                    raise _mismatch(folder, f"{name} is {tuple(saved.shape)}, not {tuple(parameter.shape)}")
                parameter.copy_(saved)

    def save(self, folder: Path, base_model: str) -> None:
        """Write the adapter as PEFT does, naming the model that it belongs to."""
        self._peft.peft_config[_NAME].base_model_name_or_path = base_model
        self._peft.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form, with this computer's paths in it


def _mismatch(folder: Path, detail: str) -> UserError:
    return UserError(f"The adapter in {folder} does not match this model: {detail}. Choose the model it was made for.")


def _saved_config(folder: Path) -> Any:
    describe_adapter(folder)  # refuses the variants that the engine does not compute
    config = LoraConfig.from_pretrained(str(folder))
    config.inference_mode, config.init_lora_weights, config.base_model_name_or_path = False, True, None
    return config


def _new_config(meta_model: MetaModel, spec: AdapterSpec, linears: list[str]) -> Any:
    """Return PEFT's config for a new adapter on some of these linear layers."""
    inner = {name: name.removeprefix(f"{meta_model.blocks_name}.").partition(".")[2] for name in linears}
    # To PEFT, the names of an MLP's layers would mean the fused experts too.
    everywhere = spec.targets == "all" and not any(experts_in(meta_model.blocks))
    wanted = {name: path for name, path in inner.items() if everywhere or is_attention(path)}
    if not wanted:
        raise Unsupported(meta_model.model_type, "it has no linear layers of the chosen kind")
    # Plain names, such as q_proj, are what other tools expect. A pattern is for when they would match too much.
    leaves = {name.rpartition(".")[2] for name in wanted}
    exact = {name for name in meta_model.names.values() if name.rpartition(".")[2] in leaves} == wanted.keys()
    pattern = rf"{re.escape(meta_model.blocks_name)}\.\d+\.({'|'.join(map(re.escape, sorted(set(wanted.values()))))})"
    tables = [meta_model.model.get_input_embeddings()]
    if not meta_model.tied:
        tables.append(meta_model.head)
    token_rows = {meta_model.names[table]: list(spec.tokens) for table in tables}
    return LoraConfig(
        trainable_token_indices=token_rows if spec.tokens else None,
        task_type="CAUSAL_LM",
        r=spec.rank,
        lora_alpha=int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        use_rslora=spec.rslora,
        target_modules=sorted(leaves) if exact else pattern,
    )
