"""The output layer, a tile of the vocabulary at a time. Neither it nor the logits are ever whole in memory.

One trip through the tiles gives both the loss and its gradient: a running softmax, as in flash attention, also
accumulates the probability-weighted sum of the head's rows, which is the gradient but for the target's own term.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from engine.planning.layout import LOSS_TOKENS
from engine.streaming.decoder import Decoder
from engine.streaming.harness import Harness
from engine.streaming.window import Window
from engine.weights.matrices import Matrix
from engine.weights.skeleton import Unsupported


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: scale it, then perhaps soft-cap it."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, raw: Tensor) -> Tensor:
        if self.cap:
            return raw.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return raw if self.scale == 1 else raw.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative, from the transformed logits."""
        return (logits / self.cap).square_().mul_(-self.scale).add_(self.scale) if self.cap else self.scale


def find_transform(harness: Harness, config: Any, hidden: Tensor) -> LogitTransform:
    """Send a ramp through the model's own code and see which transform it matches. Real logits are too mild to tell."""
    text = config.get_text_config()
    ramp = torch.linspace(-200, 200, 81, device=hidden.device).view(1, 1, -1)
    actual = harness.transform_logits(hidden, ramp.clone()).float()
    for scale in (1.0, 1 / (getattr(text, "logits_scaling", None) or 1), getattr(text, "logit_scale", None) or 1.0):
        for cap in (None, getattr(text, "final_logit_softcapping", None)):
            candidate = LogitTransform(scale, cap)
            if actual.shape == ramp.shape and torch.allclose(candidate.apply_(ramp.clone()), actual, 1e-4, 1e-4):
                return candidate
    raise Unsupported(config.model_type, "it transforms its output scores in an unknown way")


@dataclass(frozen=True)
class TiledHead:
    pieces: Sequence[Matrix]
    units: range
    """The window's unit for each piece."""
    bias: Tensor | None
    transform: LogitTransform
    window: Window
    decoder: Decoder

    def _tiles(self) -> Iterator[tuple[int, Tensor]]:
        """A tile may be the mapping itself, so let go of it before asking for the next."""
        first = 0
        for unit, piece in zip(self.units, self.pieces, strict=True):
            with self.window.hold(unit):
                for rows, tile in self.decoder.tiles(piece):
                    yield first + rows.start, tile
                    del tile
            first += piece.shape[0]

    def _logits(self, states: Tensor, first: int, tile: Tensor) -> Tensor:
        raw = self.decoder.product(states, tile.T).float()
        if self.bias is not None:
            raw += self.bias[first : first + len(tile)]
        return self.transform.apply_(raw)

    def logits(self, states: Tensor) -> Tensor:
        """Whole rows of logits, for the few positions that generation needs."""
        return torch.cat(list(starmap(partial(self._logits, states), self._tiles())), dim=1)

    def loss(self, states: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """The summed cross-entropy of `states`, (tokens, hidden), and its gradient with respect to them, in fp32."""
        count = len(states)
        highest = torch.full((count, 1), -torch.inf, device=states.device)
        target_logit, others = torch.zeros_like(highest), torch.zeros_like(highest)
        # The target's term is kept apart from the others'. Together they would cancel when the model is sure of it.
        weighted = torch.zeros(states.shape if with_gradient else 0, device=states.device)
        target_rows = torch.zeros_like(weighted, dtype=states.dtype)

        for first, tile in self._tiles():
            for start in range(0, count, LOSS_TOKENS):
                self.decoder.watch()
                part = slice(start, start + LOSS_TOKENS)
                logits = self._logits(states[part], first, tile)
                column = targets[part, None] - first
                here = (column >= 0) & (column < len(tile))
                column = column.clamp(0, len(tile) - 1)
                target_logit[part] = torch.where(here, logits.gather(1, column), target_logit[part])
                slope = self.transform.slope(logits) if with_gradient else 1.0

                new_highest = torch.maximum(highest[part], logits.amax(1, keepdim=True))
                shrink = (highest[part] - new_highest).exp()
                highest[part] = new_highest
                odds = logits.sub_(new_highest).exp_()
                odds.scatter_(1, column, odds.gather(1, column) * ~here)
                others[part] = others[part] * shrink + odds.sum(1, keepdim=True)
                if with_gradient:
                    sloped = odds.mul_(slope) if self.transform != LogitTransform() else odds
                    weighted[part].mul_(shrink).add_(self.decoder.product(sloped.to(tile.dtype), tile))
                    target_rows[part].addcmul_(tile[column[:, 0]], here)
            del tile

        total = others + (target_logit - highest).exp()
        loss = (total.log() + highest - target_logit).sum()
        if not with_gradient:
            return loss, None
        return loss, weighted.addcmul_(target_rows, others * self.transform.slope(target_logit), value=-1).div_(total)
