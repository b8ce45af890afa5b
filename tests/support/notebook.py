"""A notebook's model, and the same model and adapter in stock transformers + PEFT."""

import shutil

import torch
from peft import PeftModel

from tests.support.models import stock_base
from tests.support.tokenizers import make_tokenizer
from trickletune import FastLanguageModel


def with_tokenizer(folder, copy):
    shutil.copytree(folder, copy)
    make_tokenizer("smollm2").save_pretrained(copy)
    return copy


def load(folder, **options):
    return FastLanguageModel.from_pretrained(
        folder, **{"max_seq_length": 256, "device": "cpu", "dtype": torch.float32} | options
    )


def adapted(folder, is_new=False, loading=None, **options):
    """Return a model with an adapter, and its tokenizer. Unless it `is_new`, the adapter's B matrices are not zero."""
    model, tokenizer = load(folder, **loading or {})
    model = FastLanguageModel.get_peft_model(model, r=4, lora_alpha=8, **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name and not is_new:
                parameter.normal_(std=0.05)
    return model, tokenizer


def stock_twin(model, folder, scratch):
    model.save_pretrained(scratch / "twin")
    return PeftModel.from_pretrained(stock_base(folder), scratch / "twin", is_trainable=True, torch_device="cpu")


def trained(model, of=lambda parameter: parameter.detach()):
    return {name: of(each).cpu() for name, each in model.named_parameters() if each.requires_grad}


def gradients(model):
    return trained(model, lambda parameter: parameter.grad)
