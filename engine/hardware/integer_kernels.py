"""Matrix products in 8-bit integers, and the probe that finds which way of computing them a device does exactly.

torch has two ways, and neither suits every device. Without VNNI instructions, `torch._int_mm` is a plain loop that is
thirty times slower than fp32. oneDNN is fast there, but takes unsigned activations, and adds each two
neighbouring products in 16 bits, which silently saturate. The two limits here rule that out. They cost far less
precision than 7 bits on either side would, because two neighbouring weights are seldom both large.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from timeit import timeit

import torch
from torch import Tensor
from trickletune.engine.hardware.devices import traits_of
from trickletune.engine.hardware.kernels import one_thread

LARGEST_ACTIVATION = 100
"""Made unsigned, an activation is at most twice this."""
LARGEST_WEIGHT, LARGEST_WEIGHT_PAIR = 127, (2**15 - 1) // (2 * LARGEST_ACTIVATION)
"""The pairs are the weights at 2i and 2i + 1 along the inner dimension, and the limit is on their sum."""
_CUBLAS_TOKEN_STEP = 32  # cuBLAS refuses 16 tokens or fewer
_PROBE_TOKENS, _PROBE_WIDTH = 64, 384
_PROBE_TURNS = 5
_MOST_SLOWDOWN = 4  # against fp32; a kernel that is slower than this is only a loop that stands in for one


@dataclass(frozen=True)
class IntegerKernel:
    """One way to compute (x @ weight) * scales in fp32, from integer sums that are exact."""

    name: str
    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Takes int8 x of (tokens, inner), an int8 weight of (inner, outer) and fp32 scales of (outer,)."""


def _by_int_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return torch._int_mm(x, weight).float().mul_(scales)


def _by_cublas(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """cuBLAS is fast, and on older GPUs works at all, only if each of the weight's columns is contiguous."""
    padded = torch.cat([x, x.new_zeros(-len(x) % _CUBLAS_TOKEN_STEP, x.shape[1])])
    return _by_int_mm(padded, weight.T.contiguous().T, scales)[: len(x)]


def _by_onednn(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """oneDNN takes unsigned activations. It repacks a weight by itself where its kernel needs that."""
    unsigned = x.view(torch.uint8) + LARGEST_ACTIVATION  # this wraps around, as two's complement needs
    no_offsets = torch.zeros(1, dtype=torch.long)
    result: Tensor = torch.ops.onednn.qlinear_pointwise(
        unsigned,
        1.0,
        LARGEST_ACTIVATION,
        weight.to_mkldnn(),
        scales,
        no_offsets,
        None,
        1.0,
        0,
        torch.float32,
        "none",
        [],
        "",
    )
    return result


INT_MM = IntegerKernel("torch._int_mm", _by_int_mm)
CUBLAS = IntegerKernel("cuBLAS", _by_cublas)
ONEDNN = IntegerKernel("oneDNN", _by_onednn)


def _operands(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return random operands, some rows and columns of which are at the limits, where sums might saturate."""
    generator, largest = torch.Generator().manual_seed(0), LARGEST_ACTIVATION
    x = torch.randint(-largest, largest + 1, (_PROBE_TOKENS, _PROBE_WIDTH), generator=generator, dtype=torch.int8)
    weight = torch.randint(-63, 64, (_PROBE_WIDTH, _PROBE_WIDTH), generator=generator, dtype=torch.int8)
    pair = torch.tensor([LARGEST_WEIGHT, LARGEST_WEIGHT_PAIR - LARGEST_WEIGHT])
    extreme = torch.cat([pair, pair.flip(0)]).repeat(_PROBE_WIDTH // 4)  # a kernel that pairs otherwise will saturate
    x[0], x[1], weight[:, 0], weight[:, 1], weight[:, 2] = (
        largest,
        -largest,
        extreme,
        -extreme,
        pair.repeat(_PROBE_WIDTH // 2),
    )
    return x.to(device), weight.to(device), torch.rand(_PROBE_WIDTH, generator=generator).to(device)


def is_exact(kernel: IntegerKernel, device: str) -> bool:
    """Return whether the kernel runs on this device, and gives the right result to the last bit."""
    x, weight, scales = _operands("cpu")
    expected = (x.float() @ weight.float()) * scales  # these sums are below 2^24, so fp32 holds them exactly
    try:
        return torch.equal(kernel.product(x.to(device), weight.to(device), scales.to(device)).cpu(), expected)
    except (AttributeError, RuntimeError, TypeError):  # this torch lacks it, or has changed its signature
        return False


@cache
def integer_kernel(device: str) -> IntegerKernel | None:
    """Return the device's fastest exact kernel, or None if it has none that is of any use.

    All exact kernels give the same bits, so the choice between them cannot change a run's result.
    """
    if traits_of(device).is_gpu:
        return CUBLAS if traits_of(device).has_integer_products and is_exact(CUBLAS, device) else None

    operands = _operands(device)
    x, weight, _ = (operand.float() for operand in operands)
    works: dict[IntegerKernel | None, Callable[[], Tensor]] = {None: lambda: x @ weight}
    works |= {kernel: partial(kernel.product, *operands) for kernel in (ONEDNN, INT_MM) if is_exact(kernel, device)}
    with one_thread():  # the best of several turns, which a busy moment cannot change
        turns = [{kernel: timeit(work, number=1) for kernel, work in works.items()} for _ in range(_PROBE_TURNS)]
    seconds = {kernel: min(turn[kernel] for turn in turns) for kernel in works}
    seconds[None] *= _MOST_SLOWDOWN
    return min(seconds, key=lambda kernel: seconds[kernel])
