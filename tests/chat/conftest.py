"""Trained runs to chat with. Their models write whole words, so that a reply's text gives its tokens back."""

import functools
import os
from unittest import mock

import pytest
from trickletune.engine.runs.folder import Run

from tests.support.commands import EXACT, trickletune, write_jsonl
from tests.support.models import save_random_model
from tests.support.tokenizers import make_tokenizer


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """Give a function that returns a run with checkpoints at updates 20 and 40. Tests share it, so never change it.

    At a low `lr` it has not learned to write yet, and any change to its prompt or its weights changes its reply.
    """

    @functools.cache
    def run(method="lora", family="llama", context=1024, lr=0.005):
        folder = tmp_path_factory.mktemp("talker")
        model = save_random_model(folder / "model", family, eos_token_id=None, max_position_embeddings=context)
        make_tokenizer("smollm2").save_pretrained(model)
        rows = [{"question": f"What is {number}?", "answer": f"It is {number} or so."} for number in range(20)]
        flags = ("--steps", 40, "--keep-every", 20, "--holdout", 0, "--lr", lr, "--batch", 4, "--method", method)
        data = write_jsonl(folder / "data.jsonl", rows)
        with mock.patch.dict(os.environ, TRICKLETUNE_HOME=str(folder / "home")):
            trickletune("train", "--model", model, "--data", data, "--out", folder / "run", *flags, *EXACT)
        return Run(folder / "run")

    return run
