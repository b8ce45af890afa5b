"""Runs to export, made without training, and tokenizers that GGUF can hold."""

from dataclasses import asdict
from pathlib import Path
from unittest import mock

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from trickletune.assets import ASSETS
from trickletune.engine.data.report import Report
from trickletune.engine.data.summary import Summary
from trickletune.engine.export.origin import Origin
from trickletune.engine.export.tasks import write_export
from trickletune.engine.files import write_json
from trickletune.engine.hardware import heap
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.weights.nf4 import cached_nf4

from tests.support.models import GEMMA3, save_random_model, streamed
from tests.support.tokenizers import make_tokenizer

AWKWARD = "  It's 1234567.5  km, WE'LL see\tcamelCase?!\r\n\n/x.\n/ caf\u00e9 \u4e2d\u6587 \U0001f600   9 \n "
CORPUS = [(ASSETS / "samples" / "lighthouse.txt").read_text(encoding="utf-8")[:4000], *[AWKWARD] * 30]
ROWS = 768

_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n%s]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s%s|"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PATTERNS = {
    "llama-bpe": _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + _TAIL % "",
    "qwen2": _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + _TAIL % "",
    "tekken": _CASED % ("*", "+", "") + _CASED % ("+", "*", "") + r"\p{N}" + _TAIL % "/",
    "gpt-4o": _CASED % ("*", "+", f"{_ENDINGS}?") + _CASED % ("+", "*", f"{_ENDINGS}?") + r"\p{N}{1,3}" + _TAIL % "/",
}
PATTERNS["dbrx"] = PATTERNS["llama-bpe"]
SENTENCEPIECE = ["first", "always", "never"]
"""Where a space is put before text: Mistral's, the older Llama's and Gemma's ways."""
VOCABULARIES = ["gpt-2", "smollm", *PATTERNS, *SENTENCEPIECE]


def backend(kind):
    if kind in SENTENCEPIECE:
        return _sentencepiece(kind)
    # Merges are learned across word boundaries, so that a wrong boundary gives other tokens.
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    if kind in PATTERNS:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated"), as_bytes]
    else:
        steps = [pre_tokenizers.Digits(True)] * (kind == "smollm") + [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(prepend):
    """As transformers converts one: any two pieces that spell a third may merge, in the order of that third."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS[:1], trainers.BpeTrainer(vocab_size=400, show_progress=False))
    learned = ["\n", "\n\n", *sorted((p for p in learner.get_vocab() if "\n" not in p), key=learner.token_to_id)]
    ids = {piece: index for index, piece in enumerate(["<unk>", *(f"<0x{n:02X}>" for n in range(256)), *learned])}
    merges = [(p[:n], p[n:]) for p in learned for n in range(1, len(p)) if p[:n] in ids and p[n:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>"])
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend == "never":
        tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
        tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
        steps.append(decoders.Strip(" ", 1, 0))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def save_chat_model(folder, family="llama", template="smollm2", vocabulary="smollm", **changes):
    sizes = {"vocab_size": ROWS, "eos_token_id": None}
    if family == "gemma3":
        save_random_model(folder, family, **changes | {"text_config": changes.get("text_config", GEMMA3) | sizes})
    else:
        save_random_model(folder, family, **sizes | changes)
    make_tokenizer(template, backend(vocabulary)).save_pretrained(folder)
    return folder


def untrained_run(folder, model, spec=None, shared=None, chat_format="template", conversations=True, **settings):
    """With an adapter of random weights."""
    run = Run.create(Settings(model=str(model), data="examples.jsonl", out=str(folder), **settings))
    run.data_folder.mkdir()
    write_json(run.data_folder / "summary.json", asdict(Summary(Report(), 64, [], chat_format, conversations, shared)))
    streamed(trained_on(run), spec=spec).adapter.save(run.folder / "adapter", str(model))
    return run


def trained_on(run):
    model = Path(run.settings.model)
    return cached_nf4(model, run.settings.quantize_head) if run.settings.method == "qlora" else model


def export_here(run, format, out, quant="f16", tuned_weights=None, **origin):
    """The task's work, without the seconds that a process of its own takes to start."""
    out.mkdir()
    with mock.patch.object(heap, "reuse_freed"):  # which would stay set for the other tests
        origin = Origin(run, tuned_weights or run.tuned_weights, **origin)
        return vars(write_export(lambda status: None, origin, format, quant, "tuned", out))
