"""What an export carries for its task, in the real Ollama and llama.cpp, and its score in Ollama."""

from unittest import mock

import pytest
from transformers import GenerationConfig
from trickletune.engine.api.exporting import score_in_ollama
from trickletune.engine.api.job import TrainedRun
from trickletune.engine.data.encoder import load_encoder
from trickletune.engine.errors import Stopped
from trickletune.engine.export.exporting import notes_on_needs
from trickletune.engine.export.for_ollama import export_for_ollama
from trickletune.engine.export.gguf.prompt_template import conversation
from trickletune.engine.export.needs import Needs, needs_of
from trickletune.engine.export.ollama import model_names
from trickletune.engine.export.ollama_answerer import OllamaAnswerer
from trickletune.engine.export.request import Exported, Request
from trickletune.engine.files import write_json
from trickletune.engine.generation.options import Sampling
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.planning.estimate import exact_planner
from trickletune.engine.runs.examples import adopt_examples
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings, Source
from trickletune.engine.weights.ollama_store import require_in_ollama
from trickletune.ui.export.actions import RunExports
from trickletune.ui.export.choices import Choices

from tests.support.commands import as_flags, trickletune, write_jsonl
from tests.support.data import exchange
from tests.support.exports import export_here, save_chat_model, untrained_run
from tests.support.ggufs import save_gguf
from tests.support.programs import create_chat_model, create_from_modelfile, llama_cpp, ollama, rendered_by_ollama
from tests.support.slow_tier import ENGINE, PLANNER, READERS
from tests.support.sorting import LEARNING, notes, write_csv

slow = pytest.mark.slow(inputs=(*ENGINE, "ui/export"), ignores=READERS + PLANNER)
pytestmark = pytest.mark.xdist_group("task needs")
CLASSIFIER = Needs("a label", last_question_only=True)
CHAT = conversation(["One fish", "fish", "Two birds", "bird", "A lion"])
SYSTEM = {"role": "system", "content": "Sort it."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("needs") / "model")
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.7, "top_p": 0.8})
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with ollama(home) as post, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(home / "models"))
        yield post


def parameters_in_ollama(server, name):
    return dict(line.split(None, 1) for line in server("/api/show", model=name)["parameters"].splitlines())


def as_trained(run, model, messages):
    prompter = Prompter.of_run(run, model)
    return prompter.format.encoder.decode(prompter.ids(messages))


def test_a_merged_model_is_greedy_only_if_its_task_needs_that(model, tmp_path):
    run = untrained_run(tmp_path / "run", model)
    for name, needs in (("chat", Needs()), ("sorter", CLASSIFIER)):
        export_here(run, "merged", tmp_path / name, needs=needs)
    chat, sorter = (GenerationConfig.from_pretrained(tmp_path / name) for name in ("chat", "sorter"))
    assert (chat.do_sample, chat.temperature, chat.top_p) == (True, 0.7, 0.8)
    assert (sorter.do_sample, sorter.temperature, sorter.top_p, sorter.eos_token_id) == (
        False,
        0,
        None,
        chat.eos_token_id,
    )
    sorter.save_pretrained(tmp_path / "saved again")


@pytest.mark.parametrize(("written", "words"), [({"template": "..."}, "leaves out"), (None, "start a new chat")])
def test_the_report_credits_the_template_only_if_one_was_written(written, words):
    *_, note = notes_on_needs(CLASSIFIER, "gguf", mock.Mock(written=written))
    assert words in note


@slow
@pytest.mark.usefixtures("no_bf16_probe")
def test_the_needs_follow_from_the_runs_examples(model, tmp_path):
    def needs(name, rows, *sources):
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        settings = Settings(model=model, data=data, sources=sources, out=tmp_path / name)
        adopt_examples(run := Run.create(settings), exact_planner(settings)[1].folder, [])
        return needs_of(run)

    labelled = [exchange(*pair) for pair in notes(30)]
    from_a_chat = write_jsonl(tmp_path / "corrections.jsonl", [{"messages": [*CHAT, labelled[0]["messages"][1]]}])
    assert needs("labels", labelled, Source(path=from_a_chat, corrections=True)) == CLASSIFIER
    follow_up = {"messages": conversation(["Add 1 and 1.", "That is 2", "And 1?", "That is 3"])}
    sums = [exchange(f"Double {n}.", f"Twice {n} is {2 * n}") for n in range(30)]
    assert needs("sums", [*sums, follow_up]) == Needs("a number", last_question_only=False)
    assert needs("talk", [exchange(f"Who is {text}?", f"Ask {text} yourself.") for text, _ in notes(30)]) == Needs()
    (tmp_path / "labels" / "data" / "details.jsonl").write_text("{")
    assert "examples are damaged" in needs_of(Run(tmp_path / "labels")).problem


