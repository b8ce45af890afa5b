"""The merged model: the source's own files, with the adapter's change added to its weights."""

import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.export.meter import Meter
from engine.export.request import Findings, misread
from engine.export.rounding import Fidelity, loses_tuning
from engine.export.tuned import TunedModel, Weight
from engine.files import MIB, read_json_object, write_json
from engine.weights.checkpoint import INDEX_FILE, SINGLE_FILE, Span, read_checkpoint
from engine.weights.hub import COMPANION_FILES, SMALL_FILES
from engine.weights.mapping import DTYPES, read_pieces, read_span
from engine.weights.matrices import DenseMatrix
from engine.weights.skeleton import Skeleton
from engine.weights.writer import TensorWriter

SHARD_BYTES = 4 * 10**9  # a FAT32 drive takes no file of 4 GiB
_COPY_BYTES = 4 * MIB
_PATH = re.compile(r"[/\\~]|[A-Za-z]:")


@dataclass(frozen=True)
class _Saved:
    weight: Weight
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.weight.shape) * self.dtype.itemsize

    @property
    def unchanged(self) -> Span | None:
        stored = self.weight.stored
        return stored.span if isinstance(stored, DenseMatrix) and self.weight.lora is None else None

    def pieces(self) -> Iterator[Tensor]:
        if self.unchanged:
            return _bytes_of(self.unchanged)
        return (piece.value.to(self.dtype) for piece in self.weight.pieces())

    def equals(self, span: Span, fidelity: Fidelity) -> bool:
        if (span.shape, DTYPES[span.dtype]) != (self.weight.shape, self.dtype):
            return False
        if self.unchanged:
            return all(map(torch.equal, _bytes_of(span), self.pieces()))
        first, tolerance = 0, 4 * torch.finfo(self.dtype).eps
        return all(
            fidelity.take(piece, read_span(span.rows(first, first := first + len(piece.base))).float(), tolerance)
            for piece in self.weight.pieces()
        )


def _bytes_of(span: Span) -> Iterator[Tensor]:
    return read_pieces(span.as_bytes(), _COPY_BYTES)


def write_merged(model: TunedModel, folder: Path, meter: Meter) -> Findings:
    weights = model.by_source_key()
    wider = loses_tuning(weights.values(), lambda weight: weight.dtype)
    tensors = {
        key: _Saved(weight, torch.float32 if wider and weight.lora else weight.dtype) for key, weight in weights.items()
    }
    total = sum(saved.nbytes for saved in tensors.values())
    meter.begin_writing(folder, total)
    shards = _shards(tensors)
    for name, keys in shards.items():
        with (folder / name).open("wb") as file:
            writer = TensorWriter(file, len(keys))
            for key in keys:
                saved = tensors[key]
                writer.add_pieces(key, saved.dtype, saved.weight.shape, saved.pieces())
                meter.advance(saved.nbytes)
            writer.finish()
    if len(shards) > 1:
        where = {key: name for name, keys in shards.items() for key in keys}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": where})
    _copy_small_files(model, folder, wider)

    meter.begin("Reading it back", total)
    findings = Findings(_read_back(model, tensors, folder, meter))
    if wider:
        findings.notes.append("The tuned layers are saved in 32 bits, because 16 would round part of the tuning away.")
    return findings


def _shards(tensors: dict[str, _Saved]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0
    for key, saved in tensors.items():
        if saved.nbytes > room or not groups:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(key)
        room -= saved.nbytes
    for group in groups:  # so that every tensor is aligned
        group.sort(key=lambda key: -tensors[key].dtype.itemsize)
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}


def _copy_small_files(model: TunedModel, folder: Path, wider: bool) -> None:
    """As they are. Saved afresh by transformers, they would be misread by other programs."""
    for name in (*SMALL_FILES, *COMPANION_FILES):
        if (model.source / name).is_file():
            shutil.copyfile(model.source / name, folder / name)
    for path in folder.glob("*config.json"):
        stored = read_json_object(path)
        wanted = _without_paths(_config(model, wider) if path.name == "config.json" else stored)
        if wanted != stored:
            write_json(path, wanted)


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Older versions of transformers noted where they had loaded a model from."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and _PATH.match(str(value)))
    }


def _config(model: TunedModel, wider: bool) -> dict[str, Any]:
    config = read_json_object(model.skeleton.folder / "config.json")  # a 4-bit copy's may have untied the head
    config.pop("quantization_config", None)
    for part in (config, config.get("text_config") or {}) if wider else ():  # or transformers would round on loading
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"} or ["torch_dtype"], "float32")
    return config


def _read_back(model: TunedModel, tensors: dict[str, _Saved], folder: Path, meter: Meter) -> list[str]:
    spans, fidelity = read_checkpoint(folder), Fidelity()
    for key, saved in tensors.items():
        if key not in spans or not saved.equals(spans[key], fidelity):
            raise misread(key)
        meter.advance(saved.nbytes)
    opened = Skeleton(folder)
    if missing := sorted(set(model.names) - opened.spans.keys()):
        raise misread(missing[0])
    return [
        f"All {len(tensors):,} tensors equal the base model plus the adapter, to within rounding.",
        f"The saved weights hold {fidelity.kept:.1%} of the change that training made.",
        f"transformers' {type(opened.model).__name__} finds each of its tensors.",
    ]
