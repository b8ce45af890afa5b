"""A notebook's model on a GPU, given tensors on the host or on the GPU."""

import pytest
import torch

from tests.notebook.test_model import padded
from tests.support.models import worst_error
from tests.support.notebook import adapted, gradients, stock_twin

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("on_host", [True, False])
def test_it_trains_and_generates_as_stock_peft_does(chat_model, tmp_path, monkeypatch, target, device, on_host):
    monkeypatch.setattr("trickletune.engine.notebook.loading.find_target", lambda name: target)
    model, _ = adapted(chat_model)
    stock, batch = stock_twin(model, chat_model, tmp_path), padded()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    place = "cpu" if on_host else model.device
    model(**{name: each.to(place) for name, each in batch.items()}).loss.backward()
    stock(**batch).loss.backward()
    assert worst_error(gradients(model), gradients(stock), 42) <= 1e-3
    prompt = batch["input_ids"][:, :9]
    assert torch.equal(
        model.generate(prompt.to(place), max_new_tokens=5).cpu(), stock.generate(prompt, max_new_tokens=5)
    )