@slow
def test_ollama_and_llama_cpp_sort_the_last_message_at_a_temperature_of_0(model, tmp_path, server):
    run = untrained_run(tmp_path / "run", model, system_prompt="Say its kind.")
    export_here(run, "gguf", tmp_path / "out", needs=CLASSIFIER)
    create_from_modelfile(tmp_path / "out", "by-hand")
    assert parameters_in_ollama(server, "by-hand")["temperature"] == "0"
    with llama_cpp(tmp_path / "out" / "tuned-f16.gguf") as post:
        for system in ([], [SYSTEM]):
            expected = as_trained(run, model, [*system, CHAT[-1]])
            assert rendered_by_ollama(server, "by-hand", [*system, *CHAT]) == expected
            assert post("/apply-template", messages=[*system, *CHAT])["prompt"] == expected
        assert post("/completion", prompt="A lion", n_predict=1)["generation_settings"]["temperature"] == 0

    answerer, twice = OllamaAnswerer("by-hand"), [CHAT[-1:], CHAT]
    assert len(set(answerer.answer(twice, 8))) == 1
    sampled = Sampling(temperature=1.5, seed=1)
    assert len(set(answerer.answer(twice, 8, sampled))) == 2

    further = untrained_run(tmp_path / "further", tmp_path / "out" / "tuned-f16.gguf")
    prompt, reply = Prompter.of_run(further, tmp_path / "out" / "tuned-f16.gguf").format.exchange_ids(
        CHAT[:1], CHAT[1], None
    )
    assert load_encoder(model).decode(prompt + reply) == as_trained(run, model, CHAT[:1]) + "fish<|im_end|>"


@slow
@pytest.mark.parametrize("last_only", [False, True])
def test_the_task_overrides_the_users_own_model_in_ollama(model, tmp_path, server, last_only):
    base, name = f"theirs-{last_only}", f"ours-{last_only}"
    save_gguf(tmp_path / "base.gguf", model)
    given = {"temperature": 0.9, "repeat_penalty": 1.3, "presence_penalty": 1.5, "top_k": 7}
    create_chat_model(tmp_path, base, **given)
    run = untrained_run(tmp_path / "run", manifest := require_in_ollama(base).manifest)

    def export(request, on_status):
        findings = export_here(run, request.format, request.out, needs=Needs("JSON", last_only))
        return Exported(**findings, path=request.out, size=0)

    request = Request(run=run.folder, format="gguf-adapter", out=tmp_path / "out")
    export_for_ollama(request, f"{name}-button", export, lambda _: None)
    create_from_modelfile(tmp_path / "out", f"{name}-file")
    for added in (f"{name}-button", f"{name}-file"):
        found = parameters_in_ollama(server, added)
        assert [found[key] for key in given] == ["0", "1", "0", "7"]
        assert rendered_by_ollama(server, added, CHAT) == as_trained(run, manifest, CHAT[-1:] if last_only else CHAT)


@slow
def test_a_classifier_is_scored_in_ollama_and_stays_there_if_that_fails(model, tmp_path, server):
    data = write_csv(tmp_path / "notes.csv", [("text", "label"), *notes(120)])
    save_gguf(tmp_path / "base.gguf", model)
    create_chat_model(tmp_path, "base")
    trickletune("train", "--model", "ollama:base", "--data", data, "--out", tmp_path / "run", *as_flags(LEARNING))
    run = TrainedRun(tmp_path / "run")
    printed = trickletune("export", run.folder, "--ollama", "unscored", "--quant", "f16").stdout
    assert "Each of its replies is a label, so its temperature is set to 0" in printed
    assert printed.splitlines()[-1].endswith("The run has no scorecard to compare that with. Score the run to get one.")

    card, added = run.score(), run.add_to_ollama("sorter")
    assert added.score.metrics["accuracy"] == added.score.here == card.tuned["written_accuracy"] > 0.9
    assert added.notes[0].startswith(f"In Ollama, it gets {round(added.score.here * card.examples)} of {card.examples}")
    untuned = run.add_to_ollama("untuned", strength=0)
    assert (untuned.score.metrics["accuracy"], untuned.score.is_as_good) == (0, False)

    failed = score_in_ollama(run, "missing", Exported(path=tmp_path, size=0))
    assert (failed.score, failed.notes[0].partition(" (")[0]) == (
        None,
        "It was not scored in Ollama. Ollama could not answer",
    )

    def cancel_while_scoring(status):
        if "Scoring" in status.message and status.total:
            raise Stopped

    report = RunExports(run).add_to_ollama(Choices(quant="f16", name="cancelled"), cancel_while_scoring)
    assert "Added to Ollama. Choose cancelled there" in report
    assert "You cancelled its scoring there." in report
    assert {"unscored", "sorter", "cancelled"} <= model_names()
