"""Writes models of a real size with random weights, such as the one that the check trains."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from trickletune.engine.files import write_json
from trickletune.engine.weights.checkpoint import SINGLE_FILE
from trickletune.engine.weights.meta_model import build_empty, load_config
from trickletune.engine.weights.source import FolderSource
from trickletune.engine.weights.writer import TensorWriter

_POOL = 2**20
_START, _END = "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# About 180 million weights: enough for the memory limit to keep some on disk, and few enough for an old laptop.
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "vocab_size": 320,
    "bos_token_id": None,
}


def write_trial_model(folder: Path) -> None:
    """Write a small chat model whose tokens are single bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: number for number, text in enumerate([*alphabet, "th"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[("t", "h")]))  # a GGUF needs at least one merge
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([_START, _END])
    write_random_model(folder, _CONFIG | {"eos_token_id": backend.token_to_id(_END)})
    TokenizersBackend(tokenizer_object=backend, eos_token=_END, chat_template=_CHAT_TEMPLATE).save_pretrained(folder)


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    """Write a bf16 model a piece at a time. Each piece is a different stretch of one pool of random numbers."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    model = build_empty(load_config(FolderSource(folder)), torch.bfloat16, "eager")
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    pool = (torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    with (folder / SINGLE_FILE).open("wb") as file:
        writer = TensorWriter(file, len(shapes))
        for name, shape in shapes.items():
            size = math.prod(shape)
            pieces = (pool[random.integers(_POOL) :][: min(_POOL, size - done)] for done in range(0, size, _POOL))
            writer.add_pieces(name, torch.bfloat16, shape, (piece + ("norm" in name) for piece in pieces))
        writer.finish()
