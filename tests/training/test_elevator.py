"""The elevator and full training, in this process."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer
from trickletune.engine.errors import Paused, UserError
from trickletune.engine.export.trained_model import write_model
from trickletune.engine.planning.layout import Layout
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import continuation, rewind
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.tasks import no_progress
from trickletune.engine.training.block_store import BlockStore
from trickletune.engine.training.checkpoints import Checkpoints
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.store import read_tuned

from tests.support.base_weight_runs import train
from tests.support.models import FAMILIES, LAYERS, samples, stock_base, stock_loss, streamed
from tests.support.observer import Recorder


@pytest.fixture(autouse=True)
def without_a_chat_format(monkeypatch):
    """These models have no tokenizer, so their runs write a model as those on documents do: with no new template."""
    monkeypatch.setattr(
        "trickletune.engine.export.trained_model.Prompter.of_run", lambda *_: SimpleNamespace(continues=True)
    )


def weights(folder):
    return load_file(folder / "model.safetensors")


def decayed_names(module):
    return set(Trainer.get_decay_parameter_names(None, module))


def stock_adamw(module, weight_decay):
    """With the parameter groups of transformers' Trainer."""
    named, decayed = dict(module.named_parameters()), decayed_names(module)
    groups = [
        {
            "params": [named[name] for name in named if (name in decayed) == decays],
            "weight_decay": weight_decay * decays,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma3"])
def test_weight_decay_spares_what_transformers_trainer_spares(tiny, family):
    model, stock = streamed(tiny(family), spec=MasterSpec(everything=True)), stock_base(tiny(family))
    expected = dict(stock.named_parameters()).keys() - decayed_names(stock)
    assert model.master.undecayed == {model.meta_model.keys[name] for name in expected} != set()


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_run_decays_its_matrices_and_not_its_norms_or_biases(tiny, tmp_path, optimizer):
    for decay in (0, 1):
        values = {"method": "full", "steps": 1, "weight_decay": decay}
        train(tiny("qwen2"), tmp_path / str(decay), layout=Layout(optimizer=optimizer), **values)
    without, with_decay = weights(tmp_path / "0/model"), weights(tmp_path / "1/model")
    changed = {key for key in without if not torch.equal(without[key], with_decay[key])}
    assert changed == {key for key, value in without.items() if value.ndim == 2}


@pytest.mark.parametrize("method", ["elevator", "full"])
def test_the_result_equals_stock_adamw_on_the_same_blocks(tiny, tmp_path, method):
    """At a higher rate the losses are chaotic: stock's own differ by 2e-4 between fp32 and fp64."""
    recorder = train(tiny("llama"), tmp_path / "run", method=method, clip=0, lr=1e-3, weight_decay=0.3)
    stock, losses = stock_base(tiny("llama")), []
    arrivals = {event["step"]: event["trained"] for event in recorder.of("ride")}
    for step, rate in enumerate(recorder.of("step", "lr")):
        if step in arrivals:
            trained = stock if method == "full" else stock.model.layers[arrivals[step][0]]
            optimizer = stock_adamw(trained, weight_decay=0.3)
        stock.zero_grad()
        losses.append(stock_loss(stock, samples()))
        losses[-1].backward()
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    assert recorder.of("step", "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    result, before = (
        stock_loss(stock_base(each), samples()).item() for each in (tmp_path / "run/model", tiny("llama"))
    )
    assert result == pytest.approx(stock_loss(stock, samples()).item(), rel=1e-3)
    assert result < before - 1


def test_each_sweep_trains_every_block_with_a_schedule_for_each_stage(tiny, tmp_path):
    recorder = train(tiny("llama"), tmp_path / "run", save_every=1)
    visits = [(event["step"], event["sweep"], *event["trained"]) for event in recorder.of("ride")]
    assert visits == [(0, 1, 0), (2, 1, 1), (4, 1, 2), (6, 2, 0), (8, 2, 1), (10, 2, 2)]
    assert recorder.of("step", "lr")[-5:] == pytest.approx([3e-3] * 4 + [1.5e-3])
    assert len(list((tmp_path / "run" / "store").iterdir())) == LAYERS  # what no checkpoint needs has gone


def test_too_few_updates_say_how_far_it_got(tiny, tmp_path):
    assert (
        "ended at stage 2 of the elevator's 6"
        in train(tiny("llama"), tmp_path / "run", steps=2).of("note")[0]["message"]
    )


@pytest.mark.parametrize(
    ("family", "method", "layout"),
    [
        ("llama", "elevator", Layout(dtype="bf16", resident=3)),
        ("mixtral", "elevator", Layout(optimizer="adamw8bit", optimizer_on="host", direct=True)),
        ("gemma4_text", "full", Layout()),
    ],
)
def test_paused_at_any_point_it_ends_with_the_same_bytes_and_the_base_untouched(tiny, tmp_path, family, method, layout):
    base = tiny(family, dtype=torch.bfloat16)
    before, values = {path.name: path.read_bytes() for path in base.iterdir()}, {"method": method, "steps": 12}
    train(base, tmp_path / "unbroken", layout=layout, **values)
    for updates in (1, 1, 3, 2, 4):
        with pytest.raises(Paused):
            train(base, tmp_path / "run", Recorder(updates, Paused), layout, **values)
    train(base, tmp_path / "run", layout=layout, **values)
    resumed, unbroken = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "unbroken"))
    assert resumed == unbroken != before["model.safetensors"]
    assert {path.name: path.read_bytes() for path in base.iterdir()} == before


