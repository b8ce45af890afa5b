"""An estimate says "Fits" only of a run that `train` would start."""

import shutil

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.files import read_json_object, write_json
from trickletune.engine.places import choose_home
from trickletune.engine.units import GIB
from trickletune.engine.workers.verdicts import estimate

from tests.support.slow_tier import ENGINE, EXPORT, READERS
from trickletune import Settings, TrainingJob

LARGE = "Qwen/Qwen2.5-72B-Instruct"


@pytest.mark.parametrize(
    ("free_gib", "method", "fits"), [(68, "lora", False), (160, "lora", True), (160, "qlora", False)]
)
def test_the_download_the_4_bit_copy_and_the_run_must_fit_on_the_disk_together(monkeypatch, free_gib, method, fits):
    monkeypatch.setattr("trickletune.engine.files.disk_usage", lambda path: (500 * GIB, free_gib * GIB))
    monkeypatch.setattr("trickletune.engine.workers.verdicts.drive_of", lambda path: 1)
    monkeypatch.setattr("trickletune.engine.planning.planner.Planner.budget", 16 * GIB)
    plan = estimate(Settings(model=LARGE, method=method, seq_len=64, batch=1, rank=2, device="cpu"))
    assert (plan.fits, plan.verdict.startswith("Does not fit on the disk. The download with")) == (fits, not fits)


def test_a_storage_drive_that_is_gone_is_refused(chat_model, tmp_path):
    (tmp_path / "drive").mkdir()
    shutil.rmtree(choose_home(str(tmp_path / "drive")))
    with pytest.raises(UserError, match="Connect its drive"):
        estimate(Settings(model=chat_model), tokenise=False)


@pytest.mark.parametrize("lr", [0, 1e-30])
def test_a_learning_rate_that_changes_nothing_is_refused(chat_model, questions, tmp_path, lr):
    job = TrainingJob(Settings(model=chat_model, data=questions, lr=lr, out=tmp_path / "run"))
    for action in (job.plan, job.train):
        with pytest.raises(UserError, match="would learn nothing"):
            action()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x08" * 99, "is damaged"),
        (None, "has no model.safe"),
    ],
)
def test_a_folder_whose_weights_cannot_be_used_is_refused(chat_model, tmp_path, content, message):
    weights = shutil.copytree(chat_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(content) if content else weights.unlink()
    with pytest.raises(UserError, match=message):
        estimate(Settings(model=weights.parent))


def test_a_config_alone_or_a_gated_model_is_sized_but_not_called_ready(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    (tmp_path / "config only").mkdir()
    shutil.copy(chat_model / "config.json", tmp_path / "config only")
    for model, start in (
        (tmp_path / "config only", "It cannot be trained"),
        ("meta-llama/Llama-3.2-1B-Instruct", "It cannot be down"),
    ):
        plan = estimate(Settings(model=model, seq_len=64))
        assert (plan.fits, plan.verdict.startswith(start)) == (True, True)


@pytest.mark.slow(inputs=ENGINE, ignores=READERS + EXPORT)
@pytest.mark.parametrize(
    ("family", "message"), [("home_made", "needs code of its own"), ("t5", "cannot train"), ("cohere", None)]
)
def test_an_unlisted_family_is_tried_before_it_is_said_to_fit(chat_model, tmp_path, family, message):
    write_json(tmp_path / "config.json", read_json_object(chat_model / "config.json") | {"model_type": family})
    shutil.copy(chat_model / "model.safetensors", tmp_path)
    if message is None:
        assert estimate(Settings(model=tmp_path)).fits
    else:
        with pytest.raises(UserError, match=message):
            estimate(Settings(model=tmp_path))
