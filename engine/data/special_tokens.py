"""Writes a chat template for a base model that has chat tokens in its vocabulary but no template of its own."""

import json
from collections.abc import Collection

# For ChatML, Llama 3, Gemma and Gemma 4: the text before a turn's role, after the role and after the turn, and then
# the special tokens that those need.
_TURN_FORMATS = (
    ("<|im_start|>", "\n", "<|im_end|>\n", {"<|im_start|>", "<|im_end|>"}),
    (
        "<|start_header_id|>",
        "<|end_header_id|>\n\n",
        "<|eot_id|>",
        {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"},
    ),
    ("<start_of_turn>", "\n", "<end_of_turn>\n", {"<start_of_turn>", "<end_of_turn>"}),
    ("<|turn>", "\n", "<turn|>\n", {"<|turn>", "<turn|>"}),
)


def special_token_template(added_tokens: Collection[str], with_bos: bool) -> str | None:
    """Return a Jinja template made of the first known set of chat tokens that the vocabulary has, if any."""
    for *texts, tokens in _TURN_FORMATS:
        if tokens.issubset(added_tokens):
            before, between, after = map(json.dumps, texts)
            turn, prompt = f"{before} + m.role + {between} + m.content + {after}", f'{before} + "assistant" + {between}'
            return (
                ("{{ bos_token }}" if with_bos else "")
                + ("{% for m in messages %}{{ " + turn + " }}{% endfor %}")
                + ("{% if add_generation_prompt %}{{ " + prompt + " }}{% endif %}")
            )
    return None
