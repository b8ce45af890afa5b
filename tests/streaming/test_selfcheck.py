import json
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoConfig
from trickletune.assets import ASSETS
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.target import Target
from trickletune.engine.methods import FULL, QLORA
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.shapes import FAMILIES as KNOWN
from trickletune.engine.settings import Settings
from trickletune.engine.streaming import attention, head, linear, selfcheck
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.streaming.recurrent import BySegment
from trickletune.engine.streaming.selfcheck import TOLERANCE_16_BITS, Variant, check_16_bits, self_check
from trickletune.engine.units import GIB
from trickletune.engine.weights.matrices import QuantisedMatrix

from tests.support.models import (
    FAMILIES,
    LAYERS,
    accumulate,
    gradients,
    samples,
    stock_base,
    stock_gradients,
    stock_with_adapter,
    streamed,
    worst_error,
)

CATALOGUE = json.loads((ASSETS / "catalogue.json").read_text())["models"]
LARGEST = {
    entry["config"]["model_type"]: entry["config"]
    for entry in sorted(CATALOGUE, key=lambda entry: entry["parameters"])
    if entry["config"]["model_type"] in KNOWN
}


def config_folder(folder, model_type, **values):
    AutoConfig.for_model(model_type, **values).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_at_its_default_size(tmp_path, family):
    assert self_check(config_folder(tmp_path, family), Device()) < 1e-4


@pytest.mark.parametrize("family", LARGEST)
def test_real_configs_pass(tmp_path, family):
    assert self_check(config_folder(tmp_path, **LARGEST[family]), Device()) < 1e-4


def test_a_config_that_asks_for_tuples_passes(tmp_path):
    assert self_check(config_folder(tmp_path, "llama", return_dict=False), Device()) < 1e-4


def test_longrope_passes(tiny):
    assert self_check(tiny("phi3"), Device()) < 1e-4


@pytest.mark.parametrize(("family", "linears"), [("cohere", 7), ("starcoder2", 6)])
def test_an_unlisted_family_that_passes_trains_correctly(tiny, tmp_path, family, linears):
    assert self_check(tiny(family), Device()) < 1e-4
    model = streamed(tiny(family))
    accumulate(model, samples())
    _, expected = stock_gradients(stock_with_adapter(model, stock_base(tiny(family)), tmp_path), samples())
    assert worst_error(gradients(model), expected, 2 * LAYERS * linears) <= 1e-4


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("lfm2", r"its gradients were off by \d"),  # its convolution runs on into the next packed example
        ("gpt_oss", r"its gradients were off by \d"),  # its attention has sinks
        ("bloom", "it changes its hidden states between blocks"),
        ("mamba", "could not run it .*no attribute 'num_attention_heads'"),
        ("t5", "it is not a model that continues text"),
    ],
)
def test_families_that_would_train_wrongly_are_refused_for_the_right_reason(tmp_path, family, reason):
    values = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} if family == "lfm2" else {}
    with pytest.raises(UserError, match=f"cannot train this {family} model.*{reason}.*Choose a model"):
        self_check(config_folder(tmp_path, family, **values), Device())


