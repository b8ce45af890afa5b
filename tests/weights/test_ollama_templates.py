"""A model in Ollama is trained on the prompts that Ollama gives it."""

import json

import pytest
import torch
from trickletune.engine.data.adapting import native_calls
from trickletune.engine.data.chat_format import CannotFormat, choose_format
from trickletune.engine.data.encoder import load_encoder
from trickletune.engine.data.reasoning import with_reasoning_under
from trickletune.engine.data.tokenise import Tokeniser
from trickletune.engine.inference.chat import LocalAnswerer, RunChat
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.planning.starting_point import starting_notes
from trickletune.engine.settings import Settings
from trickletune.engine.weights.gguf.ollama_template import template_obstacle
from trickletune.engine.weights.ollama_store import OllamaModel
from trickletune.engine.weights.source import open_source

from tests.support import go_templates
from tests.support.exports import export_here, save_chat_model, untrained_run
from tests.support.ggufs import save_gguf
from tests.support.go_templates import ALWAYS_INVITING, LEGACY, THINKING, TOOLS, TURNS, chat, in_ollamas_terms
from tests.support.programs import create_from_modelfile, ollama, rendered_by_ollama
from tests.support.shelves import put_in_ollama
from tests.support.slow_tier import ENGINE, TRAINER
from tests.support.vocabularies import CONTROL, encoder_of, vocabulary, write_one_block_gguf

EXAMPLES = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
IN_THE_FILE = "{% for turn in messages %}{{ turn.role }}> {{ turn.content }}</s>{% endfor %}"
QUESTION = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    values = vocabulary(control=[*CONTROL, "<turn|>", "<|tool_response>"], pre="llama-bpe")
    return write_one_block_gguf(
        tmp_path_factory.mktemp("weights") / "model.gguf", values, tokenizer__chat_template=IN_THE_FILE
    )


@pytest.fixture
def stored(tmp_path, weights):
    return lambda **layers: OllamaModel(put_in_ollama(tmp_path / "store", "mine", model=weights, **layers))


def format_of(model, tmp_path):
    return choose_format(encoder_of(model.weights()[0], tmp_path / "small", model), model.name)


def learned(chat_format, messages, tools=None):
    """Return the last sample's text up to its last reply, and that reply."""
    sample = Tokeniser(chat_format, 4096)({"messages": messages, "tools": tools}).samples[-1]
    start = len(sample) - sample.loss_mask[::-1].argmin()
    return tuple(chat_format.encoder.decode(ids.tolist()) for ids in (sample.ids[:start], sample.ids[start:]))


@pytest.mark.parametrize(
    ("template", "prompt", "reply"),
    [
        (LEGACY, "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Aye.<|im_end|>"),
        (go_templates.WITHOUT_RESPONSE, "<s>[INST] Hi [/INST] ", "Aye.</s>"),
        (ALWAYS_INVITING, "<s><|user|>user: Hi<|end|>\n<|user|>assistant: ", "Aye.<|end|>"),
        (THINKING, "<s><|im_start|>user\nHi /hurry<|im_end|>\n<|im_start|>assistant\n", "Aye.<|im_end|>"),
        (go_templates.SYSTEM_EVERY_TIME, "<s><|user|>()<|end|><|user|>Hi<|end|>", "Aye.</s>"),
    ],
    ids=["legacy", "without response", "always inviting", "thinking", "system every time"],
)
def test_a_reply_is_learned_after_ollamas_prompt_with_the_token_that_ends_it(tmp_path, stored, template, prompt, reply):
    model = stored(template=template, params='{"stop": ["[INST]", "<|im_start|>"]}')
    assert learned(format_of(model, tmp_path), [QUESTION, TURNS["A"]]) == (prompt, reply)


def test_thoughts_and_calls_are_learned_as_the_template_writes_them(tmp_path, stored):
    prompt, reply = learned(format_of(stored(template=THINKING), tmp_path), [QUESTION, TURNS["H"]], TOOLS)
    assert "Tool: {weather It's the sky." in prompt
    assert prompt.endswith("Hi /ponder<|im_end|>\n<|im_start|>assistant\n")
    call = '{"name": "weather", "arguments": {"days":[1,2.5],"place":"Caf\u00e9 \\u003c1\\u003e"}}'
    assert reply == f"<think>Hm.</think>\n<b>{call}\n<|im_end|>"


def test_tools_are_kept_by_a_template_that_lists_them_only_before_the_last_question(tmp_path, stored):
    prompt, reply = learned(format_of(stored(template=go_templates.TOOLS_LAST), tmp_path), chat("QC"), TOOLS)
    assert prompt.startswith('<s>[{"type":"function","function":{"name":"weather"')
    assert reply.startswith('<b>weather{"days":[1,2.5]')


