"""An exported Ollama template takes the caller's tools, and writes them, the calls and the results as training did."""

import json

import pytest
from trickletune.engine.export.gguf.prompt_template import decoded_prompt
from trickletune.engine.export.gguf.recipes import Prompts
from trickletune.engine.export.gguf.templates import go_template
from trickletune.engine.export.needs import Needs
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.weights.gguf.ollama_template import go_renderer

from tests.support import go_templates
from tests.support.exports import backend, export_here, save_chat_model, untrained_run
from tests.support.programs import create_from_modelfile, ollama, rendered_by_ollama
from tests.support.slow_tier import ENGINE, TRAINER
from tests.support.tokenizers import TEMPLATES, make_tokenizer
from tests.support.vocabularies import write_reciting_gguf

# Ollama sorts parameters and arguments by name, so here they already are.
TOOLS = json.loads(json.dumps(go_templates.TOOLS))
for tool in TOOLS:
    parameters = tool["function"]["parameters"]
    parameters["properties"] = dict(sorted(parameters["properties"].items()))
    parameters["properties"]["within"]["required"] = ["miles"]
    parameters["properties"]["year"] = {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "If known."}
ARGUMENTS = {"days": [1, 2.5], "more": {"a": None, "b": []}, "place": 'Caf\u00e9 "<1>"\n'}
CALL = {"function": {"name": "weather", "arguments": ARGUMENTS}}
TURNS = go_templates.TURNS | {
    "Q": {"role": "user", "content": "Is it warm?"},
    "C": {"role": "assistant", "content": "", "tool_calls": [CALL]},
    "P": {"role": "assistant", "content": "Both.", "tool_calls": [CALL, CALL]},
}


def run_with(tmp_path, template, **options):
    model = save_chat_model(tmp_path / "model", template=template, vocabulary="qwen2")
    run = untrained_run(tmp_path / "run", model, chat_format="template" if template else "plain", **options)
    return run, Prompter.of_run(run, model)


def chats(prompter, start, takes_several_calls=True):
    """Yield messages and tools, with the prompt that training gives them."""
    trials = [("Q", TOOLS), ("SQCR", TOOLS[:1]), ("QCRAQCRCR", TOOLS), ("QCR", None), ("SQAQ", None)]
    for letters, tools in trials + [("QPRR", TOOLS)] * takes_several_calls:
        messages = [TURNS[letter] for letter in letters]
        yield messages, tools, decoded_prompt(prompter, prompter.ids(messages, tools=tools)).removeprefix(start)


def test_the_callers_tools_replace_the_runs_own_however_many_those_are(tmp_path):
    _, prompter = run_with(tmp_path, "qwen3", shared={"tools": TOOLS[1:] * 15}, system_prompt="Ahoy.")
    prompt = Prompts(prompter, None, Needs()).template
    assert prompt.tools.tag == "<tool_call>"
    assert prompt.render(["Hi"]).count('"name": "tide"') == 15


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5"])
def test_tools_calls_and_results_are_written_as_in_training(tmp_path, template):
    _, prompter = run_with(tmp_path, template)
    prompt = Prompts(prompter, None, Needs()).template
    render = go_renderer(go_template(prompt))
    for messages, tools, expected in chats(prompter, prompt.start):
        assert render(messages=messages, tools=tools) == expected


def test_a_format_whose_calls_are_not_json_takes_no_tools_and_the_export_says_so(tmp_path):
    run, _ = run_with(tmp_path, "qwen3")
    tokenizer = make_tokenizer("qwen3", backend("qwen2"))
    tokenizer.chat_template = (TEMPLATES / "qwen3_coder.jinja").read_text(encoding="utf-8")
    tokenizer.save_pretrained(tmp_path / "model")
    assert "a program cannot pass tools" in " ".join(export_here(run, "gguf", tmp_path / "out")["notes"])
    assert ".Tools" not in (tmp_path / "out" / "Modelfile").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as post:
        yield post


@pytest.mark.slow(inputs=ENGINE, ignores=TRAINER)
@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("smollm2", {}),
        ("qwen3", {"system_prompt": "Ahoy.", "shared": {"tools": TOOLS[1:]}}),
        ("llama3_1", {}),
        ("gemma3", {}),
        (None, {}),
    ],
)
def test_ollama_renders_them_so_and_parses_the_call_that_was_taught(tmp_path, server, template, options):
    run, prompter = run_with(tmp_path, template, **options)
    prompt, chat_format, name = Prompts(prompter, None, Needs()).template, prompter.format, template or "plain"
    taught = chat_format.adapt([TURNS["Q"], TURNS["C"]], TOOLS)
    _, reply = chat_format.exchange_ids(taught.messages[:-1], taught.messages[-1], taught.tools)
    export_here(run, "gguf", tmp_path / "out")
    write_reciting_gguf(tmp_path / "out" / "tuned-f16.gguf", chat_format.encoder.decode(reply[:-1]))
    create_from_modelfile(tmp_path / "out", name)
    assert "tools" in server("/api/show", model=name)["capabilities"]
    for messages, tools, expected in chats(prompter, prompt.start, template != "llama3_1"):
        assert rendered_by_ollama(server, name, messages, tools=tools) == expected
    answer = server("/api/chat", model=name, messages=[TURNS["Q"]], tools=TOOLS, stream=False)["message"]
    [call] = answer["tool_calls"]
    assert (answer["content"], call["function"]["name"], call["function"]["arguments"]) == ("", "weather", ARGUMENTS)