@pytest.mark.parametrize("model_type", ["mine", "llama"])
def test_code_that_comes_with_a_model_is_never_run(tmp_path, monkeypatch, model_type):
    """transformers asks at the terminal whether to run such code, and here it would be told yes."""
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    folder, ran = tmp_path / model_type, tmp_path / "ran"
    folder.mkdir()
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "auto_map": classes}))
    (folder / "mine.py").write_text(f"open({str(ran)!r}, 'w').close()")
    if model_type == "llama":
        assert self_check(folder, Device()) < 1e-4
    else:
        with pytest.raises(UserError, match="downloaded code is never run"):
            self_check(folder, Device())
    assert not ran.exists()
    with pytest.raises(AttributeError, match="Config"):  # the bait works: a trusting loader takes it
        AutoConfig.from_pretrained(folder, trust_remote_code=True)
    assert ran.exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_in_4_bit_weights_and_16_bit_arithmetic(tiny, family):
    variant = Variant(method=QLORA, four_bit=True, dtype=("bf16", "fp16")[FAMILIES.index(family) % 2])
    assert self_check(tiny(family), Device(), variant) < 1e-4
    assert check_16_bits(tiny(family), Device(), variant) < TOLERANCE_16_BITS[variant.dtype] / 2


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_the_families_that_rounding_disturbs_most_are_far_from_refusal_in_bf16(tmp_path, family):
    variant = Variant(method=FULL, dtype="bf16")
    assert check_16_bits(config_folder(tmp_path, **LARGEST[family]), Device(), variant) < TOLERANCE_16_BITS["bf16"] / 2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_fault_in_dequantising_is_caught_when_the_run_has_4_bit_weights(tiny, monkeypatch, family):
    variant, dequantise = Variant(method=QLORA, four_bit=True, four_bit_head=True), QuantisedMatrix.dequantise
    assert self_check(tiny(family), Device(), variant) < 1e-4
    monkeypatch.setattr(QuantisedMatrix, "dequantise", lambda *args: dequantise(*args).mul_(1.01))
    assert self_check(tiny(family), Device()) < 1e-4
    with pytest.raises(UserError, match="gradients were off by"):
        self_check(tiny(family), Device(), variant)


@pytest.mark.parametrize("variant", [Variant(dtype="bf16"), Variant(dtype="fp16", method=FULL)])
def test_a_kernel_that_is_wrong_only_in_the_runs_number_format_is_caught(tiny, monkeypatch, variant):
    multiply = linear.DequantisingMatmul.multiply

    def loses_half_the_tokens(self, x, matrix, transposed):
        result = multiply(self, x, matrix, transposed)
        if x.dtype != torch.float32 and not transposed:
            result[::2] = 0
        return result

    monkeypatch.setattr(linear.DequantisingMatmul, "multiply", loses_half_the_tokens)
    settings = Settings(model=str(tiny("llama")), method=variant.method.name, dtype=variant.dtype, device="cpu")
    planner = Planner(settings, load_shape(settings.model), Target("cpu", "CPU", GIB, GIB, "fp32", 0), [20])
    with pytest.raises(UserError, match=f"but not in {variant.dtype}.*Set dtype to fp32"):
        open_model(planner, tiny("llama"), Unobserved())


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_running_out_of_memory_is_not_blamed_on_the_family(tiny, monkeypatch, error):
    monkeypatch.setattr(selfcheck, "random_model", mock.Mock(side_effect=error))
    with pytest.raises(type(error)) as raised:
        self_check(tiny("llama"), Device())
    assert raised.value is error


@pytest.mark.parametrize("fault", ["window", "attention cap", "head slope", "backward"])
def test_a_fault_in_the_engine_is_caught(tmp_path, monkeypatch, fault):
    eager_attention, multiply = attention._eager_attention, linear.DequantisingMatmul.multiply
    target = {
        "window": (
            attention,
            "_eager_attention",
            lambda q, k, v, scale, _, *others: eager_attention(q, k, v, scale, None, *others),
        ),
        "attention cap": (attention, "_eager_attention", lambda *args: eager_attention(*args[:-2], None, args[-1])),
        "head slope": (head.LogitTransform, "slope", lambda self, logits: 1.0),
        "backward": (
            linear.DequantisingMatmul,
            "multiply",
            lambda self, x, matrix, transposed: multiply(self, x, matrix, transposed) * (1 if transposed else 1.01),
        ),
    }[fault]
    monkeypatch.setattr(*target)
    with pytest.raises(UserError, match="gradients were off by"):
        self_check(config_folder(tmp_path, "gemma2"), Device())


@pytest.mark.parametrize("seed", range(1, 4))
def test_linear_attention_passes_whatever_weights_are_drawn(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(torch, "manual_seed", lambda _: torch.default_generator.manual_seed(seed))
    assert self_check(config_folder(tmp_path, "qwen3_5_text"), Device()) < 1e-4


def test_linear_attention_that_runs_on_into_the_next_example_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(BySegment, "__call__", lambda self, hidden_states, **_: self._stock_forward(hidden_states))
    with pytest.raises(UserError, match="gradients were off by"):
        self_check(config_folder(tmp_path, "qwen3_5_text"), Device())
