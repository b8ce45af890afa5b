import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trickletune.engine.errors import UserError
from trickletune.engine.export import merged
from trickletune.engine.files import read_json_object
from trickletune.engine.runs.folder import Run
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.weights import saving
from trickletune.engine.weights.checkpoint import read_checkpoint
from trickletune.engine.weights.nf4 import cached_nf4
from trickletune.engine.weights.rounding import stochastic_round

from tests.support import base_weight_runs
from tests.support.exports import export_here, save_chat_model, trained_on, untrained_run
from tests.support.models import FAMILIES, VOCAB, next_logits, stock_base, streamed

IDS = torch.arange(5, 45)[None] * 7 % VOCAB


def model_of(tmp_path, family, **changes):
    return save_chat_model(tmp_path / "model", family, **changes)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits.float()


def error_against_peft(run, out, base=None):
    """As a share of the difference that the adapter makes."""
    base = base or stock_base(run.settings.model)
    before = logits(base)
    after = logits(PeftModel.from_pretrained(base, run.adapter).eval())
    loaded, report = AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return float((logits(loaded) - after).norm() / (after - before).norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_base_plus_adapter_under_the_sources_own_keys_and_files(tmp_path, family):
    model, out = model_of(tmp_path, family), tmp_path / "out"
    run = untrained_run(tmp_path / "run", model)
    export_here(run, "merged", out)
    assert error_against_peft(run, out) < 1e-3
    assert read_checkpoint(out).keys() == read_checkpoint(model).keys()
    for path in set(model.glob("*.j*")) - {model / "generation_config.json"}:
        assert (out / path.name).read_bytes() == path.read_bytes()
    stop = {"eos_token_id": [AutoTokenizer.from_pretrained(model).eos_token_id]}  # which this model did not list
    assert read_json_object(out / "generation_config.json") == read_json_object(model / "generation_config.json") | stop


@pytest.mark.parametrize(
    ("family", "head", "ready_made"),
    [
        ("llama", False, False),
        ("llama", True, False),
        ("gpt2", False, False),
        ("gpt2", False, True),
        ("gemma3", True, False),
    ],
)
def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(tmp_path, family, head, ready_made):
    model = model_of(tmp_path, family)
    model = cached_nf4(model, False).small_files if ready_made else model
    run = untrained_run(tmp_path / "run", model, method="qlora", quantize_head=head)
    export_here(run, "merged", tmp_path / "out")
    trained = next_logits(streamed(trained_on(run)), IDS.tolist())[0]
    torch.testing.assert_close(logits(stock_base(tmp_path / "out"))[0, -1], trained, atol=1e-3, rtol=0)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


def test_rslora_and_an_alpha_for_some_layers(tmp_path):
    run = untrained_run(tmp_path / "run", model_of(tmp_path, "llama"), AdapterSpec(rank=4, alpha=3, rslora=True))
    path = run.adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"alpha_pattern": {"up_proj": 11}}))
    export_here(run, "merged", tmp_path / "out")
    assert error_against_peft(run, tmp_path / "out") < 1e-3


@pytest.mark.parametrize(("alpha", "saved_as"), [(0.02, "float32"), (8, "bfloat16")])
def test_it_is_saved_wider_only_if_16_bits_would_lose_the_tuning(tmp_path, alpha, saved_as):
    model, out = model_of(tmp_path, "llama", dtype=torch.bfloat16), tmp_path / "out"
    run = untrained_run(tmp_path / "run", model, AdapterSpec(rank=4, alpha=alpha))
    findings = export_here(run, "merged", out)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == getattr(torch, saved_as)
    assert bool(findings["notes"]) == (saved_as == "float32")
    assert error_against_peft(run, out) < (0.01 if saved_as == "float32" else 0.1)


def test_rounding_by_lot_keeps_a_change_that_nearest_rounding_erases():
    base = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).clamp(-1.9, 1.9).bfloat16().float()
    rounded = stochastic_round(base + 1e-4, torch.float16, torch.Generator().manual_seed(1)).float()
    assert float(((base + 1e-4).half() - base).mean()) < 0.3e-4
    assert float((rounded - base).mean()) == pytest.approx(1e-4, rel=0.02)
    assert (rounded - base).abs().max() <= 2**-10


def test_a_large_model_is_sharded_and_keeps_tensors_that_the_class_does_not_use(tmp_path, monkeypatch):
    model = model_of(tmp_path, "llama")
    weights = load_file(model / "model.safetensors") | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file({key: value.clone() for key, value in weights.items()}, model / "model.safetensors")
    monkeypatch.setattr(saving, "SHARD_BYTES", 300_000)
    run = untrained_run(tmp_path / "run", model)
    export_here(run, "merged", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 3
    assert read_checkpoint(tmp_path / "out").keys() == weights.keys()
    assert error_against_peft(run, tmp_path / "out") < 1e-3


@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_reading_back_notices_a_wrong_value(tmp_path, monkeypatch, key):
    copy = merged._copy_small_files

    def spoil(model, folder, wider):
        copy(model, folder, wider)
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(read_checkpoint(folder)[key].start + 40)
            file.write(bytes(4))

    monkeypatch.setattr(merged, "_copy_small_files", spoil)
    with pytest.raises(UserError, match=f"read back, {key}"):
        export_here(untrained_run(tmp_path / "run", model_of(tmp_path, "llama")), "merged", tmp_path / "out")


def test_paths_that_the_source_noted_are_left_out_and_its_licence_comes_along(tmp_path):
    model = model_of(tmp_path, "llama")
    noted = {"config.json": {"_name_or_path": "/home/ada/x"}, "tokenizer_config.json": {"name_or_path": "C:\\ada"}}
    for name, more in noted.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | more))
    (model / "LICENSE").write_text("Be nice.")
    (model / "README.md").write_text("---\nlicense: other\nlicense_name: research-only\n---\n")
    export_here(untrained_run(tmp_path / "run", model), "merged", out := tmp_path / "out")
    assert not [name for name in noted if "ada" in (out / name).read_text()]
    assert (out / "LICENSE").read_text() == "Be nice."
    assert "licence `research-only`" in (out / "README.md").read_text()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_trained_token_rows_are_merged(tmp_path, family):
    run = untrained_run(tmp_path / "run", model_of(tmp_path, family), AdapterSpec(rank=4, tokens=(70, 35, 700)))
    export_here(run, "merged", tmp_path / "out")
    assert error_against_peft(run, tmp_path / "out") < 1e-3


@pytest.mark.parametrize(
    ("family", "method"), [("gpt2", "elevator"), ("mixtral", "elevator"), ("qwen3_5_text", "full")]
)
def test_a_run_on_the_models_own_weights_exports_its_model_or_a_checkpoint(tmp_path, family, method):
    model, run = model_of(tmp_path, family), Run(tmp_path / "run")
    base_weight_runs.train(model, run.folder, method=method, steps=7, save_every=1)
    for name, tuned_weights in {
        "last": run.last_checkpoint,
        "whole": run.model,
        "earlier": run.folder / "checkpoints/step-00000005",
    }.items():
        export_here(run, "merged", tmp_path / name, tuned_weights=tuned_weights)
        error = (logits(stock_base(tmp_path / name)) - logits(stock_base(run.model))).abs().max()
        assert error > 0.01 if name == "earlier" else error < 1e-4
    assert f"| method | {method} |" in (tmp_path / "whole" / "README.md").read_text()
