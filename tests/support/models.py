"""Tiny random models of each family, and stock transformers + PEFT as the reference for them."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from engine.data.packing import Sample
from engine.planning.layout import Layout
from engine.streaming.adapter import AdapterSpec
from engine.streaming.devices import Device
from engine.streaming.model import StreamedModel
from engine.streaming.passes import Runner

VOCAB = 320
LAYERS = 3
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 320,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA3 = SIZES | MIXED | {"head_dim": 32, "query_pre_attn_scalar": 24}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 8,
    "long_factor": [1.5 + index for index in range(8)],
    "original_max_position_embeddings": 16,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": LAYERS,  # as many as the text half, to be mistaken for it
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
CONFIGS = {
    "llama": SIZES | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "qwen2": SIZES | MIXED | {"use_sliding_window": True},
    "qwen3": SIZES | {"head_dim": 32},
    "mistral": SIZES | {"sliding_window": 7},
    "phi3": SIZES | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "smollm3": SIZES | {"no_rope_layers": [1, 0, 1]},
    "olmo2": SIZES,
    "granite": SIZES
    | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "gemma2": GEMMA3 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gpt2": {"vocab_size": VOCAB, "n_embd": 64, "n_layer": LAYERS, "n_head": 4, "bos_token_id": 2, "eos_token_id": 2},
}
FAMILIES = list(CONFIGS)
LINEARS = dict.fromkeys(FAMILIES, 7) | {"phi3": 4, "gpt2": 4}


def save_random_model(folder, family, dtype=torch.float32, shard="1GB", **changes):
    torch.manual_seed(1)
    config = AutoConfig.for_model(family, **(CONFIGS.get(family, SIZES) | changes))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.08 if weight.ndim > 1 else 0.2))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def samples(shapes=((12, 2), (9, 5), (40, 31), (15, 14), (23, 1))):
    """(length, learned tokens at the end) for each. Some lie on each side of longrope's switch."""
    random = np.random.default_rng(3)
    return [
        Sample(random.integers(VOCAB, size=length), np.arange(length) >= length - learned, key)
        for key, (length, learned) in enumerate(shapes)
    ]


def streamed(folder, device=None, spec=None, **layout):
    """The engine's model, with non-zero B matrices that are the same every time."""
    layout = Layout(**{"micro_tokens": 40, "tile_weights": 4096} | layout)
    model = StreamedModel(folder, layout, device or Device(), spec or AdapterSpec(rank=4, alpha=8))
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in model.adapter.parameters.values():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.05)
    return model


def gradients(model):
    return {name: parameter.grad.cpu().clone() for name, parameter in model.adapter.parameters.items()}


def stock_base(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def stock_twin(model, base, scratch):
    model.adapter.save(scratch / "twin", "base")
    return PeftModel.from_pretrained(base, scratch / "twin", is_trainable=True, torch_device="cpu").eval()


def stock_loss(twin, batch, before=lambda sample: None):
    """The mean loss over all learned tokens, one example at a time."""
    total = 0
    for sample in batch:
        before(sample)
        ids, learned = torch.from_numpy(sample.ids), torch.from_numpy(sample.learned)[1:]
        logits = twin(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits[learned], ids[1:][learned], reduction="sum")
    return total / sum(int(sample.learned[1:].sum()) for sample in batch)


def stock_gradients(twin, batch, before=lambda sample: None):
    loss = stock_loss(twin, batch, before)
    loss.backward()
    return loss.item(), {n.replace(".default.", "."): p.grad for n, p in twin.named_parameters() if p.requires_grad}


def worst_error(actual, expected, count):
    assert actual.keys() == expected.keys()
    assert len(expected) == count
    assert all(gradient.norm() > 0 for gradient in expected.values())
    errors = [(actual[name] - expected[name]).norm() / expected[name].norm() for name in expected]
    return float(torch.stack(errors).max())


def check_against_stock(model, folder, scratch, count, batch=None, tolerance=1e-4):
    batch = batch or samples()
    loss = Runner(model).accumulate(batch)
    expected_loss, expected = stock_gradients(stock_twin(model, stock_base(folder), scratch), batch)
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert worst_error(gradients(model), expected, count) <= tolerance
