"""A layer-major pass: each block takes every micro-batch before the next block is loaded.

However many tokens a pass holds, it reads a block's weights twice: once in the forward direction, and once to recompute
the block and go backward through it. This is gradient checkpointing (Chen et al. 2016, arXiv:1604.06174) with a
checkpoint at every block, in the loop order of L2L (Pudipeddi et al. 2020, arXiv:2002.05645).

Each block has an autograd graph of its own. Where a later block also uses an earlier one's tensor, the graph is cut by
detaching it, and the `GraphCut` in `cuts` carries its gradient back.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from trickletune.engine.streaming.micro_batch import BlockGraph, MicroBatch
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.model_forward import backward_through
from trickletune.engine.streaming.offload import ActivationStack

OnBlock = Callable[[int, bool], None]
"""Called with a block's index, and whether this is the backward direction, before it takes a micro-batch."""


class Pass:
    """One trip of some micro-batches through the blocks, and perhaps back. Call its methods with gradients off."""

    def __init__(
        self,
        model: StreamedModel,
        batches: list[MicroBatch],
        on_block: OnBlock,
        block_inputs: ActivationStack | None = None,
        no_recompute: int = 0,
    ) -> None:
        """For a backward pass, give the stack on which block inputs wait, and how many last blocks keep their graph."""
        self._model, self._batches, self._on_block, self._block_inputs = model, batches, on_block, block_inputs
        self._blocks = range(len(model.blocks))
        self._first_not_recomputed = len(model.blocks) - no_recompute
        self._backward_blocks = self._blocks[model.first_trained :][::-1] if block_inputs else range(0)

    def forward(self) -> None:
        """Leave the last block's output in each micro-batch's `hidden`."""
        window = self._model.window
        with window.prefetching(self._blocks, then=[*self._model.head.units, *self._backward_blocks]):
            for index in self._blocks:
                with window.hold(index):
                    for batch in self._batches:
                        self._on_block(index, False)
                        self._forward_block(index, batch)

    def _forward_block(self, index: int, batch: MicroBatch) -> None:
        if self._block_inputs and index in self._backward_blocks:
            if index >= self._first_not_recomputed:
                batch.graphs.append(self._run_with_graph(index, batch, batch.hidden, recomputing=False))
                batch.hidden = batch.graphs[-1].output.detach()
                return
            self._block_inputs.push(batch.hidden)
        batch.hidden = self._run(index, batch, batch.hidden, recomputing=False).output

    def final_states(self) -> Tensor:
        """Return the head's input at the positions that the loss mask covers, as (positions, hidden)."""
        return torch.cat([self._final_norm(batch, batch.hidden) for batch in self._batches])

    def backward_final_norm(self, gradient: Tensor) -> None:
        """Given the gradient of `final_states`, replace each micro-batch's `hidden` with its gradient."""
        counts = [len(batch.positions) for batch in self._batches]
        for batch, share in zip(self._batches, gradient.split(counts), strict=True):
            hidden = batch.hidden.detach().requires_grad_()
            with torch.enable_grad():
                states = self._final_norm(batch, hidden)
            states.backward(share)
            assert hidden.grad is not None
            batch.hidden = hidden.grad

    def backward(self, after_block: Callable[[int], None]) -> None:
        """Go back through the blocks, adding to the trained parameters' gradients. This ends the pass.

        `after_block` is given each block's index, once the pass has nothing more to add to that block's gradients.
        """
        assert self._block_inputs
        window = self._model.window
        try:
            with window.prefetching(self._backward_blocks):
                for index in self._backward_blocks:
                    with window.hold(index):
                        for batch in reversed(self._batches):  # the stack gives the inputs back in this order
                            self._on_block(index, True)
                            self._backward_block(index, batch, self._block_inputs)
                    after_block(index)
            if self._model.trains_embeddings:
                for batch in self._batches:
                    backward_through(batch.inputs.hidden, batch.hidden, batch.inputs.cuts)
        finally:  # the caller's loss tensor keeps this object alive
            self._batches.clear()
            self._block_inputs.close()

    def _backward_block(self, index: int, batch: MicroBatch, block_inputs: ActivationStack) -> None:
        if batch.graphs:
            graph = batch.graphs.pop()
        else:
            graph = self._run_with_graph(index, batch, block_inputs.pop(), recomputing=True)
        backward_through(graph.output, batch.hidden, graph.cuts)
        if graph.input.grad is not None:
            batch.hidden = graph.input.grad

    def _run_with_graph(self, index: int, batch: MicroBatch, hidden: Tensor, recomputing: bool) -> BlockGraph:
        model = self._model
        # A master matrix is not a leaf of the graph, so only an input that requires grad brings the gradient to it.
        needs_grad = index > model.first_trained or model.trains_embeddings or index in model.trained_blocks
        with torch.enable_grad():
            return self._run(index, batch, hidden.detach().requires_grad_(needs_grad), recomputing)

    def _run(self, index: int, batch: MicroBatch, hidden: Tensor, recomputing: bool) -> BlockGraph:
        needed_rows = batch.needed_rows if index == self._blocks[-1] else None
        with self._model.active.use(replace(batch.context, needed_rows=needed_rows, recomputing=recomputing)):
            return BlockGraph(hidden, *batch.inputs.calls[index].run(self._model.blocks[index], hidden, batch.segments))

    def _final_norm(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        self._model.device.watch_memory()
        return self._model.forward.final_norm(hidden)[0, batch.positions]
