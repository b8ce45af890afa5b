"""Layer-major passes: each block takes every micro-batch before the next block is loaded.

However many tokens a pass holds, it reads a block's weights twice: once forward, and once to recompute the block
and go backward through it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from engine.data.packing import Sample, pack
from engine.streaming.attention import KeyValueCache, Segments
from engine.streaming.harness import BlockCall
from engine.streaming.model import StreamedModel
from engine.streaming.stash import FileStash, MemoryStash, open_stash


@dataclass
class MicroBatch:
    """Examples laid end to end, on their way through the blocks."""

    samples: Sequence[Sample]
    segments: Segments
    calls: list[BlockCall]
    dropout_keys: tuple[tuple[str, int], ...]
    flow: Tensor
    """(1, tokens, hidden): hidden states on the way forward, their gradient on the way back."""
    graphs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The input and output of each block that keeps its activations."""

    def supervised(self) -> tuple[Tensor, Tensor]:
        """The positions whose next token is learned, and those tokens."""
        predicts = np.concatenate([np.append(sample.learned[1:], False) for sample in self.samples])
        positions = np.flatnonzero(predicts)
        targets = np.concatenate([sample.ids for sample in self.samples])[positions + 1]
        return torch.from_numpy(positions).to(self.flow.device), torch.from_numpy(targets).to(self.flow.device)


