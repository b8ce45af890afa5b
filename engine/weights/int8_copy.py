"""Converts a model's frozen matrices, once, into the working copy that a run in int8 streams."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from trickletune.engine.cache import cache_lock
from trickletune.engine.files import delete_folder, file_digests, require_space, write_json
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.weights.checkpoint import Span, read_header
from trickletune.engine.weights.int8 import Int8Matrix, quantise_tile
from trickletune.engine.weights.int8_format import rows_per_tile, stored_bytes
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.matrices import Matrix
from trickletune.engine.weights.meta_model import MatrixLocation, MetaModel, experts_in, linears_in
from trickletune.engine.weights.source import ModelSource
from trickletune.engine.weights.writer import TensorWriter

_FILE, _SMOOTHING_FILE = "int8.safetensors", "smoothing.safetensors"
_CHECKSUMS_FILE = "checksums.json"
_HEAD_CENTRE = "centre of the head"
_ROWS_FOR_CENTRE = 256


@dataclass(frozen=True, eq=False)
class Int8Copy:
    """The converted matrices of a model's blocks and of its head. Everything else stays in the model's own files."""

    spans: Mapping[str, Span]
    smoothing: Mapping[str, Tensor]
    """The factors of `streaming.smoothing` that the copy was made with, on the device."""
    head_centre: Tensor
    exact: frozenset[str] = frozenset()
    """The layers, by `layer_name`, that use the model's own weights although the copy has them."""

    def matrix(self, location: MatrixLocation, stored: Matrix, is_head: bool) -> Int8Matrix | None:
        """Return the copy of a stored matrix, or None if its layer computes in floating point."""
        name = layer_name(location)
        if name not in self.spans or name in self.exact:
            return None
        centre = self.head_centre if is_head else None
        return Int8Matrix(
            name,
            stored.shape,
            self.spans[name],
            rows_per_tile(stored.shape[1], is_head),
            self.smoothing.get(name),
            centre,
        )


def layer_name(location: MatrixLocation) -> str:
    """Return a name for a matrix. Experts that share a tensor are told apart by their first row."""
    name = location.name.removesuffix(".weight")
    return name if location.first_row is None else f"{name}.{location.first_row}"


def open_copy(folder: Path, device: torch.device) -> Int8Copy:
    """Return the copy that `convert` has written. Equal smoothing factors become one tensor."""
    distinct: dict[bytes, Tensor] = {}
    smoothing = {}
    for name, span in read_header(folder / _SMOOTHING_FILE).items():
        factors = read_span(span)
        smoothing[name] = distinct.setdefault(factors.view(torch.uint8).numpy().tobytes(), factors.to(device))
    spans = read_header(folder / _FILE)
    centre = read_span(spans.pop(_HEAD_CENTRE)).to(device)
    return Int8Copy(spans, smoothing, centre)


def convert(
    source: ModelSource, folder: Path, smoothing: dict[str, Tensor], on_progress: Progress = no_progress
) -> None:
    """Write the copy into an empty folder, holding one tile in memory at a time."""
    meta_model = MetaModel(source)
    head = meta_model.locate(meta_model.head)
    # A router stays exact, since a small error there would choose another expert.
    locations = [
        meta_model.locate(linear) for name, linear in linears_in(meta_model.blocks, "") if "router" not in name
    ]
    for experts in experts_in(meta_model.blocks):
        locations += [location for three in meta_model.locate_experts(experts) for location in three]
    matrices = {location: meta_model.matrix(location)[0] for location in (*locations, head)}
    steps = {location: rows_per_tile(matrix.shape[1], location == head) for location, matrix in matrices.items()}
    sizes = {
        location: stored_bytes(each.shape[0], each.shape[1], steps[location]) for location, each in matrices.items()
    }
    total, done = sum(sizes.values()), 0
    require_space(folder, total, "The int8 copy of the model")

    vocabulary = range(matrices[head].shape[0])
    centre = matrices[head].gather(vocabulary[:: 1 + len(vocabulary) // _ROWS_FOR_CENTRE]).float().mean(0)

    def tiles(location: MatrixLocation) -> Iterator[Tensor]:
        nonlocal done
        matrix, step, factors = matrices[location], steps[location], smoothing.get(layer_name(location))
        rows = range(matrix.shape[0])
        for first in rows[::step]:
            on_progress(done, total)
            yield (
                raw := quantise_tile(matrix, rows[first : first + step], factors, centre if location == head else None)
            )
            done += len(raw)
            del raw

    with (folder / _FILE).open("wb") as file:
        writer = TensorWriter(file, len(matrices) + 1)
        writer.add(_HEAD_CENTRE, centre)
        for location, size in sizes.items():
            writer.add_pieces(layer_name(location), torch.uint8, (size,), tiles(location))
        writer.finish()
    save_file(smoothing, folder / _SMOOTHING_FILE)
    write_json(folder / _CHECKSUMS_FILE, _checksums(folder, no_progress))


def discard_if_damaged(folder: Path, on_progress: Progress = no_progress) -> None:
    """Delete a copy in which any byte has changed, so that it is made again. Nothing else would notice the damage."""
    with cache_lock(folder):
        try:
            is_intact = json.loads((folder / _CHECKSUMS_FILE).read_bytes()) == _checksums(folder, on_progress)
        except (FileNotFoundError, ValueError):
            is_intact = False
        if not is_intact:
            delete_folder(folder)


def _checksums(folder: Path, on_progress: Progress) -> dict[str, str]:
    return file_digests({name: folder / name for name in (_FILE, _SMOOTHING_FILE)}, on_progress)
