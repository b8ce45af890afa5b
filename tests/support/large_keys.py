"""Attention whose keys are as large as those of Qwen2 and Qwen2.5, against the same in fp64.

Those models add a bias of up to about 170 to some channels of every key, and large ones to the queries. That shifts all
of a query's scores by thousands, which the softmax ignores, unless the scores were rounded to 16 bits first.
"""

from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from trickletune.engine.generation.cached_attention import CachedAttention
from trickletune.engine.generation.kv_cache import Feed, KeyValueCache
from trickletune.engine.hardware.probes import TORCH_DTYPES
from trickletune.engine.streaming.attention import Segments, segment_attention
from trickletune.engine.streaming.context import NO_ADAPTER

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
    """Return the worst relative error of attention through a cache: for a prompt, its continuation and one token."""
    inputs, layer, errors = _inputs(dtype), torch.nn.Identity(), []
    cache = KeyValueCache(SimpleNamespace(device=device, config=None), 1, TOKENS)
    for start, end in ((0, TOKENS - 4), (TOKENS - 4, TOKENS - 1), (TOKENS - 1, TOKENS)):
        feed = Feed(row=0, start=start, ids=[0] * (end - start), length=end, context=NO_ADAPTER)
        segments = Segments([(0, [end - start])], device.attention, CachedAttention(cache, [feed], device))
        new = [tensor[:, :, start:end].to(device.torch) for tensor in inputs]
        output, _ = segment_attention(layer, *new, None, segments=segments)
        errors.append(_error(output, _exact(*(tensor.double() for tensor in inputs))[:, start:end]))
    return max(errors)
