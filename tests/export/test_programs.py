"""Tiny random models of each family, exported, in the real llama.cpp and Ollama."""

import subprocess

import gguf
import pytest
import torch
from peft import PeftModel
from trickletune.engine.errors import UserError
from trickletune.engine.export.gguf.prompt_template import conversation
from trickletune.engine.export.ollama import add_to_ollama
from trickletune.engine.export.request import Exported
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.streaming.adapter import AdapterSpec

from tests.support.exports import AWKWARD, CORPUS, ROWS, VOCABULARIES, export_here, save_chat_model, untrained_run
from tests.support.ggufs import MODELS, SIX, save_gguf
from tests.support.models import stock_base
from tests.support.programs import create_from_modelfile, llama_cpp, ollama, program, rendered_by_ollama
from tests.support.slow_tier import ENGINE
from tests.support.tokenizers import STYLES

pytestmark = pytest.mark.slow(inputs=ENGINE)

IDS = [index * 37 % 700 for index in range(3, 60)]
TURNS = ["What's 12 + 30?", "It is 42.\n\nArr!", "And {{ .System }} \u00e9?", "No.", "Bye"]
HOSTILE = 'Say """hi""" {{ .Prompt }} {% x %} \\n `a`\nPARAMETER temperature 9\n\u200b\U0001f600 "end"'


def tuned_logprobs(run, ids):
    with torch.no_grad():
        tuned = PeftModel.from_pretrained(stock_base(run.settings.model), run.adapter).eval()
        after = tuned(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        with tuned.disable_adapter():
            return after, tuned(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)


def llama_cpp_logprobs(*arguments):
    with llama_cpp(*arguments) as post:
        answer = post("/completion", prompt=IDS, n_predict=1, n_probs=ROWS, temperature=0, grammar='root ::= "a"')
    entries = sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda entry: entry["id"])
    return torch.tensor([entry["logprob"] for entry in entries])


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_what_transformers_does_from_a_model_and_from_an_adapter(tmp_path, name):
    family, changes = MODELS[name]
    tolerance = 0.01
    if name == "gemma4 with experts":  # it magnifies F16's rounding, enough to tip a choice of experts
        changes, tolerance = changes | {"top_k_experts": changes["num_experts"]}, 0.03
    run = untrained_run(tmp_path / "run", model := save_chat_model(tmp_path / "model", family, **changes))
    for format in ("gguf", "gguf-adapter"):
        export_here(run, format, tmp_path / format)
    base, adapter = save_gguf(tmp_path / "base.gguf", model), tmp_path / "gguf-adapter" / "tuned-lora.gguf"
    after, before = tuned_logprobs(run, IDS)
    assert (llama_cpp_logprobs(tmp_path / "gguf" / "tuned-f16.gguf") - after).abs().max() < tolerance
    assert (llama_cpp_logprobs(base, "--lora", adapter) - after).abs().max() < 0.01
    assert (before - after).abs().max() > 0.1


def test_an_adapter_carries_the_trained_rows_of_the_embeddings_and_the_head(tmp_path):
    model = save_chat_model(tmp_path / "model", tie_word_embeddings=False)
    run = untrained_run(tmp_path / "run", model, AdapterSpec(rank=4, alpha=6, rslora=True, tokens=(IDS[-1], 700)))
    export_here(run, "gguf-adapter", tmp_path / "out")
    theirs = llama_cpp_logprobs(
        save_gguf(tmp_path / "base.gguf", model), "--lora", tmp_path / "out" / "tuned-lora.gguf"
    )
    assert (theirs - tuned_logprobs(run, IDS)[0]).abs().max() < 0.01


@pytest.mark.parametrize(("family", "width"), [("llama", 256), ("qwen3", 96)])
def test_a_k_quant_is_the_one_that_llama_quantize_makes(tmp_path, family, width):
    """The second model's rows are no multiple of a K-quant's block, as SmolLM2's are not."""
    model = save_chat_model(tmp_path / "model", family, hidden_size=width, intermediate_size=256, head_dim=64)
    run = untrained_run(tmp_path / "run", model)
    export_here(run, "merged", tmp_path / "merged")
    exact = save_gguf(tmp_path / "exact.gguf", tmp_path / "merged")
    for quant in ("q4_k_m", "q5_k_m", "q6_k"):
        export_here(run, "gguf", tmp_path / quant, quant)
        command = [program("llama.cpp", "llama-quantize"), exact, tmp_path / f"{quant}.gguf", quant, "1"]
        subprocess.run(command, check=True, capture_output=True)
        ours, theirs, unrounded = map(weights_in, (tmp_path / quant / f"tuned-{quant}.gguf", command[2], exact))
        assert {name: kind for name, (kind, _) in ours.items()} == {name: kind for name, (kind, _) in theirs.items()}
        for name, (_, values) in unrounded.items():  # the bytes may differ, where compilers round a tie otherwise
            assert (ours[name][1] - values).norm() <= 1.02 * (theirs[name][1] - values).norm()


