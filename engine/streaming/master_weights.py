"""Master weights: the fp32 copies of the base weights that the elevator and full fine-tuning train.

The arithmetic may be in 16 bits (Micikevicius et al. 2017, arXiv:1710.03740). A matrix needs no working copy, since the
dequantising matmul converts it a tile at a time. Norms and other small tensors are used by transformers' own code, so
each has a working copy in the arithmetic's format, whose gradient a hook passes on. Conversion to bf16 uses stochastic
rounding, because most updates are smaller than one bf16 step and rounding to nearest would hide them.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from trickletune.engine.errors import UserError
from trickletune.engine.streaming.embeddings import TrainedRows
from trickletune.engine.weights.mapping import read_pieces, read_span
from trickletune.engine.weights.matrices import MasterMatrix, gradient_of
from trickletune.engine.weights.meta_model import MatrixLocation, MetaModel
from trickletune.engine.weights.rounding import RoundingNoise
from trickletune.engine.weights.saving import PIECE_WEIGHTS

_NORM_OR_BIAS = re.compile("norm|bias", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class MasterSpec:
    """Says which base weights are trained. The default trains none."""

    blocks: range = range(0)
    """The decoder blocks to train."""
    everything: bool = False
    """Train every block, and the embeddings, the final norm and the head as well."""
    seed: str = ""
    """Seeds the stochastic rounding. It should differ from stage to stage."""
    saved: Path | None = None
    """A checkpoint or a trained model, whose weights replace the base's."""


class MasterWeights:
    """The base weights that are being trained now, and their gradients."""

    def __init__(self, meta_model: MetaModel, small: Mapping[str, nn.Parameter], device: torch.device) -> None:
        """`small` holds the model's small tensors by name. They serve as the working copies."""
        self._meta_model, self._small, self._device = meta_model, small, device
        self._hooks: dict[str, RemovableHandle] = {}
        self._noise: dict[Tensor, RoundingNoise] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        """The master weights, under the keys that they have in the model's files."""
        self.undecayed: set[str] = set()
        """The keys of the norms and biases, which get no weight decay, as in transformers' Trainer."""

    def names_in(self, *modules: nn.Module) -> list[str]:
        """Return the names of these modules' stored parameters. A tied pair counts once."""
        meta_model, names = self._meta_model, self._meta_model.trainable_in(*modules)
        for copy, source in meta_model.model.all_tied_weights_keys.items():
            if copy in names and source in names:
                pieces = (read_pieces(meta_model.stored[name].flat(), PIECE_WEIGHTS) for name in (copy, source))
                if not all(map(torch.equal, *pieces)):
                    raise UserError(
                        f"The config.json in {meta_model.source.path} ties {copy} to {source}, but they differ. "
                        "Set tie_word_embeddings to false there, or choose another method."
                    )
                names.remove(copy)
        return names

    def keys_in(self, block: nn.Module) -> list[str]:
        """Return the keys in `parameters` of a block's master weights."""
        return [self._meta_model.keys[name] for name in self.names_in(block)]

    def load(self, names: Iterable[str], seed: str) -> None:
        """Read these parameters into memory as fp32, and start training them."""
        for name in names:
            span, key = self._meta_model.spans[name], self._meta_model.keys[name]
            value = torch.empty(span.shape, device=self._device)
            pieces = read_pieces(span.flat(), PIECE_WEIGHTS)
            for into, piece in zip(value.view(-1).split(PIECE_WEIGHTS), pieces, strict=True):
                into.copy_(piece)
            parameter = self.parameters[key] = nn.Parameter(value)
            self._noise[parameter] = RoundingNoise.draw(_as_matrix(value), f"{seed}/{name}")
            if name in self._small:
                working = self._small[name].requires_grad_()
                hook = partial(_pass_gradient_on, parameter)
                self._hooks[name] = working.register_post_accumulate_grad_hook(hook)
                owner = self._meta_model.model.get_submodule(name.rpartition(".")[0])
                if isinstance(owner, nn.LayerNorm) or _NORM_OR_BIAS.search(name):
                    self.undecayed.add(key)

    def release(self) -> None:
        """Drop the master weights, and return the small tensors to their stored values."""
        for name, hook in self._hooks.items():
            hook.remove()
            self._small[name].requires_grad_(False).copy_(read_span(self._meta_model.spans[name]))
        self._hooks, self._noise, self.parameters, self.undecayed = {}, {}, {}, set()

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the working copies up to date. Never call this between a forward pass and its backward pass."""
        for name in self._hooks:
            working, parameter = self._small[name], self.parameters[self._meta_model.keys[name]]
            self._noise[parameter].round_into(_as_matrix(working), _as_matrix(parameter))
            working.grad = None

    def matrix(self, location: MatrixLocation) -> MasterMatrix | None:
        """Return the master copy of a matrix, or None if it is not being trained."""
        parameter = self._find(location.name)
        if parameter is None:
            return None
        whole = MasterMatrix(parameter, _as_matrix(parameter), self._noise[parameter])
        first = location.first_row or 0
        return whole.rows(first, first + location.shape[0])

    def rows(self, table: nn.Module) -> TrainedRows | None:
        """Return the master copy of an embedding table or the head, or None if it is not being trained."""
        parameter = self._find(f"{self._meta_model.names[table]}.weight")
        if parameter is None:
            return None
        return TrainedRows(parameter, range(len(parameter)), len(parameter), self._noise[parameter])

    def _find(self, name: str) -> nn.Parameter | None:
        """Return the master weight of that name, or of the name that it is tied to."""
        keys = (self._meta_model.keys.get(each) for each in (name, self._meta_model.tied.get(name, name)))
        return next((self.parameters[key] for key in keys if key in self.parameters), None)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1, tensor.shape[-1] if tensor.ndim else 1)


def _pass_gradient_on(master: Tensor, working: Tensor) -> None:
    assert working.grad is not None
    gradient_of(master).add_(working.grad)
    working.grad = None