def test_a_damaged_block_in_the_store_falls_back_to_a_checkpoint_without_it(tiny, tmp_path):
    run = tmp_path / "run"
    train(tiny("llama"), run, save_every=1, steps=12)
    expected, [path] = weights(run / "model"), (run / "store").glob("*step-00000010*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert train(tiny("llama"), run, steps=12).of("step", "step") == [11, 12]
    torch.testing.assert_close(weights(run / "model"), expected, rtol=0, atol=0)


def test_a_block_file_of_the_same_update_with_other_weights_is_not_replaced(tiny, tmp_path):
    model = streamed(tiny("llama"), spec=MasterSpec(blocks=range(1)))
    store = BlockStore(model, tmp_path, tmp_path / "no checkpoint")
    [first] = store.write_trained_blocks(2, "seed")
    before = first.read_bytes()
    assert store.write_trained_blocks(2, "seed") == [first]
    next(iter(model.parameters.values())).data += 1
    [second] = store.write_trained_blocks(2, "seed")
    assert first.read_bytes() == before != second.read_bytes()


def test_updates_finer_than_the_models_format_survive(tiny, tmp_path):
    base, run = tiny("llama", dtype=torch.bfloat16), tmp_path / "run"
    train(base, run, lr=2e-5, sweeps=1, steps=3, save_every=1)
    for step in (1, 3):  # a block that was left, and the one that the run ended on
        key = f"model.layers.{step - 1}.mlp.up_proj.weight"
        start, exact = weights(base)[key].float(), read_span(read_tuned(Checkpoints(run).folder(step))[key])

        def kept(saved, start=start, change=exact - start):
            return float(((saved.float() - start) * change).sum() / change.square().sum())

        assert kept(exact.bfloat16()) < 0.2
        assert kept(weights(run / "model")[key]) == pytest.approx(1, abs=0.1)


def test_a_model_that_the_run_has_moved_on_from_is_not_its_result(tiny, tmp_path):
    run = Run(tmp_path / "run")
    with pytest.raises(Paused):
        train(tiny("llama"), run.folder, Recorder(6, Paused))
    write_model(run, tiny("llama"), run.last_checkpoint, no_progress)
    assert run.tuned_weights == run.model == run.folder / "model"
    (draft := run.folder / "checkpoints" / ".step-00000099.draft").mkdir()
    with pytest.raises(Paused):
        train(tiny("llama"), run.folder, Recorder(1, Paused))
    assert (run.model, run.tuned_weights.name, draft.exists()) == (None, "step-00000007", False)


def test_a_run_that_another_is_built_on_is_neither_deleted_nor_resumed(tiny, tmp_path):
    parent = Run(tmp_path / "home" / "runs" / "parent")
    train(tiny("llama"), parent.folder, steps=6)
    child = continuation(parent)
    child.events_file.touch()
    for action in (Run.delete, rewind):
        with pytest.raises(UserError, match=f"{child.folder.name} is built on"):
            action(parent)
    child.delete()
    parent.delete()
    assert not parent.folder.exists()


def test_a_change_of_stage_that_fails_loses_no_update(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("trickletune.engine.training.replica.Replica.enter_stage", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        train(tiny("llama"), tmp_path / "run")
    assert Checkpoints(tmp_path / "run").recover()[0].step == 2
