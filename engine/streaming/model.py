"""A transformers model whose matrices stay on disk.

The model's own class is built on the meta device. Its small tensors are loaded, and the `forward` of each linear layer,
embedding table and group of experts is replaced by one that gets its weights from the window.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from trickletune.engine.hardware.probes import TORCH_DTYPES
from trickletune.engine.planning.adapters import PER_LAYER_PROJECTION
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.workload import Sizes
from trickletune.engine.streaming import attention
from trickletune.engine.streaming.adapter import Adapter, AdapterSpec
from trickletune.engine.streaming.block_analysis import BlockAnalysis, analyse_block
from trickletune.engine.streaming.context import NO_ADAPTER, ActiveContext, ForwardContext
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.embeddings import Lora, RowLookup, TrainedRows, placeholder
from trickletune.engine.streaming.experts import Expert, StreamedExperts
from trickletune.engine.streaming.fused_norm import fuse_norms, unfuse_norms
from trickletune.engine.streaming.fused_rotary import fuse_rotary
from trickletune.engine.streaming.head import TiledHead, find_transform
from trickletune.engine.streaming.linear import StreamedLinear
from trickletune.engine.streaming.loaders import packed_bytes
from trickletune.engine.streaming.master_weights import MasterSpec, MasterWeights
from trickletune.engine.streaming.matmul import DequantisingMatmul
from trickletune.engine.streaming.model_forward import ModelForward
from trickletune.engine.streaming.recurrent import BySegment, recurrent_layers
from trickletune.engine.streaming.window import Window, spread
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.int8_copy import Int8Copy
from trickletune.engine.weights.matrices import Matrix, tile_rows
from trickletune.engine.weights.meta_model import MatrixLocation, MetaModel, Unsupported, experts_in, linears_in
from trickletune.engine.weights.source import ModelSource
from trickletune.engine.weights.store import read_tuned

_MOST_UNSTREAMED_WEIGHTS = 2**22  # in any one tensor of a block

Trainable = AdapterSpec | MasterSpec | None
"""What a model trains: an adapter, some of its base weights, or nothing."""

_Unit = list[tuple[StreamedLinear, MatrixLocation]]
"""The linear layers that the window loads together."""


class StreamedModel:
    """The model's blocks, head and trainable parameters. A `Backbone` runs passes through it."""

    def __init__(self, source: Path | ModelSource, layout: Layout, device: Device, trainable: Trainable) -> None:
        self.layout, self.device, self.dtype = layout, device, TORCH_DTYPES[layout.dtype]
        self.meta_model = meta_model = MetaModel(source, self.dtype, attention.register())
        if isinstance(trainable, MasterSpec) and trainable.saved:
            meta_model.overlay(read_tuned(trainable.saved))
        self.config = meta_model.model.config.get_text_config()
        self.blocks = meta_model.blocks
        self.forward = ModelForward(meta_model)
        self.active = ActiveContext()
        self.window, self._expert_window = Window(device), Window(device, many_units=True)
        self.matmul = DequantisingMatmul(self._fetch, layout, device)
        self.is_recurrent = any(recurrent_layers(self.blocks))
        for layer in recurrent_layers(self.blocks):
            layer.forward = BySegment(layer)

        linears = [dict(linears_in(block, meta_model.names[block])) for block in self.blocks]
        self._embeddings: list[nn.Module] = []
        self._projections = [layer for layer, name in meta_model.names.items() if name.endswith(PER_LAYER_PROJECTION)]
        for layer in self._projections:
            layer.register_forward_hook(self._add_outer_lora)
        self._master_rows: dict[nn.Module, TrainedRows | None] = {}
        small = self._load_small_tensors({linear for block in linears for linear in block.values()})
        if device.traits.has_strided_products:  # elsewhere, writing into half of each head is not to be trusted either
            fuse_rotary(self.blocks)
        two_tokens = torch.arange(2, device=device.torch)
        probe = self.forward.block_inputs(two_tokens, two_tokens)
        analyses = [
            analyse_block(block, layers.values(), probe.hidden, call)
            for block, layers, call in zip(self.blocks, linears, probe.calls, strict=True)
        ]

        self.adapter = Adapter(meta_model, trainable, device.torch) if isinstance(trainable, AdapterSpec) else None
        self.master = MasterWeights(meta_model, small, device.torch)
        self.int8: Int8Copy | None = None
        """The copy from which frozen matrices are streamed, or None if their products are in floating point."""
        self._block_units = list(map(self._stream_linears, linears, analyses))
        self._expert_units: list[_Unit] = []
        self._experts_of_block = list(map(self._stream_experts, self.blocks, analyses))
        self.head = TiledHead(
            pieces=[],
            units=range(0),
            stored=meta_model.matrix(meta_model.locate(meta_model.head))[0],
            bias=_bias(meta_model.head),
            transform=find_transform(self.forward, meta_model.model.config, torch.ones_like(probe.hidden[:, :1])),
            window=self.window,
            matmul=self.matmul,
            trained_rows=lambda context: self._trained_rows(meta_model.head, context),
            lora=lambda context: self._outer_lora(meta_model.head, context),
            buckets=device.traits.buckets,
        )
        self.train_base_weights(trainable if isinstance(trainable, MasterSpec) else MasterSpec())

    def train_base_weights(self, spec: MasterSpec) -> None:
        """Train these base weights from now on. Those that were being trained go back to their stored values."""
        self.master.release()
        self._point_at_weights()
        self.device.release_freed()
        self.trained_blocks = range(len(self.blocks)) if spec.everything else spec.blocks
        unfuse_norms(self.blocks)
        if not self.trained_blocks:
            fuse_norms(self.blocks)
        else:
            modules = [self.blocks[index] for index in self.trained_blocks]
            if spec.everything:
                modules = [self.meta_model.model.get_decoder(), self.meta_model.head]
            self.master.load(self.master.names_in(*modules), spec.seed)
            self._point_at_weights()
        self._find_end_of_backward_pass()
        self.arrange(self.layout)

    def train_adapter(self, adapter: Adapter) -> None:
        """Train this adapter from now on, which was made elsewhere and changes only the blocks' linear layers."""
        self.adapter = adapter
        self._find_end_of_backward_pass()

    def _find_end_of_backward_pass(self) -> None:
        self.trains_embeddings = any(
            self._trained_rows(layer, self.context()) or self._outer_lora(layer, self.context())
            for layer in (*self._embeddings, *self._projections)
        )
        trained = [*self.trained_blocks, *self._adapted_blocks()]
        self.first_trained = 0 if self.trains_embeddings else min(trained, default=len(self.blocks))
        """The block at which the backward pass ends."""

    def use_int8(self, copy: Int8Copy | None) -> None:
        """Multiply by this copy of the frozen matrices from the next pass on, or with None by the stored ones."""
        if copy is not self.int8:
            self.int8 = copy
            self._point_at_weights()
            self.arrange(self.layout)

    def arrange(self, layout: Layout) -> None:
        """Spend memory as this layout says from the next pass on. The number format and the tile size cannot change."""
        self.layout = layout
        blocks = spread(layout.resident, len(self.blocks))
        head = set(self.head.units) if layout.head_resident else set()
        experts = {unit for index in blocks for unit in self._experts_of_block[index]}
        # The experts' window shrinks first and grows last, so that the two windows are never both at their larger size.
        if self._expert_units:
            self._expert_window.arrange(experts & self._expert_window.resident.keys(), layout.prefetch, layout.direct)
        self.window.arrange(blocks | head, layout.prefetch, layout.direct)
        if experts:
            self._expert_window.arrange(experts, layout.prefetch, layout.direct)

    def replace_resident_matrices(self, convert: Callable[[list[Matrix]], list[Matrix]]) -> None:
        """Give the resident linear layers, and a resident head, other matrices of the same values, between passes."""
        linears = [linear for index in self.resident_blocks for linear, _ in self._block_units[index]]
        linears = [linear for linear in linears if not linear.transposed]
        self.window.arrange((), self.layout.prefetch, direct=False)  # so that no weight is in memory twice
        for linear, matrix in zip(linears, convert([linear.matrix for linear in linears]), strict=True):
            linear.matrix = matrix
        if self.layout.head_resident:
            self.head = replace(self.head, pieces=convert(list(self.head.pieces)))
        self._assign_units()
        self.arrange(self.layout)

    def context(self, dropout_key: str | None = None) -> ForwardContext:
        """Return the context for the model as it is being trained, with its adapter if it has one."""
        return ForwardContext(adapter=self.adapter, dropout_key=dropout_key)

    def variant(self, base: bool, strength: float) -> ForwardContext:
        """Return the context for a reply: without the adapter for the `base` model, and else at that strength."""
        return NO_ADAPTER if base else ForwardContext(adapter=self.adapter, strength=strength)

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that are being trained, under the names that they are saved with."""
        return self.adapter.parameters if self.adapter else self.master.parameters

    @property
    def waited_s(self) -> float:
        """How long computation has waited for weights so far."""
        return self.window.waited_s + self._expert_window.waited_s

    @property
    def resident_blocks(self) -> list[int]:
        return sorted(unit for unit in self.window.resident if unit < len(self.blocks))

    def uses_long_rope(self, length: int) -> bool:
        """Return whether a sequence of this length gets LongRoPE's second set of frequencies, as in Phi-3.

        transformers picks the set from the longest position in a call, so the two kinds never share a micro-batch.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope.get("rope_type") == "longrope" and length > rope["original_max_position_embeddings"]

    def _adapted_blocks(self) -> list[int]:
        if not (adapter := self.adapter):
            return []
        units = enumerate(self._block_units)
        return [index for index, unit in units if any(adapter.lora(linear.name) for linear, _ in unit)]

    def _adapts_head(self) -> bool:
        head, context = self.meta_model.head, self.context()
        return bool(self._trained_rows(head, context) or self._outer_lora(head, context))

    def _trained_rows(self, table: nn.Module, context: ForwardContext) -> TrainedRows | None:
        """Return the rows that replace stored ones in an embedding table or the head."""
        return context.adapter.rows.get(table) if context.adapter else self._master_rows.get(table)

    def _outer_lora(self, layer: nn.Module, context: ForwardContext) -> Lora | None:
        """Return the low-rank change to a layer outside the blocks, which only a continued adapter can have."""
        lora = context.adapter.lora(self.meta_model.names[layer]) if context.adapter else None
        return lora._replace(scale=lora.scale * context.strength) if lora else None

    def _add_outer_lora(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Add the adapter's change to the output of a linear layer that runs before the blocks."""
        if (lora := self._outer_lora(layer, self.active.value.forward)) is None:
            return output
        return output + inputs[0] @ lora.a.to(output.dtype).T * lora.scale @ lora.b.to(output.dtype).T

    def _fetch(self, span: Span) -> Tensor:
        return (self._expert_window if self._expert_window.holds(span) else self.window).fetch(span)

    def _load_small_tensors(self, linears: set[nn.Module]) -> dict[str, nn.Parameter]:
        """Load the norms, biases and buffers, and return the parameters among them. Large tensors get placeholders."""
        meta_model, device, small = self.meta_model, self.device.torch, {}
        persistent, experts = meta_model.model.state_dict().keys(), set(experts_in(self.blocks))
        for module in {*meta_model.model.get_decoder().modules(), meta_model.head}:
            streamed = module in linears or module is meta_model.head or isinstance(module, nn.Embedding)
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                name, shape = f"{meta_model.names[module]}.{leaf}", tuple(parameter.shape)
                if module in experts or (streamed and leaf == "weight"):
                    setattr(module, leaf, placeholder(shape))
                elif parameter.numel() > _MOST_UNSTREAMED_WEIGHTS and name.startswith(f"{meta_model.blocks_name}."):
                    raise Unsupported(meta_model.model_type, f"{name} is large, and not part of a plain linear layer")
                else:
                    value = meta_model.read(name, shape).to(device, self.dtype)
                    small[name] = nn.Parameter(value, requires_grad=False)
                    setattr(module, leaf, small[name])
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                name = f"{meta_model.names[module]}.{leaf}"
                if name in persistent and name in meta_model.spans:
                    buffer = meta_model.read(name, tuple(buffer.shape)).to(buffer.dtype)
                setattr(module, leaf, buffer.to(device))
            if isinstance(module, nn.Embedding):
                self._stream_embedding(module)
        # Text never runs the other parts, but some classes take the model's device from their first parameter.
        for name, parameter in list(meta_model.model.named_parameters()):
            if parameter.is_meta:
                owner, _, leaf = name.rpartition(".")
                setattr(meta_model.model.get_submodule(owner), leaf, placeholder(parameter.shape, device))
        return small

    def _stream_embedding(self, module: nn.Embedding) -> None:
        def trained_rows() -> TrainedRows | None:
            return self._trained_rows(module, self.active.value.forward)

        def lora() -> Lora | None:
            return self._outer_lora(module, self.active.value.forward)

        table, _ = self.meta_model.matrix(self.meta_model.locate(module))
        buckets = self.device.traits.buckets
        RowLookup(module, table, self.dtype, self.device.torch, buckets, trained_rows, lora)  # its hooks keep it alive
        self._embeddings.append(module)

    def _linear(self, name: str, location: MatrixLocation, **options: Any) -> StreamedLinear:
        matrix, transposed = self.meta_model.matrix(location)
        return StreamedLinear(name, matrix, transposed, self.matmul, self.active, **options)

    def _stream_linears(self, linears: dict[str, nn.Module], analysis: BlockAnalysis) -> _Unit:
        """Replace the forward of a block's linear layers, and return them as the block's unit."""
        unit = []
        for name, module in linears.items():
            location = self.meta_model.locate(module)
            linear = self._linear(
                name,
                location,
                bias=_bias(module),
                after_attention=module in analysis.after_attention,
                skip_on_recompute=module is analysis.skip_on_recompute,
            )
            module.forward = linear
            unit.append((linear, location))
        return unit

    def _stream_experts(self, block: nn.Module, analysis: BlockAnalysis) -> range:
        """Replace the forward of a block's experts, and return their units in the experts' window."""
        first = len(self._expert_units)
        for module in experts_in(block):
            experts = []
            for locations in self.meta_model.locate_experts(module):
                gate, up, down = (self._linear(location.name, location) for location in locations)
                down.skip_on_recompute = True
                experts.append(Expert(len(self._expert_units), gate, up, down))
                self._expert_units.append(list(zip((gate, up, down), locations, strict=True)))
            activation, skip = module.get_submodule("act_fn"), module is analysis.skip_on_recompute
            buckets = self.device.traits.buckets
            module.forward = StreamedExperts(experts, activation, self._expert_window, self.active, skip, buckets)
        return range(first, len(self._expert_units))

    def _point_at_weights(self) -> None:
        """Have each layer use its master weight, or else its int8 copy, or else its stored one; tell the windows."""

        def current(location: MatrixLocation, is_head: bool = False) -> Matrix:
            stored, _ = self.meta_model.matrix(location)
            is_changed = is_head and self._adapts_head()
            copied = self.int8.matrix(location, stored, is_head) if self.int8 and not is_changed else None
            return self.master.matrix(location) or copied or stored

        for unit in (*self._block_units, *self._expert_units):
            for linear, location in unit:
                linear.matrix = current(location)
        self._master_rows = {table: self.master.rows(table) for table in (*self._embeddings, self.meta_model.head)}
        head = current(self.meta_model.locate(self.meta_model.head), is_head=True)
        vocabulary, hidden = head.shape
        step = tile_rows(head, self.layout.head_tile_rows(hidden) * hidden)
        pieces = [head.rows(first, first + step) for first in range(0, vocabulary, step)]
        self.head = replace(self.head, pieces=pieces, units=range(len(self.blocks), len(self.blocks) + len(pieces)))
        self._assign_units()

    def _assign_units(self) -> None:
        def spans(unit: _Unit) -> list[Span]:
            return [span for linear, _ in unit for span in linear.matrix.spans]

        self.window.assign([*map(spans, self._block_units), *(piece.spans for piece in self.head.pieces)])
        self._expert_window.assign(list(map(spans, self._expert_units)))


def _bias(linear: nn.Module) -> Tensor | None:
    bias: Tensor | None = getattr(linear, "bias", None)
    return bias


def measure_weights(source: Path | ModelSource, tuned: Path | None = None) -> Sizes:
    """Return the sizes of the weights as they really are stored, which config.json only implies."""
    meta_model = MetaModel(source)
    if tuned:
        meta_model.overlay(read_tuned(tuned))

    def size(locations: Iterable[MatrixLocation]) -> int:
        return sum(packed_bytes(meta_model.matrix(location)[0].spans) for location in locations)

    units = [size(meta_model.locate(linear) for _, linear in linears_in(block, "")) for block in meta_model.blocks]
    experts = [
        [size(locations) for module in experts_in(block) for locations in meta_model.locate_experts(module)]
        for block in meta_model.blocks
    ]
    return Sizes(
        block=max(unit + sum(sizes) for unit, sizes in zip(units, experts, strict=True)),
        unit=max(units),
        expert=max((each for sizes in experts for each in sizes), default=0),
        head=size([meta_model.locate(meta_model.head)]),
    )
