"""Attention whose keys are as large as those of Qwen2 and Qwen2.5, against the same in fp64.

Those models add a bias of up to about 170 to some channels of every key, and large ones to the queries. That shifts all
of a query's scores by thousands, which the softmax ignores, unless the scores were rounded to 16 bits first.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from trickletune.engine.generation.kv_cache import KeyValueCache
from trickletune.engine.hardware.probes import TORCH_DTYPES
from trickletune.engine.streaming.attention import Segments, segment_attention

TOKENS = 40


def _inputs(dtype):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, TOKENS, 64, generator=generator) for heads in (4, 2, 2))
    q[..., :4], k[..., :4] = 40, 170
    return [tensor.to(TORCH_DTYPES[dtype]) for tensor in (q, k, v)]


def _exact(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _error(actual, expected):
    return float((actual.detach().cpu().double() - expected.detach()).norm() / expected.norm().detach())


def attention_error(device, dtype):
    """Return the worst relative error of training's attention, and of its gradient by the keys and the values."""
    inputs = _inputs(dtype)
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    ours = [tensor.to(device.torch).requires_grad_() for tensor in inputs]
    segments = Segments([(0, [TOKENS])], device.attention, buckets=device.traits.buckets)
    outputs = segment_attention(None, *ours, None, segments=segments)[0], _exact(*exact)
    for output in outputs:
        output.square().sum().backward()
    return max(_error(*outputs), *(_error(ours[index].grad, exact[index].grad) for index in (1, 2)))


@torch.no_grad()
def chat_error(device, dtype):
    """Return the relative error of attention for the last few tokens, when the others are in a cache."""
    inputs, cache, layer = _inputs(dtype), KeyValueCache(), torch.nn.Identity()
    for tokens in (slice(0, TOKENS - 4), slice(TOKENS - 4, TOKENS)):
        segments = Segments([(0, [tokens.stop - tokens.start])], device.attention, [cache], device.traits.buckets)
        new = [tensor[:, :, tokens].to(device.torch) for tensor in inputs]
        output, _ = segment_attention(layer, *new, None, segments=segments)
    return _error(output, _exact(*(tensor.double() for tensor in inputs))[:, tokens])