@dataclass
class Runner:
    model: StreamedModel
    scratch: Path | None = None
    on_block: Callable[[int, bool], None] = lambda index, backward: None
    """Called before a block takes a micro-batch, forward or backward. It may raise to abandon the pass."""

    def accumulate(self, samples: Sequence[Sample], dropout_key: str = "", scale: float = 1.0) -> float:
        """Add `scale` times the gradient of the samples' mean loss to the adapter's, and return that loss."""
        supervised = sum(sample.supervised for sample in samples)  # of the whole update, however it is split
        groups = pack(samples, self.model.layout.pass_tokens)
        return sum(self._train(group, dropout_key, scale / supervised) for group in groups) / supervised

    @torch.no_grad()
    def evaluate(self, samples: Sequence[Sample]) -> float:
        """The summed loss of the samples' learned tokens."""
        model, total = self.model, 0.0
        for group in pack(samples, model.layout.pass_tokens):
            with model.window.route([*range(len(model.blocks)), *model.head.units]):
                batches = self._enter(group)
                self._forward(batches)
                total += self._loss(batches, weight=None)
        return total

    @torch.no_grad()
    def next_logits(self, tokens: Sequence[Sequence[int]], caches: Sequence[KeyValueCache]) -> Tensor:
        """Feed each sequence its new tokens, and return the logits that follow: (sequences, vocabulary)."""
        model = self.model
        with model.window.route([*range(len(model.blocks)), *model.head.units]):
            samples = [Sample(np.array(ids), np.zeros(len(ids), dtype=bool), key) for key, ids in enumerate(tokens)]

            def kind(sample: Sample) -> object:
                cache = caches[sample.key]
                return cache.base, model.long_from and cache.tokens + len(sample) > model.long_from

            groups = pack(samples, model.layout.micro_tokens, kind)
            batches = [self._micro_batch(group, None, [caches[s.key] for s in group]) for group in groups]
            self._forward(batches)
            last = {}
            for batch in batches:
                for sample, states in zip(batch.samples, batch.flow.split(batch.segments.lengths, 1), strict=True):
                    last[sample.key] = states[:, -1:]
                    caches[sample.key].tokens += len(sample)
            return model.head.logits(model.harness.leave(torch.cat([last[key] for key in sorted(last)], 1))[0])

    def _train(self, samples: Sequence[Sample], dropout_key: str, weight: float) -> float:
        model = self.model
        up = range(len(model.blocks))
        down = up[model.first_adapted :][::-1]
        with (
            model.window.route([*up, *model.head.units, *down]),
            open_stash(model.layout.stash, model.device.torch, self.scratch) as stash,
            torch.no_grad(),
        ):
            batches = self._enter(samples, dropout_key)
            self._forward(batches, stash)
            loss = self._loss(batches, weight)
            for index in down:
                with model.window.hold(index):
                    for batch in reversed(batches):
                        self._backward(index, batch, stash)
        return loss

    def _enter(self, samples: Sequence[Sample], dropout_key: str | None = None) -> list[MicroBatch]:
        long_from = self.model.long_from
        groups = pack(samples, self.model.layout.micro_tokens, lambda sample: long_from and len(sample) > long_from)
        return [self._micro_batch(group, dropout_key) for group in groups]

    def _micro_batch(
        self, samples: Sequence[Sample], dropout_key: str | None, caches: list[KeyValueCache] | None = None
    ) -> MicroBatch:
        device = self.model.device
        starts = [cache.tokens for cache in caches] if caches else [0] * len(samples)
        positions = [torch.arange(start, start + len(sample)) for start, sample in zip(starts, samples, strict=True)]
        ids = torch.from_numpy(np.concatenate([sample.ids for sample in samples]))
        hidden, calls = self.model.harness.enter(ids.to(device.torch), torch.cat(positions).to(device.torch))
        keys = () if dropout_key is None else tuple((f"{dropout_key}/{s.key}", len(s)) for s in samples)
        segments = Segments([len(sample) for sample in samples], device.fused_attention, caches)
        return MicroBatch(samples, segments, calls, keys, hidden)

    def _block(self, index: int, batch: MicroBatch, hidden: Tensor) -> Tensor:
        self.model.dropout_keys.examples = batch.dropout_keys
        self.model.dropout_keys.base = bool(batch.segments.caches and batch.segments.caches[0].base)
        call = batch.calls[index]
        output: Tensor = self.model.blocks[index](hidden, *call.args, **call.kwargs, segments=batch.segments)
        return output

    def _block_with_graph(self, index: int, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.detach().requires_grad_(index > self.model.first_adapted)
        with torch.enable_grad():
            return hidden, self._block(index, batch, hidden)

    def _forward(self, batches: list[MicroBatch], stash: MemoryStash | FileStash | None = None) -> None:
        """With a stash, also leave behind what the backward pass will need."""
        model = self.model
        first_kept = len(model.blocks) - model.layout.kept
        for index in range(len(model.blocks)):
            returning = index >= model.first_adapted
            with model.window.hold(index):
                for batch in batches:
                    self.on_block(index, False)
                    if stash and returning and index >= first_kept:
                        batch.graphs.append(self._block_with_graph(index, batch, batch.flow))
                        batch.flow = batch.graphs[-1][1].detach()
                        continue
                    if stash and returning:
                        stash.push(batch.flow)
                    batch.flow = self._block(index, batch, batch.flow)

    def _backward(self, index: int, batch: MicroBatch, stash: MemoryStash | FileStash) -> None:
        self.on_block(index, True)
        hidden, output = batch.graphs.pop() if batch.graphs else self._block_with_graph(index, batch, stash.pop())
        torch.autograd.backward(output, batch.flow)
        if hidden.grad is not None:
            batch.flow = hidden.grad

    def _loss(self, batches: list[MicroBatch], weight: float | None) -> float:
        """The summed loss. Given a weight, also turn each batch's flow into that multiple of its gradient."""
        harness = self.model.harness
        places, targets = zip(*(batch.supervised() for batch in batches), strict=True)
        states = torch.cat([harness.leave(batch.flow)[0, at] for batch, at in zip(batches, places, strict=True)])
        loss, gradient = self.model.head.loss(states, torch.cat(targets), with_gradient=weight is not None)
        if weight is not None and gradient is not None:
            shares = gradient.mul_(weight).split([len(at) for at in places])
            for batch, at, share in zip(batches, places, shares, strict=True):
                hidden = batch.flow.detach().requires_grad_()
                with torch.enable_grad():
                    normed = harness.leave(hidden)[0, at]
                (batch.flow,) = torch.autograd.grad(normed, hidden, share.to(normed.dtype))
        return float(loss)
