"""Products in int8: the kernels, the working copy, and the gradients against stock transformers + PEFT."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from trickletune.engine.hardware import integer_kernels
from trickletune.engine.hardware.integer_kernels import (
    CUBLAS,
    INT_MM,
    LARGEST_ACTIVATION,
    ONEDNN,
    integer_kernel,
    is_exact,
)
from trickletune.engine.hardware.target import Target
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.memory import device_parts
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.workload import int8_copy_bytes
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.integer_matmul import IntegerMatmul
from trickletune.engine.streaming.linear import StreamedLinear
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.streaming.sensitivity import Sensitivity
from trickletune.engine.streaming.smoothing import smoothing_factors
from trickletune.engine.weights import int8, int8_format
from trickletune.engine.weights.checkpoint import Span, read_header
from trickletune.engine.weights.int8 import Int8Matrix, quantise_tile
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.matrices import DenseMatrix
from trickletune.engine.weights.nf4 import cached_nf4

from tests.support.memory import PeakOfNewTensors
from tests.support.models import (
    FAMILIES,
    LAYERS,
    accumulate,
    gradients,
    replica,
    samples,
    stock_base,
    stock_gradients,
    stock_with_adapter,
    streamed,
)
from tests.support.outliers import with_outlier

WEIGHTS = "model.safetensors"
EXACT_KERNELS = [kernel for kernel in (INT_MM, CUBLAS, ONEDNN) if is_exact(kernel, "cpu")]


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def converted(weight, folder, tile_rows):
    save_file({"weight": weight}, folder / "dense.safetensors")
    dense, rows = DenseMatrix(read_header(folder / "dense.safetensors")["weight"]), range(len(weight))
    raw = torch.cat([quantise_tile(dense, rows[first : first + tile_rows]) for first in rows[::tile_rows]])
    (folder / "raw").write_bytes(raw.numpy().tobytes())
    return Int8Matrix("weight", tuple(weight.shape), Span(folder / "raw", 0, "U8", (len(raw),)), tile_rows)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def in_int8(model):
    worker = replica(model)
    worker.use_int8(())
    return worker


def int8_gradients(model, batch=None):
    loss = in_int8(model).accumulate(batch or samples(), "", 1.0)["loss"]
    return loss, gradients(model)


@torch.no_grad()
def with_noise(stock):
    """Add to each of the blocks' matrices a little more noise than rounding adds to a product."""
    for seed, (name, weight) in enumerate(stock.named_parameters()):
        if weight.ndim > 1 and "embed" not in name:
            weight += 0.02 * weight.std() * random(*weight.shape, seed=seed)
    return stock


def whole(named):
    return torch.cat([named[name].flatten() for name in sorted(named)])


def saturating(x, weight, scales, shift=0):
    """Multiply as AVX2 does. With a shift, each weight is paired with its other neighbour."""
    products = ((x.int() + LARGEST_ACTIVATION)[:, :, None] * weight.int()).roll(shift, 1)
    pairs = products.unflatten(1, (-1, 2)).sum(2).clamp(-(2**15), 2**15 - 1)
    return (pairs.sum(1) - LARGEST_ACTIVATION * weight.int().sum(0)) * scales


def test_a_kernel_whose_sums_saturate_is_never_chosen(monkeypatch):
    assert is_exact(replace(ONEDNN, product=saturating), "cpu")
    monkeypatch.setattr(integer_kernels, "ONEDNN", replace(ONEDNN, product=partial(saturating, shift=1)))
    assert not is_exact(integer_kernels.ONEDNN, "cpu")
    assert integer_kernel.__wrapped__("cpu") is not integer_kernels.ONEDNN