def weights_in(path):
    return {
        tensor.name: (tensor.tensor_type.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in gguf.GGUFReader(path).tensors
    }


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_llama_cpp_tokenises_as_training_did(tmp_path, kind):
    model = save_chat_model(tmp_path / "model", vocabulary=kind)
    run = untrained_run(tmp_path / "run", model)
    export_here(run, "gguf", tmp_path / "out")
    encoder = Prompter.of_run(run, model).format.encoder
    with llama_cpp(tmp_path / "out" / "tuned-f16.gguf") as post:
        for text in (AWKWARD, CORPUS[0], *TURNS):
            ids = post("/tokenize", content=text)["tokens"]
            assert ids == (encoder.encode_more(text) if kind in ("first", "always") else encoder.encode(text))
            assert post("/detokenize", tokens=ids)["content"] == text


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as post:
        yield post


def chats(prompter):
    """Yield messages for another program, with the tokens that training gives them."""
    for count, system in ((1, None), (3, None), (5, None), (1, "Be kind."), (5, "Be kind.")):
        messages = conversation(TURNS[:count])
        instructions = [{"role": "system", "content": system}] if system else []
        yield [*instructions, *messages], prompter.ids(messages, system)


@pytest.mark.parametrize("template", [name for name in STYLES if name])
def test_each_ollama_template_renders_as_the_real_jinja_one(tmp_path, server, template):
    vocabulary = "never" if STYLES[template][4] else "qwen2"
    model = save_chat_model(tmp_path / "model", template=template, vocabulary=vocabulary)
    run = untrained_run(tmp_path / "run", model)
    export_here(run, "gguf", tmp_path / "out")
    create_from_modelfile(tmp_path / "out", template)
    prompter = Prompter.of_run(run, model)
    encoder = prompter.format.encoder
    for messages, _ in chats(prompter):
        taken = prompter.format.adapt(messages).messages
        jinja = encoder.tokenizer.apply_chat_template(
            taken, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        assert encoder.decode(encoder.start_ids) + rendered_by_ollama(server, template, messages) == jinja


TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": {}}}]


@pytest.mark.parametrize(
    ("template", "vocabulary", "options"),
    [
        ("smollm2", "smollm", {"system_prompt": HOSTILE}),
        ("smollm2", "smollm", {"shared": {"system": "Ahoy.", "tools": TOOLS}}),
        ("llama3_1", "llama-bpe", {"system_prompt": " Trimmed.\n"}),
        ("qwen3", "qwen2", {}),
        ("gemma", "never", {"system_prompt": "Two\nlines"}),
        ("mistral_v3", "first", {"system_prompt": "Ahoy."}),
        ("mistral", "always", {}),
        ("phi3", "always", {}),
        (None, "first", {"chat_format": "plain"}),
        (None, "first", {"chat_format": "plain", "conversations": False}),
    ],
)
def test_both_programs_give_a_chat_the_tokens_of_training(tmp_path, server, template, vocabulary, options):
    model = save_chat_model(tmp_path / "model", template=template, vocabulary=vocabulary)
    run, name = untrained_run(tmp_path / "run", model, **options), tmp_path.name[-12:].strip("_")
    findings = export_here(run, "gguf", tmp_path / "out")
    create_from_modelfile(tmp_path / "out", f"{name}-file")
    add_to_ollama(Exported(**findings, path=tmp_path / "out", size=0), f"{name}-button")
    with llama_cpp(tmp_path / "out" / "tuned-f16.gguf") as post:
        for messages, ids in chats(Prompter.of_run(run, model)):
            texts = [rendered_by_ollama(server, f"{name}-{way}", messages) for way in ("file", "button")]
            for text in (*texts, post("/apply-template", messages=messages)["prompt"]):
                assert post("/tokenize", content=text, add_special=True)["tokens"] == ids, text
        cut_short = [{"role": "assistant", "content": "Arr."}, *conversation(TURNS[:1])]
        assert len({rendered_by_ollama(server, f"{name}-file", each) for each in (cut_short, cut_short[1:])}) == 1
    shown = [server("/api/show", model=f"{name}-{way}")["parameters"] for way in ("file", "button")]
    assert sorted(shown[0].splitlines()) == sorted(shown[1].splitlines())
    assert {line.split()[0] for line in shown[0].splitlines()} == {"stop", "repeat_penalty"}
    with pytest.raises(UserError, match="already has a model"):
        add_to_ollama(Exported(**findings, path=tmp_path / "out", size=0), f"{name}-file")


@pytest.mark.parametrize("name", ["llama 3", "qwen2", "qwen3", "gemma2", "gemma3 text", "phi4 mini, short"])
def test_ollama_computes_it_too(tmp_path, server, name):
    """Ollama runs some families on an engine of its own."""
    family, changes = MODELS[name]
    if name == "gemma3 text":  # that engine's window is one token wider than the file says, which a tiny one would show
        changes = SIX | {"sliding_window": 512}
    style = {"template": "gemma", "vocabulary": "never"} if "gemma" in family else {"vocabulary": "qwen2"}
    model = save_chat_model(tmp_path / "model", family, **style, **changes)
    run, messages = untrained_run(tmp_path / "run", model), conversation(TURNS[:3])
    export_here(run, "gguf", tmp_path / "out")
    create_from_modelfile(tmp_path / "out", family)
    options = {"temperature": 0, "num_predict": 1}
    answer = server(
        "/api/chat",
        model=family,
        messages=messages,
        stream=False,
        options=options,
        format="json",
        logprobs=True,
        top_logprobs=10,
    )
    ids = Prompter.of_run(run, model).ids(messages)
    assert answer["prompt_eval_count"] == len(ids)
    theirs = [entry["logprob"] for entry in answer["logprobs"][0]["top_logprobs"]]
    assert theirs == pytest.approx(tuned_logprobs(run, ids)[0].topk(10).values.tolist(), abs=0.02)
