"""Small tokenizers, made here, that carry the real chat templates which the trl package ships."""

import importlib.util
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

CHATML = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
QWEN_MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
LLAMA = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
MISTRAL = ["<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]"]
PHI = ["<s>", "<|endoftext|>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
# template: (special tokens, BOS, EOS, the token that ends a reply, SentencePiece-style)
STYLES = {
    "llama3": (LLAMA, LLAMA[0], "<|eot_id|>", "<|eot_id|>", False),
    "llama3_1": (LLAMA, LLAMA[0], "<|eot_id|>", "<|eot_id|>", False),
    "qwen2_5": (CHATML, None, "<|im_end|>", "<|im_end|>", False),
    "qwen3": (CHATML, None, "<|im_end|>", "<|im_end|>", False),
    "smollm2": (CHATML, None, "<|im_end|>", "<|im_end|>", False),
    "gemma": (["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"], "<bos>", "<eos>", "<end_of_turn>", False),
    "gemma3": (["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"], "<bos>", "<eos>", "<end_of_turn>", False),
    "mistral": (MISTRAL, "<s>", "</s>", "</s>", True),
    "mistral_v2": (MISTRAL, "<s>", "</s>", "</s>", True),
    "mistral_v3": (MISTRAL, "<s>", "</s>", "</s>", True),
    "phi3": (PHI, None, "<|endoftext|>", "<|end|>", True),
    "phi3_5": (PHI, None, "<|endoftext|>", "<|end|>", True),
    "phi4": ([*CHATML, "<|im_sep|>"], None, "<|im_end|>", "<|im_end|>", False),
    None: (["<s>", "</s>"], "<s>", "</s>", "</s>", True),
}
# Runs of newlines and a space before a word become single tokens, so that joining two texts can change their tokens.
_CORPUS = ["user\n\n\nassistant\n\n the answer is the sea\n\n\n model\n\n"] * 20


def _small_backend(sentencepiece):
    if sentencepiece:
        pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "t", "h", "e", "▁t", "he", "▁the"]
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
        backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(_CORPUS, trainer)
    return backend


def make_tokenizer(template, backend=None):
    special, bos, eos, _, sentencepiece = STYLES[template]
    backend = backend or _small_backend(sentencepiece)
    backend.add_special_tokens(special)
    if template and template.startswith("qwen"):
        backend.add_tokens([AddedToken(marker, normalized=False) for marker in QWEN_MARKERS])
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token=bos, eos_token=eos)
    tokenizer.chat_template = template and (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return tokenizer
