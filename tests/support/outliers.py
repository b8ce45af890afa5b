"""Models with the large activations that make int8 hard."""

import shutil

from safetensors.torch import load_file, save_file


def with_outlier(folder, into, blocks, gain=1e6):
    """Copy a model, and give one block's MLP, or several whole blocks, a huge input channel that they ignore."""
    tensors = load_file(shutil.copytree(folder, into) / "model.safetensors")
    for block in (f"model.layers.{index}" for index in blocks):
        norms = {"post_attention_layernorm": ("mlp.gate", "mlp.up")}
        if len(blocks) > 1:
            norms["input_layernorm"] = "self_attn.q", "self_attn.k", "self_attn.v"
        for norm, layers in norms.items():
            tensors[f"{block}.{norm}.weight"][5] = gain
            for layer in layers:
                tensors[f"{block}.{layer}_proj.weight"][:, 5] = 0
    save_file(tensors, into / "model.safetensors", {"format": "pt"})
    return into
