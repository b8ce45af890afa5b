"""The environment of every test, and the fixtures that many share. docs/testing.md describes the tiers."""

import functools
import os
import signal
from unittest import mock

import pytest
from trickletune.engine.hardware.process import refuse_hub_kernels

from tests.support.gates import Gate
from tests.support.ports import UNUSED_PORT
from tests.support.windows_rules import enforced

pytest_plugins = ["tests.support.slow_tier"]

refuse_hub_kernels()  # as in a worker
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and threads that share a core crawl
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts would compile the source anew
os.environ["OLLAMA_HOST"] = f"127.0.0.1:{UNUSED_PORT}"  # never the developer's own
os.environ["TRICKLETUNE_USER_FOLDER"] = os.devnull  # nor the models in their Ollama and LM Studio
os.environ.pop("OLLAMA_MODELS", None)
# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Hypothesis also draws the constants of whichever of our modules happen to be imported. Even with a seed, its examples
# would then depend on the tests that ran before, and on every edit of the source. It has no setting for this.
mock.patch("hypothesis.internal.conjecture.providers.is_local_module_file", return_value=False).start()


@pytest.fixture(autouse=True)
def own_environment(tmp_path):
    """Give each test an empty app folder, in `tmp_path / "home"`, and undo the variables that get set while it runs.

    Gradio sets one when it builds a page. Left there, it would deny every later command its warm start.
    """
    with mock.patch.dict(os.environ, TRICKLETUNE_HOME=str(tmp_path / "home")):
        yield


@pytest.fixture
def gate(tmp_path_factory, monkeypatch):
    """Make a gate at which the test can hold the workers that it starts."""
    gate = Gate(tmp_path_factory.mktemp("gate"), monkeypatch)
    yield gate
    gate.open()


@pytest.fixture
def no_bf16_probe(monkeypatch):
    """Plan in fp32 in this process, which spares each empty app folder the seconds that timing bf16 takes."""
    monkeypatch.setattr("trickletune.engine.hardware.target.cpu_has_bf16", lambda: False)


@pytest.fixture
def windows_rules(tmp_path, tmp_path_factory):
    """Hold this test, and every process that it starts, to Windows' rules for files. See windows_rules.py."""
    with enforced(tmp_path_factory.mktemp("rules"), tmp_path) as rules:
        yield rules


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Give a function that returns the folder of a family's tiny random model. Tests share it, so never change it."""
    from tests.support.models import save_random_model

    @functools.cache
    def folder(family, **options):
        return save_random_model(tmp_path_factory.mktemp(family), family, **options)

    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Save a tiny Llama with a tokenizer and a chat template, and return its folder."""
    from tests.support.models import save_random_model
    from tests.support.tokenizers import make_tokenizer

    folder = tmp_path_factory.mktemp("models") / "tiny instruct é"
    save_random_model(folder, "llama", eos_token_id=None)
    make_tokenizer("smollm2").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    from tests.support.commands import write_jsonl

    rows = [{"question": f"What is number {number}?", "answer": "the sea"} for number in range(20)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "questions.jsonl", rows)