@pytest.mark.parametrize("kernel", EXACT_KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("tokens", [1, 2, 33])
def test_no_converted_weight_can_saturate_a_sum(tmp_path, kernel, tokens):
    alike = int8.rotate(int8.rotate(1 + 0.01 * random(128, 192)).T).T.contiguous()  # either rotation leaves equal runs
    for weight in (random(128, 192), alike):
        ((_, tile),) = converted(weight, tmp_path, 128).tiles(read_span)
        for values, scales in tile:
            x = torch.full((tokens, len(values)), LARGEST_ACTIVATION, dtype=torch.int8)
            expected = (x.float() @ values.float()) * scales
            assert torch.equal(saturating(x, values, scales), expected)
            assert torch.equal(kernel.product(x, values, scales), expected)


def test_the_heads_common_part_survives_probabilities_that_round_to_zero(tiny, tmp_path):
    tensors = load_file(shutil.copytree(tiny("llama", tie_word_embeddings=False), tmp_path / "model") / WEIGHTS)
    tensors["lm_head.weight"] += 3  # which changes no probability
    save_file(tensors, tmp_path / "model" / WEIGHTS, {"format": "pt"})
    model, probabilities = in_int8(streamed(tmp_path / "model")).model, (4 * random(9, 320)).softmax(1)
    (head,), matmul = model.head.pieces, IntegerMatmul(read_span, integer_kernel("cpu"))
    assert error(matmul.multiply(probabilities, head, False) - 3, probabilities @ tensors["lm_head.weight"] - 3) < 0.03


def test_a_layers_sensitivity_is_what_its_rounding_really_does_to_the_loss(tmp_path):
    weight, x, gradient = random(256, 128), random(2000, 128, seed=1), random(2000, 256, seed=2)
    x[::2] *= 100  # these tokens get large errors, which nothing depends on
    gradient[::2] = 0
    matrix, matmul = converted(weight, tmp_path, 64), IntegerMatmul(read_span, integer_kernel("cpu"))
    matmul.sensitivity = sensitivity = Sensitivity()
    errors = matmul.multiply(x, matrix, transposed=True) - x @ weight.T
    assert (sensitivity.unmeasured(), sensitivity.worst_first()) == (["weight"], [])
    matmul.multiply(gradient, matrix, transposed=False)
    changes_of_the_loss = (errors * gradient).sum(1)
    assert sensitivity.loss_variances == {"weight": pytest.approx(float(changes_of_the_loss.square().sum()), rel=0.15)}
    assert sensitivity.unmeasured() == []


def test_the_path_for_cuda_gives_cublas_only_what_it_takes(monkeypatch):
    def strict(x, weight, real=torch._int_mm):
        assert len(x) > 16 and x.is_contiguous() and weight.T.is_contiguous()
        return real(x, weight)

    monkeypatch.setattr(torch, "_int_mm", strict)
    x, weight = (random(*shape).mul(30).to(torch.int8) for shape in ((3, 64), (64, 128)))
    assert torch.equal(CUBLAS.product(x, weight, torch.ones(128)), x.float() @ weight.float())


@pytest.mark.parametrize("kernel", EXACT_KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(("rows", "columns", "tile_rows"), [(128, 192, 128), (200, 70, 64), (321, 64, 256), (5, 3, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_products_are_within_rounding_for_any_shape(
    tmp_path, monkeypatch, kernel, rows, columns, tile_rows, dtype
):
    monkeypatch.setattr(int8, "_PIECE_WEIGHTS", 1)
    weight = random(rows, columns) * torch.logspace(-1, 0, rows)[:, None]
    matrix, matmul = converted(weight, tmp_path, tile_rows), IntegerMatmul(read_span, kernel)
    sizes = torch.logspace(-6, 3, 7)[:, None]  # each token has a scale of its own
    for transposed, right in ((True, weight.T), (False, weight)):
        x = random(7, len(right), seed=1) * sizes
        result = matmul.multiply(x.to(dtype), matrix, transposed)
        assert result.dtype == dtype
        assert error(result / sizes, x @ right / sizes) < 0.025
    last_tile = (rows - 1) // tile_rows * tile_rows
    part = matrix.rows(last_tile, rows + 9)
    assert error(part.dequantise(read_span, 0, torch.empty(part.shape)), weight[last_tile:]) < 0.01


def test_an_outlier_channel_does_not_erase_the_others(tmp_path):
    weight, x = random(64, 256), random(9, 256, seed=1)
    weight[:, 7], x[:, 7] = 0, 100  # unrotated, it would leave the other values a bit or two
    result = IntegerMatmul(read_span, integer_kernel("cpu")).multiply(x, converted(weight, tmp_path, 64), True)
    assert error(result, x @ weight.T) < 0.15


def test_zeros_stay_zeros_and_an_overflow_is_not_hidden(tmp_path):
    x = torch.tensor([0, torch.inf, torch.nan])[:, None] * torch.ones(64)
    result = IntegerMatmul(read_span, integer_kernel("cpu")).multiply(x, converted(random(64, 64), tmp_path, 64), True)
    assert not result[0].any()
    assert not result[1:].isfinite().any()


def test_an_input_is_quantised_once_but_again_when_it_has_changed(tmp_path, monkeypatch):
    matrix, matmul = converted(random(64, 64), tmp_path, 64), IntegerMatmul(read_span, integer_kernel("cpu"))
    calls, x = [], random(1, 4, 64)
    monkeypatch.setattr(matmul, "_quantise", lambda x, real=matmul._quantise: calls.append(1) or real(x))
    first, second = (matmul.multiply(x.view(4, 64), matrix, True) for _ in range(2))
    assert len(calls) == 1
    assert torch.equal(first, second)
    assert torch.equal(matmul.multiply(x.mul_(2).view(4, 64), matrix, True), 2 * first)
    for seed in range(5):  # a new tensor may well get the memory of the last
        assert (
            error(matmul.multiply(random(4, 64, seed=seed), matrix, True), random(4, 64, seed=seed) @ random(64, 64).T)
            < 0.02
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_gradient_is_near_the_stock_one(tiny, tmp_path, monkeypatch, family):
    monkeypatch.setattr(int8_format, "TILE_WEIGHTS", 64 * 128)
    monkeypatch.setattr(int8_format, "_MOST_HEAD_TILE_ROWS", 128)
    model = streamed(tiny(family))
    loss, actual = int8_gradients(model)
    expected_loss, expected = stock_gradients(stock_with_adapter(model, stock_base(tiny(family)), tmp_path), samples())
    assert actual.keys() == expected.keys()
    linears = [each.forward for each in model.blocks.modules() if isinstance(each.forward, StreamedLinear)]
    assert all(isinstance(each.matrix, Int8Matrix) or "router" in each.name for each in linears)
    assert [type(piece) for piece in model.head.pieces] == [Int8Matrix] * 3
    assert loss == pytest.approx(expected_loss, rel=0.01)
    # Families differ tenfold in how much a small change moves their gradient, so the bound is what noise does to it.
    _, disturbed = stock_gradients(stock_with_adapter(model, with_noise(stock_base(tiny(family))), tmp_path), samples())
    assert 1e-3 < error(whole(actual), whole(expected)) < 1.5 * error(whole(disturbed), whole(expected))


def test_the_copy_is_as_large_as_the_estimate_says_and_is_made_once(tiny):
    worker, reports = replica(streamed(tiny("mixtral"))), []
    worker.use_int8((), lambda done, total: reports.append(total))
    size = sum(span.nbytes for span in worker.model.int8.spans.values())
    assert size == int8_copy_bytes(load_shape(str(tiny("mixtral")))) == reports[0]
    worker.use_int8((), lambda done, total: pytest.fail("made again"))


def test_smoothing_evens_out_a_large_channel_whatever_the_adapter(tiny, tmp_path, monkeypatch):
    folder = with_outlier(tiny("llama"), tmp_path / "model", range(LAYERS), 60)

    def gradient_error():
        exact, model = (StreamedModel(folder, Layout(), Device(), AdapterSpec(rank=4)) for _ in range(2))
        accumulate(exact, samples())
        return error(whole(int8_gradients(model)[1]), whole(gradients(exact))), model.int8.smoothing

    smoothed, factors = gradient_error()
    q, k = (factors[f"model.layers.1.self_attn.{name}_proj"] for name in "qk")
    assert q is k
    assert int(q.argmin()) == 5
    assert torch.equal(smoothing_factors(streamed(folder))["lm_head"], factors["lm_head"])
    shutil.rmtree(tmp_path / "home" / "int8")
    monkeypatch.setattr("trickletune.engine.training.replica.smoothing_factors", lambda model: {})
    assert smoothed < gradient_error()[0] / 2


def test_where_the_weights_are_and_what_is_recomputed_changes_no_bit(tiny):
    _, lean = int8_gradients(streamed(tiny("llama")))
    _, roomy = int8_gradients(streamed(tiny("llama"), no_recompute=LAYERS, resident=2, head_resident=True))
    _, direct = int8_gradients(streamed(tiny("llama"), direct=True))
    assert torch.equal(whole(lean), whole(roomy))
    assert torch.equal(whole(lean), whole(direct))


def test_evaluation_is_exact_and_training_then_goes_on_in_int8(tiny):
    exact, worker = replica(streamed(tiny("llama"))), in_int8(streamed(tiny("llama")))
    before = worker.accumulate(samples(), "", 1.0)["loss"]
    assert worker.evaluate(samples()) == exact.evaluate(samples())
    assert before == worker.accumulate(samples(), "", 1.0)["loss"] != exact.accumulate(samples(), "", 1.0)["loss"]


def test_a_head_with_trained_rows_stays_exact(tiny):
    spec = AdapterSpec(rank=4, tokens=tuple(samples()[2].ids[-3:].tolist()))
    exact, model = (streamed(tiny("llama"), spec=spec) for _ in range(2))
    accumulate(exact, samples())
    _, actual = int8_gradients(model)
    assert not isinstance(model.head.pieces[0], Int8Matrix)
    assert max(error(actual[name], gradient) for name, gradient in gradients(exact).items()) < 0.2


def test_four_bit_weights_are_copied_as_the_run_would_dequantise_them(tiny):
    source = cached_nf4(tiny("llama"), head=True)
    accumulate(exact := streamed(source), samples())
    assert error(whole(int8_gradients(streamed(source))[1]), whole(gradients(exact))) < 0.15


@pytest.mark.parametrize(("layout", "dropout"), [({}, 0.0), ({"no_recompute": LAYERS, "dtype": "bf16"}, 0.1)])
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "mixtral"])
def test_the_memory_model_bounds_the_activations(tiny, family, layout, dropout):
    settings = Settings(model="m", rank=4, batch=4, seq_len=100, dropout=dropout, dtype="int8")
    target = Target("cpu", "CPU", 2**40, 2**40, "fp32", 0)
    work = Planner(settings, load_shape(str(tiny(family))), target).fitter().work
    worker = in_int8(streamed(tiny(family), spec=AdapterSpec(rank=4, dropout=dropout), micro_tokens=200, **layout))
    batch = samples([(100, 99)] * 4)
    worker.accumulate(batch[:1], "", 1.0)
    with PeakOfNewTensors() as measured:
        worker.accumulate(batch, "", 1.0)
    parts = device_parts(work, worker.model.layout, target)
    assert 1 <= (parts["activations"] + parts["block inputs"]) / measured.peak <= 1.7
