"""The speed benchmark's contenders start and really train. Their speed is never tested."""

import pytest
import torch

from benchmarks.contenders.job import Job
from benchmarks.contest import Contender, in_fastest_format, ours, run_once
from benchmarks.speed import trl
from tests.support.models import stock_base
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, READERS, RUN_FOLDER


@pytest.mark.slow(inputs=(*ENGINE, "benchmarks"), ignores=READERS + RUN_FOLDER + CHAT + EXPORT)
@pytest.mark.parametrize(
    "contender",
    [ours(), ours(dtype="int8"), trl(1, False), Contender("plain")],
    ids=["Trickletune", "int8", "TRL", "plain"],
)
def test_a_contender_learns_in_a_process_of_its_own(chat_model, tmp_path, monkeypatch, contender):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    ids = list(range(5, 25))
    example = {"input_ids": ids, "labels": ids}
    job = Job(model=str(chat_model), examples=[example] * 8, held_out=[example], batch=2, device="cpu", lr=1e-2)
    before = stock_base(chat_model)(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    if contender.module != "ours":
        contender = in_fastest_format(contender, job)
    assert run_once(contender, job).held_out_loss < before - 1
