"""Exports at another strength, against stock transformers + PEFT with its adapter rescaled."""

import gguf
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.helpers import rescale_adapter_scale
from trickletune.engine.api.job import TrainedRun
from trickletune.engine.errors import UserError
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.strength import checked_strength
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.weights.gguf.families import GGUF_FAMILIES

from benchmarks.losses import held_out, stock_loss
from tests.support.commands import EXACT, trickletune
from tests.support.exports import export_here, save_chat_model, untrained_run
from tests.support.models import stock_base
from tests.support.slow_tier import CHAT, ENGINE, PLANNER, READERS
from trickletune import Settings

IDS = torch.arange(5, 45)[None]
slow = pytest.mark.slow(inputs=ENGINE, ignores=READERS + PLANNER + CHAT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("strength") / "model", "qwen3", tie_word_embeddings=False)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def in_peft(model, adapter):
    return PeftModel.from_pretrained(stock_base(model), adapter).eval()


def tensors_in(folder):
    """Return a GGUF's tensors, dequantised, under llama.cpp's names."""
    [file] = folder.glob("*.gguf")
    tensors = gguf.GGUFReader(file).tensors
    return {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)).float() for each in tensors}


def loaded(model, format, out):
    """Return an export as a stock model. A GGUF adapter is applied by llama.cpp's formula."""
    if format in ("adapter", "merged"):
        return in_peft(model, out) if format == "adapter" else stock_base(out)
    stock, tensors, key = stock_base(model), tensors_in(out), GGUF_FAMILIES["qwen3"].key
    if format == "gguf":
        for name, values in tensors.items():
            stock.get_parameter(key(name)).data = values
        return stock
    alpha = gguf.GGUFReader(out / "tuned-lora.gguf").fields["adapter.lora.alpha"].contents()
    for name in (name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")):
        a, b = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]
        change = a @ b.T if name == "token_embd.weight" else b @ a
        stock.get_parameter(key(name)).data += alpha / b.shape[1] * change
    return stock


def error_against_peft(model, run, format, out, strength):
    """As a share of the difference that the strength makes."""
    export_here(run, format, out, strength=strength)
    stock = in_peft(model, run.adapter)
    as_trained = logits(stock)
    with rescale_adapter_scale(stock, strength):
        expected = logits(stock)
    return float((logits(loaded(model, format, out)) - expected).norm() / (as_trained - expected).norm())


@pytest.mark.parametrize("strength", [0.0, 1.6])
@pytest.mark.parametrize("format", ["adapter", "merged", "gguf", "gguf-adapter"])
def test_the_strength_scales_the_low_rank_update_and_not_the_trained_rows(model, tmp_path, format, strength):
    run = untrained_run(tmp_path / "run", model, AdapterSpec(rank=4, alpha=6, rslora=True, tokens=(7, 700)))
    assert error_against_peft(model, run, format, tmp_path / "out", strength) < (0.01 if format == "gguf" else 1e-4)


def test_an_adapter_with_an_alpha_for_each_layer_has_them_all_scaled(model, tmp_path):
    run = untrained_run(tmp_path / "run", model)
    config = LoraConfig(
        r=4, target_modules=["q_proj", "up_proj"], alpha_pattern={"up_proj": 3}, init_lora_weights=False
    )
    get_peft_model(stock_base(model), config).save_pretrained(run.adapter)
    assert error_against_peft(model, run, "adapter", tmp_path / "out", 0.5) < 1e-4


@pytest.mark.parametrize("strength", [-0.1, 2.5, float("nan"), "0.5", None])
def test_a_strength_out_of_range_is_refused_before_anything_is_written(model, tmp_path, strength):
    run = TrainedRun(untrained_run(tmp_path / "run", model).folder)
    with pytest.raises(UserError, match="a number from 0 to 2"):
        run.export("merged", tmp_path / "out", strength=strength)
    assert not (tmp_path / "out").exists()


def test_a_run_without_an_adapter_has_no_strength(model, tmp_path):
    run = Run.create(Settings(model=str(model), data="examples.jsonl", out=str(tmp_path / "run"), method="full"))
    with pytest.raises(UserError, match="Only an adapter has a strength"):
        checked_strength(run, 0.5)


@slow
def test_a_quantised_export_is_measured_against_the_run_at_that_strength(model, questions, tmp_path):
    flags = ("--data", questions, "--steps", 6, "--lr", 0.003, "--holdout", 0.2, "--out", tmp_path / "run", *EXACT)
    trickletune("train", "--model", model, *flags)
    run = TrainedRun(tmp_path / "run")
    run.export(
        "gguf", tmp_path / "whole", "q8_0"
    )  # whose cached losses must not be taken for those of another strength
    weak = run.export("gguf", tmp_path / "weak", "q8_0", strength=0.5)
    stock, samples = in_peft(model, run.adapter), held_out(run)
    with rescale_adapter_scale(stock, 0.5):
        tuned = stock_loss(stock, samples)
    base, loss = stock_loss(stock_base(model), samples), stock_loss(loaded(model, "gguf", weak.path), samples)
    assert (weak.loss, weak.kept) == pytest.approx((loss, (base - loss) / (base - tuned)), abs=1e-3)
    assert "at a strength of 0.5" in (weak.path / "README.md").read_text(encoding="utf-8")

    exporting = ("export", run.folder, "--format", "adapter", "--out", tmp_path / "out", "--strength")
    assert "must be a number from 0 to 2" in trickletune(*exporting, 3, status=2).stderr
    assert "at a strength of 0.5" in trickletune(*exporting, 0.5).stdout
    assert stock_loss(in_peft(model, tmp_path / "out"), samples) == pytest.approx(tuned, abs=1e-5)
