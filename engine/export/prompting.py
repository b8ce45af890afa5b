"""Gives an export the tokenizer and the chat template with which the ordinary call gives training's own tokens.

The ordinary call is transformers' `apply_chat_template` on the user's messages, with no other argument. The model's own
template is kept where it already does that.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from trickletune.engine.data.adapting import Tools, native_calls
from trickletune.engine.data.chat_format import PROBE_CALL, PROBE_RESULT, PROBE_TOOLS
from trickletune.engine.data.examples import Message
from trickletune.engine.data.tokenizer_files import (
    CONFIG_FILE,
    JSON_TEMPLATE_FILE,
    TEMPLATE_FILE,
    copy_tokenizer,
    remove_templates,
)
from trickletune.engine.export.chat_template import portable_template
from trickletune.engine.export.gguf.prompt_template import conversation
from trickletune.engine.export.request import Findings, misread
from trickletune.engine.export.small_files import scrub_configs
from trickletune.engine.files import read_json_object, write_json
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.weights.hub import NAMED_TEMPLATES

_TURNS = ["Where were you on 25 May,  1999?", "Ahoy, 2 you!", "And\nthen?"]


class _Trial(NamedTuple):
    """A conversation on which an export's template is compared with training."""

    messages: list[Message]
    tools: Tools | None = None

    @property
    def has_a_reply(self) -> bool:
        return any(turn["role"] == "assistant" for turn in self.messages)


def _trials(prompter: Prompter) -> Iterator[_Trial]:
    """Yield a question, a longer conversation, and each other kind of conversation that the run may have taught."""
    question, chat_format = conversation(_TURNS[:1]), prompter.format
    yield from (_Trial(question), _Trial(conversation(_TURNS)))
    if chat_format.takes_system or prompter.was_reshaped:
        yield _Trial([{"role": "system", "content": "Be brief."}, *question])
    if not prompter.continues and (chat_format.takes_tools or prompter.was_reshaped):
        yield _Trial(question, PROBE_TOOLS)
        yield _Trial(native_calls([*question, PROBE_CALL, PROBE_RESULT]), PROBE_TOOLS)


def _ordinary_ids(tokenizer: Any, trial: _Trial, template: str | None = None) -> list[int]:
    """Return the tokens that a user of transformers would get, or none if that call fails."""
    try:
        ids: list[int] = tokenizer.apply_chat_template(
            trial.messages, trial.tools, chat_template=template, add_generation_prompt=True, return_dict=False
        )
    except (TemplateError, TypeError, ValueError):
        return []
    return ids


def _differences(prompter: Prompter, tokenizer: Any, template: str | None = None) -> list[tuple[_Trial, list[int]]]:
    """Return the trials for which the ordinary call gives other tokens than training, each with those tokens."""
    results = ((trial, _ordinary_ids(tokenizer, trial, template)) for trial in _trials(prompter))
    return [(trial, ids) for trial, ids in results if ids != prompter.ids(trial.messages, tools=trial.tools)]


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def write_tokenizer(prompter: Prompter, folder: Path) -> None:
    """Copy the tokenizer that training used into the folder, with another template if its own prompts differently."""
    remove_templates(folder)
    copy_tokenizer(prompter.tokenizer_folder, folder)
    scrub_configs(folder)
    config = read_json_object(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
    used_class = type(prompter.format.encoder.tokenizer).__name__
    if not (folder / "config.json").exists() and config.get("tokenizer_class", "").removesuffix("Fast") != used_class:
        config["tokenizer_class"] = used_class  # which transformers would otherwise tell from the model's config
        write_json(folder / CONFIG_FILE, config)
    tokenizer = _load(folder)
    if not _differences(prompter, tokenizer):
        return
    candidates = (portable_template(prompter, leading_space) for leading_space in ("", " "))
    template = min(candidates, key=lambda candidate: len(_differences(prompter, tokenizer, candidate)))
    _replace_template(folder, template, config)


def _replace_template(folder: Path, template: str, config: dict[str, Any]) -> None:
    """Write the template into every file in which some program would look for it."""
    (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8", newline="\n")
    if (for_tools := folder / NAMED_TEMPLATES / "tool_use.jinja").exists():
        for_tools.write_text(template, encoding="utf-8", newline="\n")
    if (folder / JSON_TEMPLATE_FILE).exists():
        write_json(folder / JSON_TEMPLATE_FILE, {"chat_template": template})
    if "chat_template" in config:
        write_json(folder / CONFIG_FILE, config | {"chat_template": template})


def check_tokenizer(prompter: Prompter, folder: Path) -> Findings:
    """Load the export's tokenizer as a user would, and refuse it unless it prompts as training did.

    Two differences are beyond a template, and get a note. Training encodes a reply apart from its prompt, which some
    tokenizers split otherwise. And it encodes a control token that the system prompt spells as ordinary text.
    """
    encoder, differences, findings = prompter.format.encoder, _differences(prompter, _load(folder)), Findings()
    spells_a_control_token = any(token in str((prompter.system, prompter.tools)) for token in encoder.added)
    for trial, ids in differences:
        texts = {
            encoder.decode(each).replace(" ", "") for each in (ids, prompter.ids(trial.messages, tools=trial.tools))
        }
        if len(texts) > 1 or not (trial.has_a_reply or spells_a_control_token):
            raise misread("the tokenizer")
    if exact := len(list(_trials(prompter))) - len(differences):
        findings.checks.append(
            f"Its own tokenizer and template give {exact} trial prompts the tokens that training gave."
        )
    if differences and spells_a_control_token:
        findings.notes.append("The system prompt spells a control token. Other programs will read it as one.")
    elif differences:
        findings.notes.append(
            "In a conversation's later turns, its tokenizer splits the same text slightly differently."
        )
    return findings
