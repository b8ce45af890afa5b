"""The output head: from hidden states to log-probabilities, a tile of the vocabulary at a time.

Neither the head's matrix nor the logits are ever whole in memory. One trip through the tiles gives both the
log-probabilities and their derivative. An online softmax (Milakov and Gimelshein 2018, arXiv:1805.02867) keeps a
running maximum and sum for each token, and here also the probability-weighted sum of the head's rows, since

    d log p(target) / d hidden = W[target] - sum over v of p(v) W[v]

So the backward pass only scales a saved (tokens, hidden) tensor, and never reads the head again. Rows of the head that
are trained do take a second trip, in the backward pass, when the softmax's denominators are known.

A LoRA on the head only widens it: [h, scale * h A^T] times [W, B]^T is the adapted head's output. Autograd then gives A
its gradient, and B's takes a second trip.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trickletune.engine.hardware.buckets import Buckets
from trickletune.engine.planning.layout import LOSS_TOKENS
from trickletune.engine.streaming.context import ForwardContext
from trickletune.engine.streaming.embeddings import Lora, TrainedRows
from trickletune.engine.streaming.matmul import DequantisingMatmul
from trickletune.engine.streaming.model_forward import ModelForward
from trickletune.engine.streaming.padding import pad, unpad
from trickletune.engine.streaming.window import Window
from trickletune.engine.weights.int8 import Int8Matrix
from trickletune.engine.weights.matrices import MasterMatrix, Matrix, StoredMatrix, gradient_of
from trickletune.engine.weights.meta_model import Unsupported

_Tile = Tensor | Int8Matrix
"""A run of the head's rows, as something to multiply by."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: it scales it, and then perhaps soft-caps it with cap * tanh(x / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, raw: Tensor) -> Tensor:
        if self.cap:
            return raw.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return raw if self.scale == 1 else raw.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the transform's derivative, given its output."""
        return (logits / self.cap).square_().mul_(-self.scale).add_(self.scale) if self.cap else self.scale


def find_transform(forward: ModelForward, config: Any, hidden: Tensor) -> LogitTransform:
    """Send a ramp through the model's own code and see which transform it matches. Real logits are too mild to tell."""
    text = config.get_text_config()
    ramp = torch.linspace(-200, 200, 81, device=hidden.device).view(1, 1, -1)
    actual = forward.transform_logits(hidden, ramp.clone()).float()
    for scale in (1.0, 1 / (getattr(text, "logits_scaling", None) or 1), getattr(text, "logit_scale", None) or 1.0):
        for cap in (None, getattr(text, "final_logit_softcapping", None)):
            candidate = LogitTransform(scale, cap)
            if actual.shape == ramp.shape and torch.allclose(candidate.apply_(ramp.clone()), actual, 1e-4, 1e-4):
                return candidate
    raise Unsupported(config.model_type, "it transforms its output scores in an unknown way")


class _Softmax(NamedTuple):
    """What one trip through the tiles finds out about each token. All of it is fp32."""

    target_logit: Tensor
    """(tokens, 1)"""
    highest_logit: Tensor
    """(tokens, 1)"""
    log_sum_exp: Tensor
    """(tokens, 1): the log of the softmax's denominator."""
    others_probability: Tensor
    """(tokens, 1): 1 - p(target), computed without cancellation."""
    loss_derivative: Tensor | None
    """(tokens, hidden): the derivative of -log p(target) by the hidden state, if it was asked for."""


