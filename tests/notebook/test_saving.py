"""What a notebook's model saves, read back by transformers and by ourselves."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.exports import save_chat_model
from tests.support.notebook import adapted, load
from trickletune import UserError

IDS = torch.arange(5, 25)[None]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}:\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>ASSISTANT:\n{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("saving") / "model")


def assert_same_logits(one, other, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(one(IDS).logits, other(IDS).logits, rtol=tolerance, atol=tolerance)


def test_a_saved_adapter_opens_again_with_its_base_model_and_tokenizer(folder, tmp_path):
    model, tokenizer = adapted(folder, target_modules=["q_proj", "down_proj"])
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    again, its_tokenizer = load(tmp_path / "lora")
    assert_same_logits(again, model, 0)
    assert its_tokenizer.chat_template == TEMPLATE
    assert sum(each.requires_grad for each in again.parameters()) == 12


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_the_merged_model_computes_the_same_with_the_notebooks_template(folder, tmp_path, load_in_4bit):
    model, tokenizer = adapted(folder, loading={"load_in_4bit": load_in_4bit})
    tokenizer.chat_template = TEMPLATE
    merged = model.save_pretrained_merged(tmp_path / "merged", tokenizer, save_method="merged_16bit")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32), model, 1e-3)
    chat = [{"role": "user", "content": "Hello"}]
    assert AutoTokenizer.from_pretrained(merged).apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    with pytest.raises(UserError, match="already there"):
        model.save_pretrained_merged(merged, tokenizer)


def test_a_gguf_computes_the_same_and_has_a_modelfile(folder, tmp_path):
    model, tokenizer = adapted(folder)
    tokenizer.chat_template = TEMPLATE
    exact, small = model.save_pretrained_gguf(tmp_path / "My model", tokenizer, quantization_method=["f16", "q8_0"])
    assert (small.name, small.stat().st_size < exact.stat().st_size) == ("my-model-q8_0.gguf", True)
    assert_same_logits(load(exact)[0], model, 0.02)
    assert "ASSISTANT:" in (exact.parent / "Modelfile").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="quantization_method iq1_s"):
        model.save_pretrained_gguf(tmp_path / "other", quantization_method="iq1_s")
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(UserError, match="other tokens"):
        model.save_pretrained_gguf(tmp_path / "other", tokenizer)
    assert not (tmp_path / "other").exists()
