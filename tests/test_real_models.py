"""A real model, downloaded if need be, from the first click to its answers in other programs."""

import re
import select
import socket

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from peft import PeftModel
from playwright.sync_api import expect
from trickletune.assets import ASSETS
from trickletune.engine.api.job import TrainedRun
from trickletune.engine.data.store import TokenStore
from trickletune.engine.inference.chat import LocalAnswerer, RunChat
from trickletune.engine.weights.finding import fetch_model

from benchmarks.export import Judge, reloaded
from benchmarks.notebook import run_notebook
from tests.support.browser import chart_points, leave_by, open_page, running_app, wait_for_points
from tests.support.commands import ROOT, events, trickletune
from tests.support.exports import AWKWARD
from tests.support.models import stock_base, stock_loss
from tests.support.programs import create_from_modelfile, llama_cpp, ollama, rendered_by_ollama
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, PLANNER, PRODUCT, READERS, RUN_FOLDER, TRAINER
from trickletune import Settings, TrainingJob

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is a bicycle?", "How do I look after a goldfish?")


def with_captain(test):
    """Mark a test that uses the `captain` run. All such tests share a process, so that the run is trained once."""
    slow = pytest.mark.slow(inputs=PRODUCT, ignores=READERS + RUN_FOLDER)
    for mark in (slow, pytest.mark.xdist_group("captain"), pytest.mark.timeout(1800)):
        test = mark(test)
    return test


def start_with_every_default(page):
    """Start a run with four clicks and nothing typed, and wait for its first update."""
    expect(page.locator("#computer")).to_contain_text("Ready to train on")
    leave_by(page, page.get_by_role("button", name="A ship's captain"))
    expect(page.locator("#data")).to_contain_text("80 of 80 rows are used")
    page.get_by_role("button", name="Next: choose a model").click()
    expect(page.locator("#estimate")).to_contain_text("Fits.")
    page.get_by_role("button", name="Next: train").click()
    expect(page.locator("#plan")).to_contain_text("Ready to train")
    page.get_by_role("button", name="Start training").click()
    wait_for_points(page, 1, timeout=600_000)


@pytest.fixture(scope="module")
def captain(tmp_path_factory):
    """Train the sample through the page, from an empty app folder and with no model on the computer."""
    folder = tmp_path_factory.mktemp("captain")
    own = {"TRICKLETUNE_HOME": str(folder / "home"), "HF_HUB_CACHE": str(folder / "hub")}
    with running_app(speed_tested=False, environment=own) as (address, _), open_page(address) as page:
        start_with_every_default(page)
        finished = "Finished. On examples it never saw, the loss fell"
        expect(page.locator("#status")).to_contain_text(finished, timeout=1_800_000)
        expect(page.get_by_role("button", name="Download the adapter")).to_be_visible()
        [run] = map(TrainedRun, (folder / "home" / "runs").iterdir())
        wait_for_points(page, len(events(run.folder, "step")))
        assert chart_points(page, trace=1) == [event["loss"] for event in events(run.folder, "eval")]
    return run


@with_captain
def test_the_first_journey_shows_the_held_out_loss_that_peft_finds(captain):
    assert max(event["done"] for event in events(captain.folder, "progress")) > 250e6  # the download
    store, settings = TokenStore(captain.data_folder), captain.settings
    held_out = store.read(store.split(settings.holdout, settings.seed)[1])
    tuned = PeftModel.from_pretrained(stock_base(fetch_model(SMALL)), captain.adapter)
    with torch.no_grad():
        after = stock_loss(tuned, held_out).item()
        with tuned.disable_adapter():
            before = stock_loss(tuned, held_out).item()
    first, *_, last = (event["loss"] for event in events(captain.folder, "eval"))
    assert after < before
    assert [first, last] == pytest.approx([before, after], rel=0.03)  # the device may compute in bf16


@pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + READERS + CHAT + EXPORT)
def test_the_first_journey_needs_no_network_once_the_model_is_on_disk(gate):
    gate.close_after_update(1)
    fetch_model(SMALL)
    with socket.create_server(("127.0.0.1", 0)) as hub:  # which would never answer
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with running_app(environment=own) as (address, _), open_page(address) as page:
            start_with_every_default(page)
            page.get_by_role("button", name="Stop and keep").click()
            expect(page.locator("#status")).to_contain_text("Stopped after")
        assert not select.select([hub], [], [], 0)[0]


