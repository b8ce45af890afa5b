"""A transformers model whose matrices stay on disk: the skeleton, wired to the window."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engine.hardware.probes import TORCH_DTYPES
from engine.planning.layout import Layout
from engine.streaming import attention
from engine.streaming.adapter import Adapter, AdapterSpec
from engine.streaming.anatomy import study
from engine.streaming.decoder import Decoder
from engine.streaming.devices import Device
from engine.streaming.harness import Harness
from engine.streaming.head import TiledHead, find_transform
from engine.streaming.linear import DropoutKeys, FrozenLinear, Shortcuts
from engine.streaming.loaders import packed_bytes
from engine.streaming.window import Window, spread
from engine.weights.checkpoint import Span
from engine.weights.mapping import read_rows, read_span
from engine.weights.matrices import tile_rows
from engine.weights.skeleton import Skeleton, Unsupported, linears_in

_MOST_UNSTREAMED_WEIGHTS = 2**22  # in any one tensor


class StreamedModel:
    def __init__(self, folder: Path, layout: Layout, device: Device, adapter: AdapterSpec | None) -> None:
        self.layout, self.device, self.dtype = layout, device, TORCH_DTYPES[layout.dtype]
        skeleton = Skeleton(folder, self.dtype, attention.register())
        self.config = skeleton.model.config.get_text_config()
        self.blocks = skeleton.blocks
        self.harness = Harness(skeleton)
        self.dropout_keys, self.shortcuts = DropoutKeys(), Shortcuts()
        self.dropout = bool(adapter and adapter.dropout)

        linears = [
            dict(linears_in(block, f"{skeleton.blocks_name}.{index}")) for index, block in enumerate(self.blocks)
        ]
        matrices = {linear: skeleton.matrix(linear) for block in linears for linear in block.values()}
        head, _ = skeleton.matrix(skeleton.head)
        step = tile_rows(head, layout.head_tile_rows(head.shape[1]) * head.shape[1])
        pieces = [head.rows(first, first + step) for first in range(0, head.shape[0], step)]

        units = [[span for linear in block.values() for span in matrices[linear][0].spans] for block in linears]
        head_units = range(len(units), len(units) + len(pieces))
        self.window = Window(units + [piece.spans for piece in pieces], device)
        self.decoder = decoder = Decoder(self.window, layout, device)

        self._fill(skeleton, streamed={*matrices, skeleton.head})
        two = torch.arange(2, device=device.torch)
        hidden, calls = self.harness.enter(two, two)
        anatomies = [
            study(block, own.values(), hidden, call)
            for block, own, call in zip(self.blocks, linears, calls, strict=True)
        ]
        self.adapter = Adapter(skeleton, adapter, device.torch) if adapter else None
        self.first_adapted = len(self.blocks)
        """The backward pass ends at this block."""
        for index, (block, anatomy) in enumerate(zip(linears, anatomies, strict=True)):
            for name, linear in block.items():
                lora = self.adapter.lora(name) if self.adapter else None
                skeleton.model.get_submodule(name).forward = FrozenLinear(
                    name,
                    *matrices[linear],
                    _bias(linear),
                    lora,
                    decoder,
                    self.dropout_keys,
                    self.shortcuts,
                    after_attention=linear in anatomy.after_attention,
                    dispensable=linear is anatomy.dispensable,
                )
                if lora:
                    self.first_adapted = min(self.first_adapted, index)

        one_token = torch.ones(1, 1, self.config.hidden_size, dtype=self.dtype, device=device.torch)
        transform = find_transform(self.harness, skeleton.model.config, one_token)
        self.head = TiledHead(pieces, head_units, _bias(skeleton.head), transform, self.window, decoder)
        self.arrange(layout)

    def arrange(self, layout: Layout) -> None:
        """Spend memory differently from the next pass on. The number format and the tiles' size stay as they were."""
        self.layout = layout
        resident = spread(layout.resident, len(self.blocks)) | set(self.head.units if layout.head_resident else ())
        self.window.arrange(resident, layout.ahead, layout.direct)

    def _fill(self, skeleton: Skeleton, streamed: set[nn.Module]) -> None:
        """Load the small tensors, and leave placeholders for the large ones."""
        persistent = skeleton.model.state_dict().keys()
        for module in {*skeleton.model.get_decoder().modules(), skeleton.head}:
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                name = f"{skeleton.names[module]}.{leaf}"
                if leaf == "weight" and (module in streamed or isinstance(module, nn.Embedding)):
                    # One NaN, stretched: PEFT sees a CPU weight of the right shape, and any real use of it shows.
                    value = torch.full((), torch.nan).expand(parameter.shape)
                    if isinstance(module, nn.Embedding):
                        self._look_up_rows(module, skeleton.span(name, tuple(parameter.shape)))
                elif parameter.numel() > _MOST_UNSTREAMED_WEIGHTS:
                    raise Unsupported(skeleton.model_type, f"{name} is large, and not part of a plain linear layer")
                else:
                    value = read_span(skeleton.span(name, tuple(parameter.shape))).to(self.device.torch, self.dtype)
                setattr(module, leaf, nn.Parameter(value, requires_grad=False))
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                name = f"{skeleton.names[module]}.{leaf}"
                if name in persistent and name in skeleton.spans:
                    buffer = read_span(skeleton.span(name, tuple(buffer.shape))).to(buffer.dtype)
                setattr(module, leaf, buffer.to(self.device.torch))

    def _look_up_rows(self, embedding: nn.Embedding, table: Span) -> None:
        """Give the module just the rows that a call needs, so that its own forward, with any scaling, still runs."""
        embedding.padding_idx = None  # matters only to the table's own gradient

        def before(module: nn.Embedding, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            rows, places = args[0].cpu().unique(return_inverse=True)
            if int(rows[-1]) >= table.shape[0]:
                raise IndexError(f"Row {int(rows[-1])} is outside an embedding table of {table.shape[0]} rows.")
            values = read_rows(table, rows.tolist()).to(self.device.torch, self.dtype)
            module.weight = nn.Parameter(values, requires_grad=False)
            return (places.to(self.device.torch), *args[1:])

        def after(module: nn.Embedding, args: Any, output: Any) -> None:
            module.weight = nn.Parameter(torch.full((), torch.nan).expand(table.shape), requires_grad=False)

        embedding.register_forward_pre_hook(before)
        embedding.register_forward_hook(after)

    @property
    def resident_blocks(self) -> list[int]:
        return sorted(unit for unit in self.window.resident if unit < len(self.blocks))

    @property
    def long_from(self) -> int | None:
        """Longrope switches frequencies for a whole call when any example in it is longer than this."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _bias(linear: nn.Module) -> Tensor | None:
    bias: Tensor | None = getattr(linear, "bias", None)
    return bias


def measure_weights(folder: Path) -> tuple[int, int]:
    """Bytes of the largest block and of the head, as they really are stored."""
    skeleton = Skeleton(folder)

    def size(module: nn.Module) -> int:
        return sum(packed_bytes(skeleton.matrix(linear)[0].spans) for _, linear in linears_in(module, ""))

    return max(map(size, skeleton.blocks)), size(skeleton.head)
