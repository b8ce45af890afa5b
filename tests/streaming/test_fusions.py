"""The fused norm, rotary embedding and gated product. Their gradients are also part of every parity test."""

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereAttention
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm, apply_rotary_pos_emb
from trickletune.engine.hardware import allocation
from trickletune.engine.streaming import cpu_attention, fused_rotary
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.fused_norm import FusedRmsNorm, fuse_norms
from trickletune.engine.streaming.gating import find_gating
from trickletune.engine.streaming.master_weights import MasterSpec

from tests.support.memory import PeakOfNewTensors
from tests.support.models import (
    FAMILIES,
    LAYERS,
    accumulate,
    check_against_stock,
    check_base_weights_against_stock,
    gradients,
    samples,
    streamed,
    worst_error,
)


def fused_norms(model):
    return [module for module in model.blocks.modules() if isinstance(module.forward, FusedRmsNorm)]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_rms_norm_with_a_weight_is_fused(tiny, family, dtype):
    model = streamed(tiny(family), dtype=dtype)
    norms = [each for each in model.blocks.modules() if type(each).__name__.endswith("RMSNorm")]
    assert fused_norms(model) == [norm for norm in norms if hasattr(norm, "weight")]
    assert bool(norms) == (family != "gpt2")


class CentredRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - 0.5 * x.mean(-1, keepdim=True))


class EpsilonOutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class GroupedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.unflatten(-1, (2, -1)), [8], eps=1e-6).flatten(-2)


@pytest.mark.parametrize("kind", [CentredRMSNorm, EpsilonOutsideRMSNorm, GroupedRMSNorm])
def test_a_norm_that_only_has_the_name_keeps_its_own_forward(kind):
    plain, other = norms = nn.ModuleList([LlamaRMSNorm(16), kind(16)])
    fuse_norms(norms)
    assert isinstance(plain.forward, FusedRmsNorm)
    assert not isinstance(other.forward, FusedRmsNorm)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "olmo2"])
def test_fusing_changes_no_bit_in_fp32(tiny, monkeypatch, family):
    accumulate(fused := streamed(tiny(family)), samples())
    for name in ("model.fuse_norms", "model.fuse_rotary", "linear.find_gating"):
        monkeypatch.setattr(f"trickletune.engine.streaming.{name}", lambda _: None)
    accumulate(plain := streamed(tiny(family)), samples())
    assert not fused_norms(plain)
    assert worst_error(gradients(fused), gradients(plain), 14 * LAYERS) == 0


def test_norms_learn_once_base_weights_are_trained(tiny, tmp_path):
    model = streamed(tiny("llama"), spec=MasterSpec())
    assert len(fused_norms(model)) == 2 * LAYERS
    model.train_base_weights(MasterSpec(blocks=range(1, 2)))
    check_base_weights_against_stock(model, tiny("llama"), tmp_path, lambda name: ".layers.1." in name)


def test_the_rotation_is_fused_without_touching_the_class_and_only_where_it_is_the_same(tiny):
    attention = streamed(tiny("llama")).blocks[0].self_attn
    assert attention.forward.__func__.__globals__["apply_rotary_pos_emb"].func is fused_rotary._apply
    assert LlamaAttention.forward.__wrapped__.__globals__["apply_rotary_pos_emb"] is apply_rotary_pos_emb
    assert fused_rotary._fused_forward(CohereAttention) is None  # it pairs neighbouring values


def test_the_fused_rotation_has_the_stock_gradient_for_any_tables():
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(1, heads, 5, 8, generator=generator, requires_grad=True) for heads in (4, 2))
    cos, sin = torch.randn(2, 1, 5, 8, generator=generator)
    results = []
    for rotated in (apply_rotary_pos_emb(q, k, cos, sin), fused_rotary._apply(None, q, k, cos, sin)):
        results.append([*rotated, *torch.autograd.grad(sum(each.sin().sum() for each in rotated), (q, k))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("product", "is_found"),
    [
        (lambda gate, up: nn.functional.silu(gate) * up, True),
        (lambda gate, up: up * nn.functional.gelu(gate, approximate="tanh"), True),
        (lambda gate, up: gate.sigmoid() * up, False),
        (lambda gate, up: nn.functional.silu(gate) * up[:, :1], False),
        (lambda gate, up: (nn.functional.silu(gate) * up).mul_(2), False),
    ],
)
def test_only_a_plain_gated_product_is_found(product, is_found):
    gate, up = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    x = product(gate, up)
    found = find_gating(x)
    assert bool(found) == is_found
    if found:
        assert torch.equal(found.activation.apply(found.gate) * found.up, x)


def test_a_block_saves_neither_its_norms_outputs_nor_its_mlps_activation(tiny):
    hidden, mlp, qkv, tokens = 64, 320, 128, 100
    model, batch = streamed(tiny("llama"), no_recompute=LAYERS, micro_tokens=tokens), samples([(tokens, tokens - 1)])
    backbone, held = Backbone(model), []
    with PeakOfNewTensors() as measured:
        backbone.on_block = lambda index, backward: held.append(sum(measured.live.values()))
        backbone.hidden_states(backbone.share_prefixes(batch, model.context()), model.context())
    per_token = (held[2] - held[1]) / tokens / 4
    needed = 2 * hidden + qkv + hidden + 2 * mlp  # the norms' inputs, attention's inputs and output, the gate and up
    assert needed <= per_token < needed + hidden  # the rest is LoRA's and some statistics


@pytest.mark.parametrize("lengths", [(65, 129), (300, 64), (768, 769)])
def test_attention_in_chunks_has_the_stock_gradient(tiny, tmp_path, lengths):
    folder = tiny("llama", max_position_embeddings=1024)
    batch = samples([(length + 20, length - 3) for length in lengths])
    batch[1].ids[:20] = batch[0].ids[:20]
    assert cpu_attention.is_available()
    check_against_stock(streamed(folder, micro_tokens=2048), folder, tmp_path, 14 * LAYERS, batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tensor_is_aligned_as_torchs_own_and_may_be_changed_in_place(dtype):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.mul(x, 2, out=allocation.empty(x))

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    x = torch.ones(301, 257, dtype=dtype, requires_grad=True)
    y = Doubled.apply(x)
    assert (y.data_ptr() % 64, y.shape, y.dtype, y.is_contiguous()) == (0, x.shape, dtype, True)
    y.mul_(3).sum().backward()
    assert x.grad.unique().tolist() == [6]