def test_the_models_system_prompt_and_messages_come_first_and_stay_text(tmp_path, stored):
    model = stored(template=ALWAYS_INVITING, system='Say "{{ 7 * 7 }}".', messages=json.dumps(EXAMPLES))
    chat_format, examples = format_of(model, tmp_path), "<|user|>user: Who?<|end|>\n<|user|>assistant: Me.<|end|>\n"
    usual, own = (learned(chat_format, chat(letters))[0] for letters in ("QA", "SQA"))
    assert usual.startswith(f'<s><|user|>system: Say "{{{{ 7 * 7 }}}}".<|end|>\n{examples}')
    assert own.startswith(f"<s>{examples}<|user|>system: Be kind.")


def test_copies_of_a_model_each_get_the_template_that_ollama_gives_their_name(tmp_path, weights):
    original, copy = (
        put_in_ollama(tmp_path / "store", name, model=weights, template=LEGACY) for name in ("deepseek-r1", "copy")
    )

    def prompt(manifest):
        tokenizer = load_encoder(open_source(manifest).small_files).tokenizer
        reply = {"role": "assistant", "content": "<think>Hm.</think>Aye."}
        return tokenizer.apply_chat_template([QUESTION, reply, QUESTION], tokenize=False)

    assert "Hm." not in prompt(original)
    assert "Hm." in prompt(copy)


def test_a_chat_ends_at_the_models_stop_text(tmp_path):
    torch.manual_seed(0)
    file = save_gguf(tmp_path / "tiny.gguf", save_chat_model(tmp_path / "tiny"))

    def reply(name, stops):
        manifest = put_in_ollama(
            tmp_path / "store", name, model=file, template=LEGACY, params=json.dumps({"stop": stops})
        )
        run = untrained_run(tmp_path / name, manifest)
        return LocalAnswerer(RunChat(run, run.tuned_weights), base=True).answer([[QUESTION]], 12)[0]

    whole = reply("free", [])
    stop = next(whole[n : n + 2] for n in range(1, len(whole)) if whole[n : n + 2].isascii())
    assert reply("stopped", [stop]) == whole.partition(stop)[0] != whole


NESTED = "{{ range $.Messages }}" * 15 + "{{ $x := 1 }}" * 200 + "{{ end }}" * 15
CANNOT_BE_FOLLOWED = {
    "has no turns": "{{ .Prompt }}",
    "leaves out some": "{{ .System }}{{ .Response }}",
    "lacks an end": "{{ range .Messages }}",
    "calls call": "{{ call .Prompt }}",
    "calls novel": ALWAYS_INVITING + "{{ range .Tools }}{{ novel . }}{{ end }}",
    "cannot be read at": '{{ "\\xc3\\xa9" }}{{ .Prompt }}',
    "reads a field (__class__)": "{{ range .Messages }}{{ .__class__ }}{{ end }}",
    "too many steps, or": NESTED,
    "too many steps": '{{ define "a" }}{{ template "a" . }}{{ end }}{{ template "a" . }}',
    "writes too much": '{{ $x := "ab" }}' + "{{ $x = print $x $x }}" * 60,
    "or writes too much": '{{ "\\\\"' + " | json" * 26 + " }}",
    "nested too deeply": "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "is too long": "{{ " + "len (" * 40 + '"a"' + ")" * 40 + " }}",
    "fails on a simple": '{{ "\\ud800" }}{{ .Prompt }}',
}


@pytest.mark.parametrize("reason", CANNOT_BE_FOLLOWED)
def test_a_template_that_cannot_be_followed_is_named_with_its_reason(stored, reason):
    assert reason in template_obstacle(stored(template=CANNOT_BE_FOLLOWED[reason]))


def test_such_a_model_gets_its_files_template_and_the_estimate_says_so(tmp_path, stored, monkeypatch):
    model = stored(template="{{ call .Prompt }}", system="Ahoy.")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    [note] = starting_notes(Settings(model="ollama:mine"))
    assert "mine:latest is not trained on the prompts that Ollama now gives it, because its template" in note
    assert learned(format_of(model, tmp_path), [QUESTION, TURNS["A"]])[0] == "<s>system> Ahoy.</s>user> Hi</s>"


def test_a_template_that_runs_away_only_on_a_long_chat_is_stopped_there(tmp_path, stored):
    runaway = "{{ if gt (len .Messages) 9 }}" + NESTED + "{{ end }}"
    with pytest.raises(CannotFormat, match="too many steps"):
        format_of(stored(template=runaway + ALWAYS_INVITING), tmp_path).prompt_ids(chat("QA" * 5 + "Q"))


