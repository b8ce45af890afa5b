import itertools
import math

import pytest
import torch
from safetensors.torch import load_file
from trickletune.engine.data.order import Order
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import Stopped, UserError
from trickletune.engine.training.optimizer import learning_rate

from tests.support.models import stock_base, stock_loss, stock_with_adapter, streamed, worst_error
from tests.support.observer import Recorder, trainer


def test_a_run_equals_a_stock_training_loop(tiny, tmp_path):
    model, recorder = streamed(tiny("llama"), pass_tokens=45), Recorder()
    stock = stock_with_adapter(model, stock_base(tiny("llama")), tmp_path)
    run, settings = trainer(model, tmp_path, recorder, clip=0.5, save_every=2)
    run.train()

    named = {name.replace(".default.", "."): p for name, p in stock.named_parameters() if p.requires_grad}
    adam, store = torch.optim.AdamW(named.values(), weight_decay=0.1), TokenStore(tmp_path)
    training, held_out = store.split(0.2, 0)
    losses, tokens, evals = [], [], [stock_loss(stock, store.read(held_out)).item()]
    for step, indices in enumerate(itertools.islice(Order(training, store.sources, [None], 0).updates(3), 5), 1):
        loss = stock_loss(stock, store.read(indices))
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(named.values(), 0.5) > 0.5
        adam.param_groups[0]["lr"] = learning_rate(settings, step, 5)
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())
        tokens.append(store.lengths[indices].sum())
    evals.append(stock_loss(stock, store.read(held_out)).item())

    assert recorder.of("step", "loss") == pytest.approx(losses, rel=1e-4)
    assert recorder.of("step", "tokens") == tokens
    assert recorder.of("eval", "loss") == pytest.approx(evals, rel=1e-4)
    assert recorder.of("eval", "perplexity") == pytest.approx([math.exp(loss) for loss in evals], rel=1e-3)
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert worst_error(saved, {name: p.detach() for name, p in named.items()}, 42) <= 1e-4
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        f"step-0000000{step}" for step in (2, 4, 5)
    ]


def test_fp16_repeats_an_overflowing_update_at_a_smaller_scale(tiny, tmp_path):
    norms = {}
    for dtype in ("fp32", "fp16"):
        (tmp_path / dtype).mkdir()
        recorder = Recorder()
        run, _ = trainer(streamed(tiny("llama"), dtype=dtype), tmp_path / dtype, recorder, steps=2)
        if dtype == "fp16":
            run._loss_scale.value = 2.0**26
        run.train()
        norms[dtype] = recorder.of("step", "grad_norm")
    assert 1 < run._loss_scale.value < 2.0**26
    assert norms["fp16"] == pytest.approx(norms["fp32"], rel=0.02)


def test_persistent_nan_ends_the_run_with_advice(tiny, tmp_path):
    model, recorder = streamed(tiny("llama")), Recorder()
    model.blocks[0].input_layernorm.weight[0] = math.nan
    with pytest.raises(UserError, match=r"broke down at update 3.*new run with a lower learning rate"):
        trainer(model, tmp_path, recorder)[0].train()
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize("cause", [Stopped, MemoryError])
def test_a_stop_or_a_failure_keeps_the_adapter_of_the_last_whole_update(tiny, tmp_path, cause):
    with pytest.raises(cause):
        trainer(streamed(tiny("llama")), tmp_path, Recorder(2, cause), save_every=2)[0].train()
    files = [tmp_path / folder / "adapter_model.safetensors" for folder in ("adapter", "checkpoints/step-00000002")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_stop_is_heard_by_a_rank_with_no_examples_of_its_own(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("trickletune.engine.training.replica.Replica.accumulate", lambda *_: {"loss": 1.0})
    recorder = Recorder(stop_after=2)
    with pytest.raises(Stopped):
        trainer(streamed(tiny("llama")), tmp_path, recorder, holdout=0)[0].train()
    assert recorder.of("step", "step") == [1, 2]