@dataclass(frozen=True)
class TiledHead:
    """The head, as runs of rows that the window streams like blocks."""

    pieces: Sequence[Matrix]
    units: range
    """The window's unit for each piece."""
    stored: StoredMatrix
    """The head in the model's files. In int8, the targets' own rows are read from there."""
    bias: Tensor | None
    transform: LogitTransform
    window: Window
    matmul: DequantisingMatmul
    trained_rows: Callable[[ForwardContext], TrainedRows | None]
    lora: Callable[[ForwardContext], Lora | None]
    buckets: Buckets
    more_columns: Tensor | None = None
    """(vocabulary, rank): the B of the head's LoRA, which goes beside the head's own columns."""

    def log_probs(self, states: Tensor, targets: Tensor, context: ForwardContext) -> Tensor:
        """Return each target's fp32 log-probability, (tokens,), for `states` of (tokens, hidden).

        The result is differentiable. The gradient of any trained rows is added to them in the backward pass.
        """
        head, states, padded_targets = self._prepared(states, targets, context)
        differentiate = torch.is_grad_enabled() and states.requires_grad
        result = _LogProbs.apply(states, padded_targets, head, self.trained_rows(context), differentiate)  # type: ignore[no-untyped-call]
        return unpad(result, len(targets))

    @torch.no_grad()
    def is_likeliest(self, states: Tensor, targets: Tensor, context: ForwardContext) -> Tensor:
        """Return whether each target is the token that greedy decoding would choose, as (tokens,)."""
        head, states, padded_targets = self._prepared(states, targets, context)
        softmax = head.online_softmax(states, padded_targets, self.trained_rows(context), differentiate=False)
        return unpad((softmax.target_logit >= softmax.highest_logit).view(-1), len(targets))

    def _prepared(self, states: Tensor, targets: Tensor, context: ForwardContext) -> tuple["TiledHead", Tensor, Tensor]:
        """Return the head for this context, and the states and targets, padded to a bucket."""
        length, lora = self.buckets.tokens(len(targets)), self.lora(context)
        states, targets = pad(states, length), pad(targets, length)
        if lora is None:
            return self, states, targets
        return replace(self, more_columns=lora.b), _widened(states, lora.a, lora.scale), targets

    @torch.no_grad()
    def logits(self, states: Tensor, contexts: Sequence[ForwardContext]) -> Tensor:
        """Return (tokens, vocabulary) logits, for the few positions that generation needs. Each has its own context."""
        parts = []
        with self.window.prefetching(self.units):
            for unit, piece in zip(self.units, self.pieces, strict=True):
                with self.window.hold(unit):
                    parts.append(self.matmul.multiply(states, piece, transposed=True).float())
        logits, loras = torch.cat(parts, dim=1), list(map(self.lora, contexts))
        if lora := next(filter(None, loras), None):  # a model has one adapter, at each context's own strength
            scales = torch.tensor([[each.scale if each else 0.0] for each in loras], device=states.device)
            logits.addmm_(states.float() @ lora.a.T * scales, lora.b.T)
        self.transform.apply_(logits if self.bias is None else logits.add_(self.bias))
        rows_by_token = [self._replacing(self.trained_rows(context)) for context in contexts]
        for rows in filter(None, set(rows_by_token)):
            applies = torch.tensor([each is rows for each in rows_by_token], device=states.device)[:, None]
            tuned = self._tile_logits(states, rows.ids, rows.values.to(states.dtype))
            logits[:, rows.ids] = tuned.where(applies, logits[:, rows.ids])
        return logits

    def logits_by_tile(self, states: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Yield the fp32 logits, without any trained rows, a tile at a time: its tokens, ids, logits and rows."""
        with self.window.prefetching(self.units):
            for ids, tile in self._tiles(None):
                assert isinstance(tile, Tensor)
                for start in range(0, len(states), LOSS_TOKENS):
                    self.matmul.watch_memory()
                    part = slice(start, start + LOSS_TOKENS)
                    yield part, ids, self._tile_logits(states[part], ids, tile), tile
                del tile

    def _replacing(self, rows: TrainedRows | None) -> TrainedRows | None:
        """Return the rows if they replace stored ones. In full fine-tuning, the pieces already are those rows."""
        return None if isinstance(self.pieces[0], MasterMatrix) else rows

    def _tiles(self, replacing: TrainedRows | None) -> Iterator[tuple[slice, _Tile]]:
        """Yield runs of token ids and their rows. A tile may be the mapped file, so drop it before taking the next."""
        first = 0
        for unit, piece in zip(self.units, self.pieces, strict=True):
            with self.window.hold(unit):
                if isinstance(piece, Int8Matrix):  # a head with trained rows or a LoRA is never in int8
                    yield slice(first, first + len(piece)), piece
                else:
                    yield from self._tiles_of(piece, first, replacing)
            first += piece.shape[0]

    def _tiles_of(self, piece: Matrix, first: int, replacing: TrainedRows | None) -> Iterator[tuple[slice, Tensor]]:
        for within, tile in self.matmul.tiles(piece):
            ids = slice(first + within.start, first + within.stop)
            if replacing and (replaced := replacing.slots[ids] >= 0).any():
                values = replacing.values[replacing.slots[ids][replaced]]
                tile = tile.index_put((replaced,), values.to(tile.dtype))
            if self.more_columns is not None:
                tile = torch.cat([tile, self.more_columns[ids].to(tile.dtype)], dim=1)
            yield ids, tile
            del tile

    def _product(self, x: Tensor, tile: _Tile, transposed: bool) -> Tensor:
        if isinstance(tile, Tensor):
            return self.matmul.product(x, tile.T if transposed else tile)
        return self.matmul.multiply(x, tile, transposed)

    def _tile_logits(self, states: Tensor, ids: slice | Tensor, tile: _Tile) -> Tensor:
        raw = self._product(states, tile, transposed=True).float()
        if self.bias is not None:
            raw += self.bias[ids]
        return self.transform.apply_(raw)

    def online_softmax(
        self, states: Tensor, targets: Tensor, rows: TrainedRows | None, differentiate: bool
    ) -> _Softmax:
        """Make the trip through the tiles. The running sums are relative to each token's highest logit so far."""
        tokens = len(states)
        highest = torch.full((tokens, 1), -torch.inf, device=states.device)
        # The target's term is kept apart from the others'. Together they would cancel when the model is sure of it.
        target_logit, others = torch.zeros_like(highest), torch.zeros_like(highest)
        weighted_rows = torch.zeros(states.shape if differentiate else 0, device=states.device)
        target_rows = torch.zeros_like(weighted_rows, dtype=states.dtype)
        with self.window.prefetching(self.units):
            for ids, tile in self._tiles(self._replacing(rows)):
                for start in range(0, tokens, LOSS_TOKENS):
                    self.matmul.watch_memory()
                    part = slice(start, start + LOSS_TOKENS)
                    logits = self._tile_logits(states[part], ids, tile)
                    column = targets[part, None] - ids.start
                    in_tile = (column >= 0) & (column < len(tile))
                    column = column.clamp(0, len(tile) - 1)
                    target_logit[part] = torch.where(in_tile, logits.gather(1, column), target_logit[part])
                    slope = self.transform.slope(logits) if differentiate else 1.0

                    new_highest = torch.maximum(highest[part], logits.amax(1, keepdim=True))
                    rescale = (highest[part] - new_highest).exp()
                    highest[part] = new_highest
                    exponentials = logits.sub_(new_highest).exp_()
                    exponentials.scatter_(1, column, exponentials.gather(1, column).masked_fill_(in_tile, 0))
                    others[part] = others[part] * rescale + exponentials.sum(1, keepdim=True)
                    if differentiate:
                        if self.transform != LogitTransform():
                            exponentials.mul_(slope)
                        weighted_rows[part].mul_(rescale).add_(
                            self._product(exponentials.to(states.dtype), tile, transposed=False)
                        )
                        if isinstance(tile, Tensor):
                            target_rows[part].addcmul_(tile[column[:, 0]], in_tile)
                del tile
        total = others + (target_logit - highest).exp()
        derivative = None
        if differentiate:
            if isinstance(self.pieces[0], Int8Matrix):
                self._read_rows(targets, into=target_rows)
            weighted_rows.addcmul_(target_rows, others * self.transform.slope(target_logit), value=-1)
            derivative = weighted_rows.div_(total)
        return _Softmax(target_logit, highest, total.log() + highest, others / total, derivative)

    def _read_rows(self, targets: Tensor, into: Tensor) -> None:
        for ids, rows in zip(targets.split(LOSS_TOKENS), into.split(LOSS_TOKENS), strict=True):
            distinct, places = ids.unique(return_inverse=True)
            rows.copy_(self.stored.gather(distinct.tolist()).to(rows.device)[places])

    def add_rows_gradient(
        self, rows: TrainedRows, states: Tensor, targets: Tensor, softmax: _Softmax, weights: Tensor
    ) -> None:
        """Add the gradient of sum(weights * -log p(target)) to the trained rows. `weights` is (tokens, 1)."""
        step = self.pieces[0].shape[0]
        for slots in (slice(first, first + step) for first in range(0, len(rows.ids), step)):
            ids, gradient, tile = rows.ids[slots], rows.gradient[slots], rows.take(slots, states.dtype)
            for start in range(0, len(states), LOSS_TOKENS):
                part = slice(start, start + LOSS_TOKENS)
                logits = self._tile_logits(states[part], ids, tile)
                grad_logits = self._logits_gradient(logits, targets[part, None] == ids, softmax, weights, part)
                self.matmul.accumulate(gradient, grad_logits.to(states.dtype), states[part])
                if self.bias is not None and self.bias.requires_grad:
                    grad_bias = grad_logits.sum(0).to(self.bias.dtype)
                    self.bias.backward(torch.zeros_like(self.bias).index_put_((ids,), grad_bias))

    def add_columns_gradient(self, states: Tensor, targets: Tensor, softmax: _Softmax, weights: Tensor) -> None:
        """Do as `add_rows_gradient` does, for `more_columns`."""
        columns = self.more_columns
        assert columns is not None
        gradient = gradient_of(columns)
        for part, ids, logits, tile in self.logits_by_tile(states):
            del tile  # which may be the mapped file
            is_target = targets[part, None] == torch.arange(ids.start, ids.stop, device=states.device)
            grad_logits = self._logits_gradient(logits, is_target, softmax, weights, part)
            gradient[ids] += grad_logits.T @ states[part, -columns.shape[1] :].float()

    def _logits_gradient(
        self, logits: Tensor, is_target: Tensor, softmax: _Softmax, weights: Tensor, part: slice
    ) -> Tensor:
        """Return the gradient by the head's raw output, for a part of the tokens. This overwrites `logits`."""
        slope = self.transform.slope(logits) * weights[part]
        probabilities = logits.sub_(softmax.log_sum_exp[part]).exp_()
        return torch.where(is_target, -softmax.others_probability[part], probabilities).mul_(slope)


def _widened(states: Tensor, a: Tensor, scale: Tensor | float) -> Tensor:
    """Return the states with their low-rank projection beside them, as (tokens, hidden + rank)."""
    return torch.cat([states, (states @ a.to(states.dtype).T * scale).to(states.dtype)], dim=1)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, targets: Tensor, head: TiledHead, rows: TrainedRows | None, differentiate: bool
    ) -> Tensor:
        softmax = head.online_softmax(states, targets, rows, differentiate)
        ctx.head, ctx.rows = head, rows
        ctx.save_for_backward(states if rows or head.more_columns is not None else None, targets, *softmax)
        return (softmax.target_logit - softmax.log_sum_exp).view(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, targets, *saved = ctx.saved_tensors
        softmax, weights = _Softmax(*saved), -grad[:, None]
        assert softmax.loss_derivative is not None
        if ctx.rows:
            ctx.head.add_rows_gradient(ctx.rows, states, targets, softmax, weights)
        if ctx.head.more_columns is not None:
            ctx.head.add_columns_gradient(states, targets, softmax, weights)
        return softmax.loss_derivative.mul_(weights), None, None, None, None
