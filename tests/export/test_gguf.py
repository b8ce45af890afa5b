"""What can be told without llama.cpp. test_programs.py has the rest."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers
from trickletune.engine.errors import UserError
from trickletune.engine.export.gguf.file import GgufFile
from trickletune.engine.export.gguf.prompt_template import infer_template
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.planning.estimate import count_tokens
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.adapter import AdapterSpec

from tests.support.commands import write_jsonl
from tests.support.exports import VOCABULARIES, backend, export_here, save_chat_model, untrained_run
from tests.support.tokenizers import make_tokenizer


def exported(tmp_path, quant="f16", run=None, **model):
    run = untrained_run(tmp_path / "run", save_chat_model(tmp_path / "model", **model), **run or {})
    findings = export_here(run, "gguf", tmp_path / "out", quant)
    reader = gguf.GGUFReader(tmp_path / "out" / f"tuned-{quant}.gguf")
    return (
        {key: field.contents() for key, field in reader.fields.items()},
        {t.name: t for t in reader.tensors},
        findings,
    )


@pytest.mark.parametrize(
    ("quant", "blocks", "tables"), [("f16", "F16", "F16"), ("q8_0", "Q8_0", "Q8_0"), ("q4_0", "Q4_0", "Q8_0")]
)
def test_each_precision(tmp_path, quant, blocks, tables):
    _, tensors, _ = exported(tmp_path, quant, intermediate_size=80)
    names = ("blk.0.ffn_up", "token_embd", "blk.0.ffn_down", "output_norm")
    assert [tensors[f"{name}.weight"].tensor_type.name for name in names] == [blocks, tables, "F16", "F32"]


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_a_vocabulary_is_known_by_how_it_splits(tmp_path, kind):
    settings, *_ = exported(tmp_path, vocabulary=kind)
    expected = ("llama", "default") if kind in ("first", "always", "never") else ("gpt2", kind)
    assert (settings["tokenizer.ggml.model"], settings["tokenizer.ggml.pre"]) == expected


def test_a_gentle_tuning_survives_f16(tmp_path):
    _, tensors, findings = exported(tmp_path, dtype=torch.bfloat16, run={"spec": AdapterSpec(rank=4, alpha=0.005)})
    adapter, base = (
        load_file(next(tmp_path.glob(path))) for path in ("run/adapter/*.safetensors", "model/*.safetensors")
    )
    a, b = (adapter[f"base_model.model.model.layers.1.mlp.up_proj.lora_{part}.weight"] for part in "AB")
    change, before = b @ a * 0.005 / 4, base["model.layers.1.mlp.up_proj.weight"].float()

    def kept(saved):
        return float(((saved - before) * change).sum() / change.square().sum())

    assert kept((before + change).half()) < 0.6
    assert kept(torch.tensor(tensors["blk.1.ffn_up.weight"].data)) == pytest.approx(1, abs=0.05)
    assert "rounded at random" in findings["notes"][0]


def test_the_context_ends_at_a_sliding_window_that_llama_cpp_lacks(tmp_path):
    settings, _, findings = exported(tmp_path, family="mistral")
    assert settings["llama.context_length"] == 7
    assert "7 tokens" in findings["notes"][0]


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}, "dynamic"),
        ({"hidden_act": "relu"}, "relu"),
        ({"family": "gemma2", "layer_types": ["full_attention"] * 3}, "pattern"),
        ({"family": "gemma2", "tie_word_embeddings": False}, "output layer"),
    ],
)
def test_a_model_that_llama_cpp_would_misread_is_refused_by_name(tmp_path, model, named):
    with pytest.raises(UserError, match=f"{named}.*Export the merged model"):
        exported(tmp_path, **model)


def lowercasing():
    tokenizer = backend("gpt-2")
    tokenizer.normalizer = normalizers.Lowercase()
    return make_tokenizer("smollm2", tokenizer)


def numbering():
    tokenizer = make_tokenizer("smollm2", backend("gpt-2"))
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}: {{ m.content }}<|im_end|>{% endfor %}"
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "named"),
    [
        (lambda: make_tokenizer("smollm2"), "splits words"),
        (lambda: make_tokenizer(None, Tokenizer(models.Unigram([("a", 0.0)], 0))), "Unigram"),
        (lowercasing, "rewrites text"),
        (numbering, "chat template"),
    ],
)
def test_so_is_such_a_tokenizer_or_template(tmp_path, tokenizer, named):
    model = save_chat_model(tmp_path / "model")
    tokenizer().save_pretrained(model)
    run = untrained_run(tmp_path / "run", model, chat_format="plain" if named == "Unigram" else "template")
    with pytest.raises(UserError, match=f"{named}.*Export the merged model"):
        export_here(run, "gguf", tmp_path / "out")


@pytest.mark.parametrize("quant", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("damage", [lambda content: content[:-600], lambda content: content[:-999] + bytes(999)])
def test_reading_back_notices_damage(tmp_path, monkeypatch, quant, damage):
    def write_badly(file, path, meter):
        write_well(file, path, meter)
        path.write_bytes(damage(path.read_bytes()))

    write_well = GgufFile.write
    monkeypatch.setattr(GgufFile, "write", write_badly)
    with pytest.raises(UserError, match=r"read back, (blk\.2|the file's length)"):
        exported(tmp_path, quant)


@pytest.mark.parametrize("quant", ["f16", "q8_0", "q4_0"])
def test_untrained_rows_of_tiny_weights_are_no_damage(tmp_path, quant):
    path = save_chat_model(tmp_path / "model") / "model.safetensors"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    weights["model.embed_tokens.weight"][:100] *= torch.logspace(-9, -2, 100)[:, None]
    save_file(weights, path)
    assert export_here(untrained_run(tmp_path / "run", path.parent), "gguf", tmp_path / "out", quant)["checks"]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_prompt_leaves_room_to_think_only_if_the_replies_did(tmp_path, thinking):
    model = save_chat_model(tmp_path / "model", template="qwen3")
    reply = "<think>\nHm.\n</think>\n\n" * thinking + "Aye."
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Ready?", "answer": reply}])
    _, store, summary = count_tokens(Settings(model=str(model), data=str(data), holdout=0))
    prompter = Prompter.of_run(untrained_run(tmp_path / "run", model, shared=summary.shared), model)
    [sample] = store.read([0])
    assert infer_template(prompter).render(["Ready?"]) == prompter.format.encoder.decode(
        sample.ids[~sample.loss_mask].tolist()
    )
