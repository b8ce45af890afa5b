"""Tiny random models of each family, and stock transformers + PEFT as the reference for them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM
from trickletune.engine.data.packing import Sample
from trickletune.engine.generation import forward
from trickletune.engine.generation.kv_cache import Feed, KeyValueCache
from trickletune.engine.objectives.sft import Sft
from trickletune.engine.planning.layout import Layout
from trickletune.engine.settings import Settings
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.reference import saved_gradients
from trickletune.engine.training.replica import Replica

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
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 5}
SHARED_EXPERT = {
    "num_experts_per_tok": 2,
    "num_experts": 5,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
QWEN3_5 = SIZES | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
GEMMA4 = SIZES | {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": 7,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 1,
    "use_double_wide_mlp": True,
    "intermediate_size": 160,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 768,
    "final_logit_softcapping": 2.0,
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
    "mixtral": SIZES | EXPERTS,
    "qwen3_moe": SIZES | EXPERTS | {"moe_intermediate_size": 128, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_5_text": QWEN3_5,
    "gemma4_text": GEMMA4,
    "ministral3": SIZES | {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE},
    "qwen2_moe": SIZES | SHARED_EXPERT,
    "qwen3_5_moe_text": {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | SHARED_EXPERT,
}
FAMILIES = list(CONFIGS)
MIXTURES = ("mixtral", "qwen3_moe", "qwen2_moe", "qwen3_5_moe_text")
ADAPTED = dict.fromkeys(FAMILIES, 21) | dict.fromkeys(["phi3", "gpt2", "mixtral", "qwen3_moe"], 12)
"""How many layers get an adapter."""
ADAPTED |= {"qwen3_5_text": 23, "gemma4_text": 25, "qwen2_moe": 12, "qwen3_5_moe_text": 14}


def save_random_model(folder, family, dtype=torch.float32, shard="1GB", **changes):
    torch.manual_seed(1)
    config = AutoConfig.for_model(family, **(CONFIGS.get(family, SIZES) | changes))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.08 if weight.ndim > 1 else 0.2))
        for name, buffer in model.named_buffers():
            buffer.mul_(0.75 if name.endswith("layer_scalar") else 1)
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
        for parameter in model.parameters.values() if model.adapter else ():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.05)
    return model


def replica(model, objective=None, **options):
    return Replica(Backbone(model, **options), objective or Sft(), RunSpec(settings=Settings(model="m")), None)


def pass_sizes(model, batch):
    """Add the samples' gradient to the model's, and return the size of each pass that it took."""
    worker = replica(model)
    worker.accumulate(batch, "", 1.0)
    return worker.backbone.passes


def evaluate(model, batch):
    """The samples' summed loss."""
    return replica(model).evaluate(batch).values["loss"]


def cached(model, **changes):
    """A sequence for `next_logits` to continue."""
    return SimpleNamespace(context=replace(model.context(), **changes), cache=None, tokens=0)


def next_logits(model, tokens, sequences=None):
    """Feed each sequence its tokens. Sequences that are continued must come together, in the same order each time."""
    sequences = sequences or [cached(model) for _ in tokens]
    cache, feeds = sequences[0].cache or KeyValueCache(model, len(sequences), 128), []
    for row, (ids, sequence) in enumerate(zip(tokens, sequences, strict=True)):
        start, sequence.tokens, sequence.cache = sequence.tokens, sequence.tokens + len(ids), cache
        feeds.append(Feed(row=row, start=start, ids=ids, length=sequence.tokens, context=sequence.context))
    return forward.next_logits(Backbone(model), cache, feeds)


def accumulate(model, batch, dropout_key="", on_block=lambda index, backward: None):
    """Add the gradient of the samples' mean loss to the model's, and return that loss."""
    return replica(model, on_block=on_block).accumulate(batch, dropout_key, 1.0)["loss"]


def gradients(model):
    return {name: parameter.grad.cpu().clone() for name, parameter in model.parameters.items()}


def stock_base(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def stock_with_adapter(model, base, scratch):
    model.adapter.save(scratch / "stock", "base")
    return PeftModel.from_pretrained(base, scratch / "stock", is_trainable=True, torch_device="cpu").eval()


def stock_loss(stock, batch, before=lambda sample: None):
    """The mean loss over all learned tokens, one example at a time."""
    total = 0
    for sample in batch:
        before(sample)
        ids, learned = torch.from_numpy(sample.ids), torch.from_numpy(sample.loss_mask)[1:]
        logits = stock(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits[learned], ids[1:][learned], reduction="sum")
    return total / sum(int(sample.loss_mask[1:].sum()) for sample in batch)


def stock_gradients(stock, batch, before=lambda sample: None):
    loss = stock_loss(stock, batch, before)
    loss.backward()
    return loss.item(), {n.replace(".default", ""): p.grad for n, p in stock.named_parameters() if p.requires_grad}


def worst_error(actual, expected, count):
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    assert len(expected) == count
    assert all(gradient.norm() > 0 for gradient in expected.values())
    errors = [(actual[name] - expected[name]).norm() / expected[name].norm() for name in expected]
    return float(torch.stack(errors).max())


def check_against_stock(model, folder, scratch, count, batch=None, tolerance=1e-4):
    batch = batch or samples()
    loss = accumulate(model, batch)
    expected_loss, expected = stock_gradients(stock_with_adapter(model, stock_base(folder), scratch), batch)
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert worst_error(gradients(model), expected, count) <= tolerance


def check_base_weights_against_stock(model, folder, scratch, trains, batch=None, tolerance=1e-4):
    """`trains` says by a parameter's name whether the stock model unfreezes it."""
    batch, stock = batch or samples(), stock_base(folder)
    for name, weight in stock.named_parameters():
        weight.requires_grad_(trains(name))
    loss, expected_loss = accumulate(model, batch), stock_loss(stock, batch)
    expected_loss.backward()
    for buffer in stock.buffers():
        buffer.zero_()
    expected = {key: value for key, value in saved_gradients(stock, scratch / "gradients").items() if value.any()}
    actual = {key: value for key, value in gradients(model).items() if value.any() or ".experts." not in key}
    assert len(actual) >= len(model.parameters) - 3  # the router may never choose one of the experts
    assert loss == pytest.approx(expected_loss.item(), rel=tolerance / 10)
    assert worst_error(actual, expected, len(actual)) <= tolerance
