"""A tiny random Qwen3.5 in the layout in which it is published: with a vision tower, under its multimodal class."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.exports import ROWS, backend
from tests.support.tokenizers import make_tokenizer


def save_published_qwen35(folder):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    linear = {
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    sizes = {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    text = sizes | heads | linear | {"layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.1}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer("smollm2", backend("smollm")).save_pretrained(folder)
    return folder
