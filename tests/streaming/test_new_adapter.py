"""A new adapter is, bit for bit, the one that PEFT would make from the same seed."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from trickletune.engine.planning.layout import Layout
from trickletune.engine.streaming.adapter import AdapterSpec
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.model import StreamedModel

from tests.support.models import FAMILIES, stock_base
from tests.support.wrappers import save_wrapper, stock_wrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
CHOSEN = ("task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "trainable_token_indices")


def saved_config(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    targets = config["target_modules"]  # which PEFT writes in the order of a set
    config["target_parameters"] = config["target_parameters"] or None  # for some mixtures, PEFT spells none as []
    return config | {"target_modules": targets if isinstance(targets, str) else sorted(targets)}


def check_against_peft(folder, stock, scratch, spec):
    adapter = StreamedModel(folder, Layout(tile_weights=4096), Device(), spec).adapter
    adapter.save(scratch / "ours", str(folder))
    config = saved_config(scratch / "ours")
    torch.manual_seed(spec.seed)
    tuned = get_peft_model(stock, LoraConfig(**{name: config[name] for name in CHOSEN}))
    tuned.save_pretrained(scratch / "peft", save_embedding_layers=False)

    assert config == saved_config(scratch / "peft")
    ours, theirs = (load_file(scratch / name / "adapter_model.safetensors") for name in ("ours", "peft"))
    assert len(ours) >= 12
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for name, layer in stock.named_modules():
        if isinstance(layer, LoraLayer):
            assert adapter.lora(name).scale == layer.scaling["default"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_adapter_is_pefts(tiny, tmp_path, family):
    check_against_peft(tiny(family), stock_base(tiny(family)), tmp_path, AdapterSpec(rank=4, alpha=8, seed=5))


@pytest.mark.parametrize("tied", [False, True])
def test_so_is_one_with_other_choices_and_trained_tokens(tiny, tmp_path, tied):
    folder = tiny("llama", tie_word_embeddings=tied)
    spec = AdapterSpec(rank=3, alpha=2.5, targets="attention", rslora=True, dropout=0.1, tokens=(9, 2))
    check_against_peft(folder, stock_base(folder), tmp_path, spec)


def test_so_is_one_that_must_leave_out_a_vision_tower(tmp_path):
    folder = save_wrapper(tmp_path / "model", "llava")
    check_against_peft(folder, stock_wrapper(folder), tmp_path, AdapterSpec(rank=4))
