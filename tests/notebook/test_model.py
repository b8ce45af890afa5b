"""The model that `FastLanguageModel` returns, called directly."""

import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TextIteratorStreamer
from trickletune.engine.notebook.budgeted_model import BudgetedModel
from trl.trainer.utils import hash_module

from tests.support.models import ADAPTED, VOCAB, stock_base, worst_error
from tests.support.notebook import adapted, gradients, load, stock_twin, with_tokenizer
from trickletune import FastLanguageModel, UserError


def padded(lengths=(30, 9, 14), left=False):
    ids = torch.randint(3, VOCAB, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask.flip(1) if left else mask}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "granite", "gemma3", "mixtral", "qwen3_5_text"])
def test_logits_loss_and_gradients_equal_stock_pefts(tiny, tmp_path, family):
    folder = with_tokenizer(tiny(family), tmp_path / "model")
    model, _ = adapted(folder)
    stock, batch = stock_twin(model, folder, tmp_path).eval(), padded()
    is_token = batch["attention_mask"].bool()
    labels = batch["input_ids"].roll(1, 0).masked_fill(~is_token, -100)  # which need not be the next tokens
    results = []
    for each in (model, stock):
        logits, loss = each(**batch).logits[is_token], each(**batch, labels=labels).loss
        (loss + logits.square().mean()).backward()
        results.append((logits.detach(), loss.detach()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert worst_error(gradients(model), gradients(stock), 2 * ADAPTED[family]) <= 1e-4


def test_a_disabled_adapter_gives_the_base_model(chat_model):
    (model, _), batch = adapted(chat_model, layers_to_transform=[1]), padded([12])
    with torch.no_grad(), model.disable_adapter():
        without = model(**batch).logits
    torch.testing.assert_close(without, stock_base(chat_model)(**batch).logits, rtol=1e-4, atol=1e-4)
    assert (model(**batch).logits - without).abs().max() > 0.01


def test_only_the_kept_logits_are_computed_and_they_count_in_the_budget(chat_model):
    (model, _), batch = adapted(chat_model), padded(left=True)
    with torch.no_grad():
        last = model(**batch, logits_to_keep=2).logits
        assert model.streamed._demand.logits_bytes == 4 * last.nbytes
        torch.testing.assert_close(last, model(**batch).logits[:, -2:])


def test_left_padding_changes_no_loss(chat_model):
    (model, _), ids = adapted(chat_model), padded([12])["input_ids"]
    labels = torch.nn.functional.pad(ids, (3, 0), value=-100)
    loss = model(labels.clamp(min=0), attention_mask=(labels >= 0).long(), labels=labels).loss
    torch.testing.assert_close(loss, model(ids, labels=ids).loss)


def test_a_batch_without_labels_has_a_loss_of_zero(chat_model):
    (model, _), batch = adapted(chat_model), padded()
    loss = model(**batch, labels=torch.full_like(batch["input_ids"], -100)).loss
    loss.backward()
    assert loss.item() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "eos_token_id": list(range(3, 40))},
        {"do_sample": True, "temperature": 1.5, "min_p": 0.1, "num_return_sequences": 2},
        {"stop_strings": ["e", "t"], "do_sample": True},
    ],
)
def test_generate_gives_transformers_own_tokens(chat_model, tmp_path, options):
    (model, tokenizer), replies = adapted(chat_model), []
    for each in (FastLanguageModel.for_inference(model), stock_twin(model, chat_model, tmp_path).eval()):
        torch.manual_seed(1)
        more = {"tokenizer": tokenizer, "eos_token_id": 2} if "stop_strings" in options else {}
        replies.append(each.generate(**padded(left=True), max_new_tokens=20, pad_token_id=0, **options | more))
    assert torch.equal(*replies)


def test_prompts_that_do_not_fit_at_once_take_turns(chat_model, monkeypatch):
    (model, _), options = adapted(chat_model), {"max_new_tokens": 20, "eos_token_id": list(range(3, 40))}
    together, arrange = model.generate(**padded(left=True), **options), BudgetedModel.arrange_for_generation
    monkeypatch.setattr(BudgetedModel, "arrange_for_generation", lambda *arguments: min(2, arrange(*arguments)))
    assert torch.equal(model.generate(**padded(left=True), **options), together)
    with pytest.raises(UserError, match=r"prefix_allowed_tokens_fn.*Give 2 at a time"):
        model.generate(**padded(left=True), **options, prefix_allowed_tokens_fn=lambda row, _: [10 + row])