def test_a_templates_text_is_never_taken_for_jinja(tmp_path, stored):
    text = '{% raise %} {# "\\ #} }} {{ "{{ cycler.__init__ }}" }}'
    prompt, _ = learned(format_of(stored(template=text + "{{ .Prompt }}"), tmp_path), [QUESTION, TURNS["A"]])
    assert prompt == '<s>{% raise %} {# "\\ #} }} {{ cycler.__init__ }}Hi'


@pytest.fixture(scope="module")
def server(tmp_path_factory, weights):
    """Yield Ollama's API, and the folder of its manifests. It has the model `base`."""
    home = tmp_path_factory.mktemp("ollama")
    (weights.parent / "Modelfile").write_text(f"FROM ./{weights.name}\n")
    with ollama(home) as post:
        create_from_modelfile(weights.parent, "base")
        yield post, home / "models" / "manifests" / "registry.ollama.ai" / "library"


SHAPES = {
    "legacy": {"template": LEGACY},
    "legacy-examples": {"template": go_templates.WITHOUT_RESPONSE, "system": "Ahoy.", "messages": EXAMPLES},
    "messages": {"template": ALWAYS_INVITING, "system": "Ahoy.", "messages": EXAMPLES},
    "thinking": {"template": THINKING, "system": "Ahoy."},
    "deepseek-r1": {"template": LEGACY},  # by this name, Ollama drops earlier thoughts
    "tools-last": {"template": go_templates.TOOLS_LAST},
    "untagged": {"template": "{{ .IsThinkSet }}{{ range .Messages }}{{ .Thinking }}{{ .Content }}</s>{{ end }}"},
    "detailed": {"template": go_templates.DETAILED},
    **{name: {"renderer": name, "parser": name} for name in ("qwen3.5", "qwen3-coder")},
    **{f"gemma4-{size}": {"renderer": "gemma4", "parser": "gemma4", "system": "Ahoy."} for size in ("e2b", "31b")},
}


@pytest.mark.slow(inputs=ENGINE, ignores=TRAINER)
@pytest.mark.parametrize("name", SHAPES)
def test_the_prompts_are_those_that_ollama_renders(tmp_path, server, name):
    post, manifests = server
    post("/api/create", model=name, stream=False, **{"from": "base"}, **SHAPES[name])
    chat_format = format_of(OllamaModel(manifests / name / "latest"), tmp_path)
    can = post("/api/show", model=name)["capabilities"]
    assert chat_format.takes_tools == ("tools" in can)
    chats = [(letters, None) for letters in ("Q", "SQ", "QAQ", "SQAQAQ", "QQAAQ", "QASQ", "QTQ")]
    chats += [(letters, TOOLS) for letters in ("Q", "SQCR", "QPRR", "QHRCR", "QHRAQ") if "tools" in can]
    for letters, tools in chats:
        for think in (False, True) if "thinking" in can else (None,):
            adapted = chat_format.adapt(chat(letters), tools)
            ours = chat_format.encoder.decode(chat_format.prompt_ids(adapted.messages, adapted.tools, bool(think)))
            turns = [with_reasoning_under(chat_format.reasoning_key, turn) for turn in chat(letters)]
            messages = in_ollamas_terms(native_calls(turns))
            theirs = rendered_by_ollama(post, name, messages, tools=tools, think=think)
            assert ours.removeprefix("<s>") == theirs, (letters, think)


@pytest.mark.slow(inputs=ENGINE, ignores=TRAINER)
@pytest.mark.parametrize(("thinks", "ending"), [(True, "/ponder"), (False, "/hurry")])
def test_the_tuned_model_is_asked_to_think_only_if_its_replies_did(tmp_path, server, thinks, ending):
    post, manifests = server
    name = f"thinks-{thinks}".lower()
    save_gguf(tmp_path / "tiny.gguf", save_chat_model(tmp_path / "tiny"))
    (tmp_path / "Modelfile").write_text(f'FROM ./tiny.gguf\nTEMPLATE """{THINKING}"""\n', newline="\n")
    create_from_modelfile(tmp_path, name)
    run = untrained_run(tmp_path / "run", manifests / name / "latest", shared={"thinking": thinks})
    export_here(run, "gguf-adapter", tmp_path / "out")
    create_from_modelfile(tmp_path / "out", f"{name}-tuned")
    prompter = Prompter.of_run(run, manifests / name / "latest")
    trained = prompter.format.encoder.decode(prompter.ids([QUESTION]))
    assert rendered_by_ollama(post, f"{name}-tuned", [QUESTION]) == trained
    assert ending in trained
    assert ("thinking" in post("/api/show", model=f"{name}-tuned")["capabilities"]) == thinks
