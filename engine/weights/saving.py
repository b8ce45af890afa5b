"""Writes a model's weights as transformers lays them out, a piece at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from trickletune.engine.files import write_json
from trickletune.engine.units import MIB
from trickletune.engine.weights.checkpoint import INDEX_FILE, SINGLE_FILE, Span
from trickletune.engine.weights.mapping import DTYPES, read_pieces
from trickletune.engine.weights.rounding import seeded_generator, stochastic_round
from trickletune.engine.weights.writer import TensorWriter

SHARD_BYTES = 4 * 10**9  # a FAT32 drive takes no file of 4 GiB
PIECE_WEIGHTS = 2**19
_COPY_BYTES = 4 * MIB


@dataclass(frozen=True)
class Pending:
    """A tensor that is yet to be written. Its pieces are made only when they are asked for."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def copied(span: Span) -> Pending:
    """Return a stored tensor, to be written byte for byte."""
    return Pending(DTYPES[span.dtype], span.shape, lambda: read_pieces(span.as_bytes(), _COPY_BYTES))


def stochastically_rounded(pieces: Iterable[Tensor], shape: tuple[int, ...], dtype: torch.dtype, seed: str) -> Pending:
    """Return fp32 values, to be written in another format by stochastic rounding with this seed."""
    generator = seeded_generator(seed)
    return Pending(dtype, shape, lambda: (stochastic_round(piece.cpu(), dtype, generator) for piece in pieces))


def write_file(
    path: Path, tensors: Mapping[str, Pending], on_written: Callable[[int], None] = lambda size: None
) -> None:
    """Write one safetensors file, reporting the size of each tensor when it is done."""
    with path.open("wb") as file:
        writer = TensorWriter(file, len(tensors))
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # so that all are aligned
            writer.add_pieces(key, tensor.dtype, tensor.shape, tensor.pieces())
            on_written(tensor.nbytes)
        writer.finish()


def write_weights(folder: Path, tensors: Mapping[str, Pending], on_written: Callable[[int], None]) -> None:
    """Write a model's tensors in one file, or in shards with their index if they are too large for one."""
    shards: list[dict[str, Pending]] = []
    room = 0
    for key, tensor in tensors.items():
        if tensor.nbytes > room or not shards:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][key] = tensor
        room -= tensor.nbytes
    where: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE_FILE
        write_file(folder / name, shard, on_written)
        where |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": where})