def test_a_streamer_gets_the_reply(chat_model):
    model, tokenizer = adapted(chat_model)
    streamer, prompt = TextIteratorStreamer(tokenizer, skip_prompt=True), tokenizer("Hello", return_tensors="pt")
    ids = model.generate(**prompt, streamer=streamer, max_new_tokens=1)
    assert "".join(streamer) == tokenizer.decode(ids[0, -1:])


def test_the_state_tells_base_models_apart(chat_model, tiny, tmp_path):
    other = with_tokenizer(tiny("llama"), tmp_path / "other")
    first, again, second = (hash_module(adapted(folder)[0]) for folder in (chat_model, chat_model, other))
    assert first == again != second


def test_a_batch_past_the_budget_is_refused_and_a_smaller_one_still_works(chat_model):
    model, _ = adapted(chat_model)
    small = padded([9])
    model(**small, labels=small["input_ids"]).loss.backward()
    streamed = model.streamed
    fitter, _ = streamed._for_passes
    streamed._budget = fitter.peak(fitter.leanest()) + 2**20
    large = padded([1000] * 40)
    with pytest.raises(UserError, match=r"40,000 tokens.*needs .* GiB.*per_device_train_batch_size"):
        model(**large, labels=large["input_ids"])
    assert model(**small, labels=small["input_ids"]).loss.isfinite()


@pytest.fixture
def base(chat_model):
    return load(chat_model)[0]


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | options))


@pytest.mark.parametrize(
    ("misuse", "named"),
    [
        (lambda model: FastLanguageModel.get_peft_model(model, target_modules=["q_proj", "lm_head"]), "lm_head"),
        (lambda model: FastLanguageModel.get_peft_model(model, bias="all"), "bias"),
        (lambda model: FastLanguageModel.get_peft_model(with_lora(model)), "adapter already"),
        (lambda model: with_lora(model, use_dora=True), "stay on disk"),
        (lambda model: with_lora(model, lora_bias=True)(**padded()), "lora_bias"),
        (lambda model: with_lora(model, target_modules=["lm_head"])(**padded()), "lm_head"),
        (lambda model: with_lora(model, target_modules=["embed_tokens"])(**padded()), "embed_tokens"),
        (lambda model: with_lora(model).merge_and_unload(), "save_pretrained_merged"),
        (lambda model: model.requires_grad_()(**padded()), "requires_grad"),
        (lambda model: model.resize_token_embeddings(400), "Tokens cannot be added"),
        (lambda model: model.half(), "dtype="),
        (lambda model: model.save_pretrained("nowhere"), "nothing to save"),
        (lambda model: model(**padded(), output_hidden_states=True), "output_hidden_states"),
        (lambda model: model(**padded(), position_ids=torch.arange(5, 35)[None]), "position_ids"),
        (lambda model: model(torch.ones(1, 3).long(), torch.tensor([[1, 0, 1]])), "attention_mask"),
        (lambda model: model(**padded(), labels=padded()["input_ids"]), "labels on padding"),
        (lambda model: model(**padded([5]), labels=padded([5])["input_ids"]).logits.argmax(), "without labels"),
        (lambda model: model.push_to_hub_gguf("someone/model"), "save_pretrained_gguf"),
        (lambda model: model.generate(**padded([5]), position_ids=torch.arange(5)[None]), "position_ids"),
        (lambda model: model.generate(**padded([5]), num_beams=2), "num_beams"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(base, misuse, named):
    with pytest.raises(UserError, match=named):
        misuse(base)


@pytest.mark.parametrize("options", [{"fast_inference": True}, {"full_finetuning": True}, {"token": "hf_secret"}])
def test_loading_refuses_by_name_and_shows_no_value(chat_model, options):
    with pytest.raises(UserError, match=next(iter(options))) as refusal:
        load(chat_model, **options)
    assert "hf_secret" not in str(refusal.value)


def test_the_import_line_brings_in_no_torch():
    code = "import sys; from trickletune import FastLanguageModel; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