@pytest.mark.slow(inputs=(*PRODUCT, "examples"), ignores=TRAINER + PLANNER + READERS)
def test_the_example_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "first_run.ipynb", 4)
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    shown = {
        kind: value
        for cell in notebook.cells
        for out in cell.get("outputs", [])
        for kind, value in out.get("data", {}).items()
    }
    training, held_out = shown["application/vnd.plotly.v1+json"]["data"]
    assert (len(training["y"]), held_out["y"][-1] < held_out["y"][0] / 2) == (12, True)
    assert re.search(r'<iframe[^>]*src="http://127\.0\.0\.1:\d+/"', shown["text/html"])


@pytest.mark.slow(inputs=(*ENGINE, "examples", "benchmarks/notebook.py"), ignores=READERS)
def test_the_example_notebook_for_trl_learns_within_its_budget(tmp_path):
    found = run_notebook(tmp_path, {"1.7B": "135M", "memory_gib=2": "memory_gib=1"})
    assert found["reply"].startswith("Beep! 9 + 8 =")
    assert found["peak_gib"] < 1
    assert (tmp_path / "robot" / "adapter_model.safetensors").is_file()


@with_captain
def test_the_persona_sample_with_every_default(captain):
    for prompt in PROMPTS:
        answer = trickletune("chat", captain.folder, "--prompt", prompt).stdout.strip()
        assert answer.startswith("Ahoy")
        assert answer.endswith("Arr!")
        assert answer.count("Arr!") == 1


@with_captain
def test_ollama_and_llama_cpp_answer_as_the_app_does(captain, tmp_path):
    [file] = captain.export("gguf", tmp_path / "gguf").path.glob("*.gguf")
    chat, model = RunChat(captain, captain.adapter, dtype="fp32"), fetch_model(SMALL)
    encoder, tuned = chat.prompter.format.encoder, PeftModel.from_pretrained(stock_base(model), captain.adapter)

    def check(prompt, ours, theirs):
        """Require the same reply, except that 16-bit weights may break a near tie the other way."""
        ours, theirs = ([*encoder.encode(text), chat.prompter.format.stop_id] for text in (ours, theirs))
        if ours != theirs:
            fork = next(at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
            logits = tuned(input_ids=torch.tensor([prompt + ours[:fork]])).logits[0, -1].detach()
            assert abs(logits[ours[fork]] - logits[theirs[fork]]) < 0.05

    with ollama(tmp_path / "ollama") as to_ollama, llama_cpp(file) as to_llama:
        create_from_modelfile(file.parent, "captain")
        assert to_llama("/tokenize", content=AWKWARD)["tokens"] == encoder.encode(AWKWARD)
        for prompt in PROMPTS:
            messages = [{"role": "user", "content": prompt}]
            ids = chat.prompter.ids(messages)
            [ours] = LocalAnswerer(chat, base=False).answer([messages], 200)
            jinja = encoder.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            assert rendered_by_ollama(to_ollama, "captain", messages) == jinja
            assert to_llama("/tokenize", content=jinja, add_special=True)["tokens"] == ids
            options = {"temperature": 0, "num_predict": 200}
            answer = to_ollama("/api/chat", model="captain", messages=messages, stream=False, options=options)
            assert (answer["done_reason"], answer["prompt_eval_count"]) == ("stop", len(ids))
            check(ids, ours, answer["message"]["content"])
            [choice] = to_llama("/v1/chat/completions", messages=messages, temperature=0, max_tokens=200)["choices"]
            assert choice["finish_reason"] == "stop"
            check(ids, ours, choice["message"]["content"])


@pytest.mark.slow(inputs=(*ENGINE, "benchmarks/export.py"), ignores=PLANNER + READERS + RUN_FOLDER + CHAT)
@pytest.mark.parametrize("own", [{"method": "qlora"}, {"lr": 2e-5}], ids=["qlora", "gentle"])
def test_a_reloaded_export_keeps_the_held_out_improvement(tmp_path, own):
    data, out = str(ASSETS / "samples" / "captain.jsonl"), str(tmp_path / "run")
    run = TrainingJob(Settings(model=SMALL, data=data, out=out, steps=3, batch=4, holdout=0.06, **own)).train()
    judge = Judge(run)
    assert judge.after < judge.before
    for kind in ("merged", "f16"):
        assert judge.kept(reloaded(run, kind, tmp_path / kind)) >= 0.95
