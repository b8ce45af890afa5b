"""Converts a model to NF4 with double quantisation, once, into a folder in transformers' own layout.

bitsandbytes quantises each block of 64 weights on its own, so a matrix can go through it a few rows at a time and
come out bit for bit as if it had gone through whole.
"""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from bitsandbytes import functional as bnb
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from trickletune.engine.cache import build_once
from trickletune.engine.files import require_space, write_json
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.units import MIB
from trickletune.engine.weights.checkpoint import Span
from trickletune.engine.weights.copies import nf4_folder
from trickletune.engine.weights.hub import SMALL_FILES
from trickletune.engine.weights.mapping import DTYPES, read_pieces, read_span
from trickletune.engine.weights.meta_model import MetaModel, experts_in, linears_in
from trickletune.engine.weights.source import FolderSource, ModelSource, Nf4Source, open_source
from trickletune.engine.weights.writer import TensorWriter

BLOCK = 64
NESTED_BLOCK = 256
PIECE_WEIGHTS = 2**19
_BYTES_PER_WEIGHT = 0.52  # with the scales
_COPY_BYTES = 8 * MIB
_TENSORS_PER_MATRIX = 6


def cached_nf4(model: Path | ModelSource, head: bool, on_progress: Progress = no_progress) -> ModelSource:
    """Return the model in 4 bits, converting it the first time. With `head`, the output head is converted too.

    A model that is already in 4 bits is used as it is.
    """
    source = open_source(model)
    if source.config().get("quantization_config"):
        return source
    folder = nf4_folder(source, head)
    return Nf4Source(source, FolderSource(build_once(folder, lambda into: convert(source, into, head, on_progress))))


def convert(source: Path | ModelSource, folder: Path, head: bool, on_progress: Progress = no_progress) -> None:
    """Write the 4-bit model into an empty folder, holding only a piece of one matrix in memory at a time."""
    meta_model = MetaModel(source)
    linears = [module for name, module in linears_in(meta_model.blocks, "") if "router" not in name]
    if head:
        linears.append(meta_model.head)
    experts = [
        location
        for each in experts_in(meta_model.blocks)
        for three in meta_model.locate_experts(each)
        for location in three
    ]
    # Experts that are stored as one tensor stay as they are: in 4 bits it could not be cut between them.
    chosen = {
        location.name: location
        for location in (*map(meta_model.locate, linears), *experts)
        if location.first_row is None
    }
    for location in chosen.values():
        meta_model.matrix(location)  # refuses a missing or misshapen weight before any work
    spans = meta_model.spans if head else meta_model.stored  # a quantised head can no longer share the embeddings
    sizes = {
        name: math.prod(span.shape) * _BYTES_PER_WEIGHT if name in chosen else span.nbytes
        for name, span in spans.items()
    }
    require_space(folder, int(sum(sizes.values())), "The 4-bit copy of the model")

    with (folder / "model.safetensors").open("wb") as file:
        writer = TensorWriter(file, len(spans) * _TENSORS_PER_MATRIX)
        done, total = 0.0, sum(sizes.values())
        for name, span in spans.items():
            on_progress(done, total)
            if name in chosen:
                _quantise(writer, name, span, chosen[name].transposed)
            else:
                writer.add_pieces(name, DTYPES[span.dtype], span.shape, read_pieces(span.as_bytes(), _COPY_BYTES))
            done += sizes[name]
        writer.finish()

    for name in SMALL_FILES:
        if (path := meta_model.source.small_files / name).exists():
            shutil.copyfile(path, folder / name)
    write_json(folder / "config.json", _config(meta_model, set(linears)))


def _quantise(writer: TensorWriter, name: str, span: Span, transposed: bool) -> None:
    """Write one matrix, with the companion tensors under the names that bitsandbytes gives them."""
    shape = span.shape[::-1] if transposed else span.shape
    weights = math.prod(shape)
    rows = max(1, PIECE_WEIGHTS // shape[1] // BLOCK) * BLOCK
    # Only GPT-2 is stored transposed, and its largest matrix is 40 MiB.
    pieces = read_span(span).T.split(rows) if transposed else read_pieces(span, rows)
    scales = torch.empty(-(-weights // BLOCK))

    def packed() -> Iterator[Tensor]:
        for piece, into in zip(pieces, scales.split(rows * shape[1] // BLOCK), strict=True):
            yield bnb.quantize_4bit(piece.contiguous(), absmax=into, blocksize=BLOCK, quant_type="nf4")[0]

    writer.add_pieces(name, torch.uint8, ((weights + 1) // 2, 1), packed())
    offset = scales.mean()
    small_scales, nested = bnb.quantize_blockwise(scales.sub_(offset), blocksize=NESTED_BLOCK)
    state = bnb.QuantState(
        small_scales,
        shape=shape,
        code=bnb.get_4bit_type("nf4", device="cpu"),
        blocksize=BLOCK,
        quant_type="nf4",
        dtype=DTYPES[span.dtype],
        offset=offset,
        state2=nested,
    )
    for part, tensor in state.as_dict(packed=True).items():
        if part.startswith("quant_state"):  # JSON: pad it so that the tensors after it stay aligned
            tensor = nn.functional.pad(tensor, (0, -len(tensor) % 8), value=ord(" "))
        writer.add(f"{name}.{part}", tensor)


def _config(meta_model: MetaModel, quantised: set[nn.Module]) -> dict[str, object]:
    config = meta_model.source.config()
    left = [name for name, module in linears_in(meta_model.model, "") if module not in quantised]
    config["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=left
    ).to_dict()
    if meta_model.head in quantised:
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
    return config
