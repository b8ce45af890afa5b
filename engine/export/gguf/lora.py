"""Writes a run's adapter in llama.cpp's format (src/llama-adapter.cpp), to go on top of a GGUF of its base model.

Each changed matrix W has two tensors, `W.lora_a` and `W.lora_b`, and llama.cpp adds alpha / rank * B @ A to it. The
file has one alpha, so whatever else scales a change (rsLoRA, an alpha for each layer) is folded into B.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gguf import GGMLQuantizationType as Kind
from torch import Tensor
from trickletune.engine.export.gguf.architecture import Architecture, Converted
from trickletune.engine.export.gguf.file import Computed, GgufFile
from trickletune.engine.export.gguf.recipes import Prompts
from trickletune.engine.export.meter import Meter
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.request import Findings, NoAdapter
from trickletune.engine.export.tuned import Piece, TunedModel
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.planning.adapters import describe_adapter
from trickletune.engine.weights.gguf.source import GgufSource

_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"
_NEVER_ADAPTED = ("per_layer_token_embd.weight", "per_layer_model_proj.weight")
"""llama.cpp would load an adapter's change to these, and then not apply it."""


def is_changed(tensor: Converted) -> bool:
    return any(weight.change for weight in tensor.weights)


def adapter_obstacle(model: TunedModel, tensors: dict[str, Converted]) -> str | None:
    """Return why llama.cpp could not apply what the run has learned as an adapter, or None if it could."""
    source = model.original.source
    is_tied = _HEAD not in source.header().tensors if isinstance(source, GgufSource) else bool(model.original.tied)
    for name in (name for name, tensor in tensors.items() if is_changed(tensor)):
        if name in (_EMBEDDINGS, _HEAD) and is_tied:
            # Both uses find the same pair by its name, and they need it in different shapes.
            return "the run trained rows of the embeddings, which this model also uses as its output layer"
        if name in _NEVER_ADAPTED or tensors[name].low_rank() is None:
            return f"the run changed {name}"
    return None


def _pair(name: str, tensor: Converted, alpha: float) -> tuple[Tensor, Tensor]:
    """Return `lora_a` and `lora_b` as llama.cpp wants them."""
    factors = tensor.low_rank()
    assert factors, "adapter_obstacle rules that out"
    a, b = factors  # (rank, in) and (out, rank)
    b = b * (len(a) / alpha)
    # An embedding is looked up, so `lora_a` has a row for each token, and `lora_b` is (hidden, rank).
    return (b, a.T) if name == _EMBEDDINGS else (a, b)


def _one_of_pair(name: str, tensor: Converted, alpha: float, index: int) -> Iterator[Piece]:
    yield Piece(_pair(name, tensor, alpha)[index].float().contiguous())


def write_lora(
    model: TunedModel, architecture: Architecture, prompter: Prompter, origin: Origin, path: Path, meter: Meter
) -> Findings:
    """Write the adapter in F32, a matrix at a time, and read it back. A Modelfile goes beside it."""
    converted, alpha = architecture.tensors(model), describe_adapter(origin.tuned_weights).alpha or 1
    if obstacle := adapter_obstacle(model, converted):
        raise NoAdapter(f"{obstacle}, and llama.cpp cannot apply that as an adapter")
    tensors = {
        f"{name}.lora_{'ab'[index]}": Computed(
            tuple(factor.shape), Kind.F32, partial(_one_of_pair, name, tensor, alpha, index)
        )
        for name, tensor in converted.items()
        if is_changed(tensor)
        for index, factor in enumerate(_pair(name, tensor, alpha))
    }
    metadata = {
        "general.type": "adapter",
        "general.name": path.stem,
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    file = GgufFile(architecture.name, metadata, tensors, {})
    meter.begin_writing(path.parent, file.nbytes)
    file.write(path, meter)
    file.read_back(path, meter)
    source = model.original.source
    prompts = Prompts(prompter, base := source if isinstance(source, GgufSource) else None, origin.needs)
    return Findings(
        [f"It holds the run's change to {len(tensors) // 2:,} matrices, in 32 bits with nothing lost."],
        list(_notes(origin, prompter, prompts, base)),
        prompts.write_modelfile(path, is_adapter=True, architecture=architecture),
    )


def _notes(origin: Origin, prompter: Prompter, prompts: Prompts, base: GgufSource | None) -> Iterator[str]:
    if base and not origin.is_as_trained:
        yield f"It goes on top of {origin.base_name}, the very weights that it was trained on."
    elif base:
        yield f"On top of {origin.base_name}, the very weights that it was trained on, it keeps all of the run's gain."
    else:
        yield (
            f"It goes on top of a GGUF of {origin.base_name}. Name that after FROM in the Modelfile. The run was not "
            "trained on that file, so the more it is quantised, the less of the run's gain is left."
        )
    if base and len(base.files) > 1:
        yield "Ollama cannot run its Modelfile, since the model is split into several files. Add to Ollama merges it."
    if prompter.format.name == "plain":
        yield "It was trained on a plain format, and not on the base model's chat template. The model card shows it."
    elif prompter.system or prompter.tools:
        yield "An adapter holds no prompt, so give llama.cpp the system prompt and any tools that it was trained with."
    if not (prompts.template or prompts.keeps_own):
        yield "Its chat template cannot be written for Ollama, so the Modelfile has none."
